"""One implementation of a routine."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any, Literal, get_args

from gradgauge.declarations.names import DTYPES, check_name
from gradgauge.declarations.workload import Workload
from gradgauge.devices import KINDS, kind_of
from gradgauge.errors import Unavailable, unknown

# A subject must pass. A peer is checked and shown, but never fails a run. A reference does some
# other, familiar job on the same inputs, and is only there to put time and memory in proportion.
Role = Literal["subject", "peer", "reference"]


@dataclass(frozen=True)
class Variant:
    name: str
    # A callable, or "module:name" to import it only when it is measured.
    target: Callable[..., Any] | str
    # Keyword arguments for the target, beside the workload's.
    options: Mapping[str, Any] = field(default_factory=dict)
    role: Role = "peer"
    # Fits the target to the routine's arguments: called as `through(target, ...)`.
    through: Callable[..., Any] | None = None
    # Options that it does not have. It is left out of the workloads that set them.
    lacks: tuple[str, ...] = ()
    # Where any are given, it runs only on these kinds of device, dtypes and workloads.
    devices: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    workloads: tuple[str, ...] = ()
    # Slow to start, so it is left out of `--quick` and of several threads unless it is named.
    slow: bool = False
    # A module without which it is unavailable, as a later back end is in an older commit.
    needs: str | None = None

    def __post_init__(self) -> None:
        check_name("variant", self.name)
        if self.role not in get_args(Role):
            raise unknown("role", self.role, get_args(Role))
        if isinstance(self.target, str) and self.target.count(":") != 1:
            raise ValueError(f"a target is written 'module:name', got {self.target!r}")
        for chosen, known, kind in (
            (self.devices, KINDS, "device"),
            (self.dtypes, DTYPES, "dtype"),
        ):
            for name in chosen:
                if name not in known:
                    raise unknown(kind, name, known)

    def runs(self, workload: Workload, dtype: str, device: str) -> bool:
        limits = (
            (workload.name, self.workloads),
            (dtype, self.dtypes),
            (kind_of(device), self.devices),
        )
        return self.takes(workload.options) and all(not only or it in only for it, only in limits)

    def takes(self, options: Mapping[str, Any]) -> bool:
        return not any(name in options for name in self.lacks)

    def load(self) -> Callable[..., Any]:
        if self.needs is not None:
            _import(self.needs)
        target = resolve(self.target) if isinstance(self.target, str) else self.target
        bound = partial(target, **self.options)
        return bound if self.through is None else partial(self.through, bound)


def resolve(path: str) -> Any:
    """Import "module:name". Only its own absence is Unavailable; a broken import raises."""
    _import(path.partition(":")[0])
    try:
        return pkgutil.resolve_name(path)
    except AttributeError:
        raise Unavailable(f"this version has no {path}") from None


def _import(module: str) -> None:
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            raise Unavailable(f"there is no module {error.name}") from None
        raise
