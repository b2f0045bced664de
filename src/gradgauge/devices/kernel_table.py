"""The operations that the installed torch-npu wheel has kernels for. Nothing of it is imported."""

import re
from importlib import metadata
from pathlib import Path

from gradgauge.devices.standin_backend import is_structured

_TABLE = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
_ENTRY = re.compile(r"^(?:- |- func: |  func: )([\w.]+)(?:\(|$)", re.MULTILINE)


class KernelTable:
    def __init__(self, version: str, text: str) -> None:
        self.version = version
        self._names = frozenset(_ENTRY.findall(text))
        self._families = frozenset(map(_family, self._names))

    def lacks(self, called: str, reached: list[str]) -> set[str]:
        """Return the kernels that are missing for `called`, which torch broke into `reached`."""
        if called in self._names:
            return set()
        if called.startswith("_foreach_"):  # torch would loop over the tensors instead.
            return {called}
        # Which overload the card would reach is known only for the call itself.
        exact = not is_structured(f"aten::{called}")
        missing = (
            name not in self._names
            and (_family(name) not in self._families or (exact and name == called))
            for name in reached
        )
        return {called} if any(missing) else set()


def installed_table() -> KernelTable | None:
    try:
        wheel = metadata.distribution("torch-npu")
        return KernelTable(wheel.version, Path(str(wheel.locate_file(_TABLE))).read_text("utf-8"))
    except (metadata.PackageNotFoundError, OSError):
        return None


def _family(name: str) -> str:
    return name.partition(".")[0].removesuffix("_")
