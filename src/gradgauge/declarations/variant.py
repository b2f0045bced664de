"""One implementation of a routine."""

import re
import sys
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args

import torch

from gradgauge.core.call import ALL_DTYPES
from gradgauge.core.errors import Unavailable, unknown
from gradgauge.declarations.names import check_name
from gradgauge.declarations.workload import Workload
from gradgauge.devices import KINDS, kind_of

Role = Literal["subject", "peer", "reference"]


@dataclass(frozen=True)
class Variant:
    """One implementation of a routine.

    Args:
        name: Letters, digits and underscores.
        target: A callable, or "module:name" to import it only when it is measured.
        options: Keyword arguments for this target alone, beside the workload's.
        role: A "subject" is the code under test, and must pass. A "peer" is checked and shown,
            but its failure does not fail a run. A "reference" does another, familiar job on the
            same inputs, to put time and memory in proportion; it is not checked.
        adapter: Fits the target to the routine's arguments. It is called as
            `adapter(target, ...)`.
        unsupported_options: The variant is left out of the workloads that set any of these.
        devices: If given, the only kinds of device that it runs on.
        dtypes: If given, the only dtypes that it runs in.
        workloads: If given, the only workloads that it runs on.
        slow: Whether it is slow to start. It is then left out of `--quick` and of runs on
            several threads, unless it is named.
        needs: A module without which it is `unavailable`, as in a commit from before it existed.
        obstacle: Takes a kind of device, and gives the reason why the variant cannot run on it
            here, or nothing. With a reason it is left out, or `unavailable` if it is named.

    >>> Variant("ours", "torch.nn.functional:silu", role="subject").load()(torch.zeros(1))
    tensor([0.])
    """

    name: str
    target: Callable[..., Any] | str
    options: Mapping[str, Any] = field(default_factory=dict)
    role: Role = "peer"
    adapter: Callable[..., Any] | None = None
    unsupported_options: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    workloads: tuple[str, ...] = ()
    slow: bool = False
    needs: str | None = None
    obstacle: Callable[[str], str] | None = None

    def __post_init__(self) -> None:
        check_name("variant", self.name)
        if self.role not in get_args(Role):
            raise unknown("role", self.role, get_args(Role))
        if isinstance(self.target, str) and not _is_a_target(self.target):
            raise ValueError(f"a target is written 'module:name', got {self.target!r}")
        for chosen, known, kind in (
            (self.devices, KINDS, "device"),
            (self.dtypes, ALL_DTYPES, "dtype"),
        ):
            for name in chosen:
                if name not in known:
                    raise unknown(kind, name, known)

    def why_not_on(self, device: str) -> str:
        return self.obstacle(kind_of(device)) if self.obstacle else ""

    def runs(self, workload: Workload, dtype: str, device: str, *, named: bool = False) -> bool:
        if not named and self.why_not_on(device):
            return False
        limits = (
            (workload.name, self.workloads),
            (dtype, self.dtypes),
            (kind_of(device), self.devices),
        )
        return self.takes(workload.options) and all(not only or it in only for it, only in limits)

    def takes(self, options: Mapping[str, Any]) -> bool:
        return not any(name in options for name in self.unsupported_options)

    def resolved(self) -> Any:
        """The target itself."""
        if self.needs is not None:
            _import(self.needs)
        return resolve(self.target) if isinstance(self.target, str) else self.target

    def load(self, state: Mapping[str, Any] | None = None) -> Callable[..., Any]:
        """The target with its options. A module takes its parameters and buffers from `state`."""
        bound = partial(with_state(self.resolved(), state), **self.options)
        return bound if self.adapter is None else partial(self.adapter, bound)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the target, so that a variant can also be a routine's oracle."""
        return self.load()(*args, **kwargs)


def with_state(
    target: Callable[..., Any],
    state: Any,
    names: Mapping[str, str] | None = None,
    constants: Mapping[str, torch.Tensor] | None = None,
) -> Callable[..., Any]:
    """Make a module use, and update, the tensors in `state` in place of its own.

    `names` gives the module's own name for each entry. By default the entries go by name, or else
    in order. `constants` are further buffers, whose updates are not kept.
    """
    if not (state and isinstance(target, torch.nn.Module)):
        return target
    if names is None:
        own = module_state(target)
        names = dict(zip(state, state if state.keys() <= own.keys() else own, strict=False))
    names = {name: theirs for name, theirs in names.items() if name in state}

    def call(*args: Any, **kwargs: Any) -> Any:
        renamed = {**(constants or {}), **{theirs: state[name] for name, theirs in names.items()}}
        result = torch.func.functional_call(target, renamed, args, kwargs)
        state.update({name: renamed[names[name]] for name in names})  # It may replace a buffer.
        return result

    return call


def module_state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def resolve(path: str) -> Any:
    """Import "module:name" or "file.py:name".

    Only its own absence is Unavailable; a broken import raises.
    """
    place, _, name = path.rpartition(":")
    module = _import_file(Path(place)) if place.endswith(".py") else _import(place)
    try:
        return attrgetter(name)(module)
    except AttributeError:
        raise Unavailable(f"this version has no {path}") from None


def _is_a_target(text: str) -> bool:
    return text.count(":") == 1 or text.rpartition(":")[0].endswith(".py")


def _import_file(path: Path) -> ModuleType:
    """Import a file once, under a name of its own, since two folders may have a `model.py`."""
    name = f"{re.sub(r'[^A-Za-z0-9]', '_', path.stem)}_{zlib.crc32(bytes(path.resolve())):08x}"
    if name not in sys.modules:
        if not (path.is_file() and (spec := spec_from_file_location(name, path)) and spec.loader):
            raise Unavailable(f"there is no file {path}")
        module = sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _import(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            raise Unavailable(f"there is no module {error.name}") from None
        raise
