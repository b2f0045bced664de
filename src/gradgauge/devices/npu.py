"""Ascend cards, through torch-npu."""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module, metadata
from typing import Any

import torch

from gradgauge.core.errors import describe
from gradgauge.core.torch_internals import has_kernel
from gradgauge.devices.base import Accelerator, absent
from gradgauge.devices.oracles import npu

_VARIABLES = (
    "TASK_QUEUE_ENABLE", "ASCEND_LAUNCH_BLOCKING", "INF_NAN_MODE_ENABLE",
    "INF_NAN_MODE_FORCE_DISABLE", "TORCH_NPU_USE_COMPATIBLE_IMPL", "TORCH_NPU_LEGACY_IMPL_LIST",
    "TORCH_NPU_LAZY_FUSION", "HCCL_DETERMINISTIC",
)  # fmt: skip
_CANN_LIBRARY = re.compile(r"lib(hccl|ascend|acl|ge_|graph|opapi|nnop)\w*\.so")
ANNOUNCEMENT = re.compile(r"operator '?aten::([\w.]+).*\bfall ?back to (?:run on the )?CPU")
_KEYS_WITH_A_KERNEL = (
    "PrivateUse1",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
    "CompositeImplicitAutograd",
)


class Npu(Accelerator):
    oracles = npu.TABLE
    finds_fallbacks = True
    lacks_float64 = True  # torch-npu would compute it as float32.
    remedy = (
        "Check the driver with `npu-smi info`, your access to /dev/davinci*, and "
        "$ASCEND_RT_VISIBLE_DEVICES."
    )

    def __init__(self, name: str) -> None:
        _check_versions(name)
        self._torch_npu = _import_torch_npu(name)
        super().__init__(name)
        self._announced: set[str] = set()
        self._found: set[str] = set()

    @contextmanager
    def in_use(self, *, deterministic: bool) -> Iterator[None]:
        threads = torch.autograd.set_multithreading_enabled(self._has_a_thread)
        with threads, super().in_use(deterministic=deterministic):
            yield

    @cached_property
    def _has_a_thread(self) -> bool:
        """Autograd makes a thread for each device that exists at its first backward pass.

        If torch-npu was imported after that, a backward pass works only on the caller's thread.
        """
        try:
            with torch.enable_grad():
                torch.ones(1, device=self.place, requires_grad=True).neg().backward()
        except RuntimeError:
            return False
        return True

    def versions(self) -> dict[str, Any]:
        cann = self.backend.utils.get_cann_version()
        return {"torch-npu": self._torch_npu.__version__, "CANN": cann}

    def switches(self) -> dict[str, Any]:
        return {
            "jit_compile": not self.backend.is_jit_compile_false(),
            "matmul_hf32": self.backend.matmul.allow_hf32,
            "conv_hf32": self.backend.conv.allow_hf32,
            # Without this the chip saturates, and masks of -inf do not behave.
            "inf_and_nan": self.backend.utils.is_support_inf_nan(),
            **{variable: os.environ.get(variable) for variable in _VARIABLES},
        }

    def reduced_precision(self, kind: str) -> str:
        return "HF32" * bool(getattr(self.backend, kind).allow_hf32)

    # torch-npu's own functions also see to its queue of launches, in every version.
    def synchronize(self) -> None:
        self.backend.synchronize(self.index)

    def activate(self) -> None:
        self.backend.set_device(self.index)

    @contextmanager
    def watching_fallbacks(self) -> Iterator[set[str]]:
        found = self._found = set()
        with _captured_stderr() as lines:
            yield found
        found.update(match[1] for match in map(ANNOUNCEMENT.search, lines) if match)
        self._announced |= found

    def run_operation(self, operation: Any, run: Callable[[], Any]) -> Any:
        # torch-npu announces each operation once, perhaps in an earlier variant's call.
        name = operation.name().removeprefix("aten::")
        if name in self._announced or not any(
            has_kernel(operation.name(), key) for key in _KEYS_WITH_A_KERNEL
        ):
            self._found.add(name)
        return run()


def _check_versions(name: str) -> None:
    present = torch.__version__.partition("+")[0]
    remedy = f'pip install --no-deps "torch-npu=={present}.*"'
    if "ASV_ENV_DIR" in os.environ:
        remedy = "asv from an environment with torch-npu, and pin its torch in asv.conf.json"
    try:
        installed = metadata.version("torch-npu")
    except metadata.PackageNotFoundError:
        raise absent(
            name,
            f"torch-npu is not installed. With Ascend's driver and CANN in place, run: {remedy}",
        ) from None
    wanted, minor = (".".join(text.split(".")[:2]) for text in (installed, present))
    if wanted != minor:
        raise absent(
            name,
            f"torch-npu {installed} needs torch {wanted}, and this is torch {torch.__version__}. "
            f"Run: {remedy}",
        )


def _import_torch_npu(name: str) -> Any:
    if sys.modules.get("torch_npu", sys) is None:  # Hidden from a library that would import it.
        del sys.modules["torch_npu"]
    try:
        return import_module("torch_npu")
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not _CANN_LIBRARY.search(str(cause)):
            cause = cause.__cause__ or cause.__context__
        reason = f"torch-npu does not import: {describe(error)}"
        if library := _CANN_LIBRARY.search(str(cause)):
            reason = (
                f"torch-npu cannot load {library[0]}, which comes with CANN and Ascend's driver. "
                "Install the CANN toolkit and its operator package, then run: "
                "source /usr/local/Ascend/ascend-toolkit/set_env.sh"
            )
        if torch.backends.cuda.is_built():
            reason += f"\nIt needs torch's CPU build, and {torch.__version__} is built for CUDA."
        raise absent(name, reason) from None


@contextmanager
def _captured_stderr() -> Iterator[list[str]]:
    """Capture stderr at its file descriptor, because torch-npu's announcements come from C++."""
    lines: list[str] = []
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
            file.seek(0)
            text = file.read()
            os.write(2, text)
            lines += text.decode(errors="replace").splitlines()
