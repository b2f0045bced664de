"""Running a program's own code once more, in float64, without the program noticing."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from gradgauge.core.seeds import random_state_kept
from gradgauge.core.torch_internals import leaves, map_leaves, written_arguments
from gradgauge.numerics.arithmetic import Float64, float64_by_default

OUT_OF_REACH = USES_OTHER_TENSORS, TAKES_A_MODULE = (
    "it uses a tensor that is none of its arguments",
    "it takes a module, whose state a second run could change",
)


class NotReplayable(Exception):
    """The message says why, as a sentence about the call."""


def communicates(operation: Any) -> bool:
    return "c10d" in operation.namespace or operation.namespace in ("symm_mem", "fsdp", "_dtensor")


class Sandbox(Float64):
    """The code gets the CPU for every device, and may write only to tensors of its own."""

    def __init__(self, inputs: object) -> None:
        super().__init__()
        self._own = WeakSet(x.untyped_storage() for x in _dense(inputs))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if communicates(func):
            raise NotReplayable("it communicates with other processes")
        args, kwargs = map_leaves(_for_the_replay, (args, kwargs or {}))
        fresh = func is torch.ops.aten.lift_fresh.default
        written = list(map(id, leaves(written_arguments(func, args, kwargs))))
        given = [] if fresh else _dense((args, kwargs))
        for x in given:
            foreign = x.untyped_storage() not in self._own
            if not x.is_cpu or (foreign and (x.requires_grad or id(x) in written)):
                raise NotReplayable(USES_OTHER_TENSORS)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self._own |= {x.untyped_storage() for x in _dense(result)} - {
            x.untyped_storage() for x in given
        }
        return result


@contextmanager
def sandboxed(inputs: object, *owners: Any) -> Iterator[None]:
    """Every such run draws the same random numbers. `owners` are the classes whose code runs."""
    with random_state_kept(), _variables_kept(owners), float64_by_default(), Sandbox(inputs):
        yield


@contextmanager
def _variables_kept(owners: tuple[Any, ...]) -> Iterator[None]:
    """Counters and logs, in a class or among the globals that its methods name."""
    attributes = [(owner, dict(vars(owner))) for owner in owners]
    methods = (getattr(x, "__func__", x) for _, found in attributes for x in found.values())
    named = [
        (method.__globals__, name, method.__globals__[name])
        for method in methods
        if hasattr(method, "__code__")
        for name in method.__globals__.keys() & method.__code__.co_names
    ]
    values = [x for _, found in attributes for x in found.values()] + [x for *_, x in named]
    contents = [(x, copy.copy(x)) for x in values if isinstance(x, list | dict)]
    try:
        yield
    finally:
        for owner, found in attributes:
            for name in (name for name, x in found.items() if vars(owner).get(name) is not x):
                setattr(owner, name, found[name])
        for namespace, name, value in named:
            namespace[name] = value
        for container, before in contents:
            container.clear()
            if isinstance(container, list):
                container.extend(before)
            else:
                container |= before


def _for_the_replay(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return torch.complex128 if value is torch.complex64 else value


def _dense(tree: object) -> list[Tensor]:
    return [x for x in leaves(tree) if isinstance(x, Tensor) and x.layout == torch.strided]
