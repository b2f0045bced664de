"""One implementation of a routine."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any, Literal, get_args

from gradgauge.declarations.names import check_name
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
    cpu_only: bool = False
    # Options that it does not have. It is left out of the workloads that set them.
    lacks: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_name("variant", self.name)
        if self.role not in get_args(Role):
            raise unknown("role", self.role, get_args(Role))
        if isinstance(self.target, str) and self.target.count(":") != 1:
            raise ValueError(f"a target is written 'module:name', got {self.target!r}")

    def takes(self, options: Mapping[str, Any]) -> bool:
        return not any(name in options for name in self.lacks)

    def load(self) -> Callable[..., Any]:
        target = resolve(self.target) if isinstance(self.target, str) else self.target
        bound = partial(target, **self.options)
        return bound if self.through is None else partial(self.through, bound)


def resolve(path: str) -> Any:
    """Import "module:name". Only its own absence is Unavailable; a broken import raises."""
    module = path.partition(":")[0]
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            raise Unavailable(f"there is no module {error.name}") from None
        raise
    try:
        return pkgutil.resolve_name(path)
    except AttributeError:
        raise Unavailable(f"this version has no {path}") from None
