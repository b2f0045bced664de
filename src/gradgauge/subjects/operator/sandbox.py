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
from gradgauge.devices import Device
from gradgauge.numerics.arithmetic import Float64, float64_by_default
from gradgauge.numerics.noisy import Rounding

OUT_OF_REACH = USES_OTHER_TENSORS, TAKES_A_MODULE = (
    "it uses a tensor that is none of its arguments",
    "it takes a module, whose state a second run could change",
)


class NotReplayable(Exception):
    """The message says why, as a sentence about the call."""


def communicates(operation: Any) -> bool:
    return "c10d" in operation.namespace or operation.namespace in ("symm_mem", "fsdp", "_dtensor")


class Sandbox(Float64):
    """The code may write only to tensors of its own.

    It gets float64, and the CPU for every device, unless it runs `as_written`.
    """

    def __init__(
        self, inputs: object, rounding: Rounding | None = None, as_written: bool = False
    ) -> None:
        super().__init__(rounding=rounding)
        self._own = WeakSet(x.untyped_storage() for x in _dense(inputs))
        self._as_written, self.written = as_written, WeakSet[Any]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if communicates(func):
            raise NotReplayable("it communicates with other processes")
        kwargs = kwargs or {}
        if not self._as_written:
            args, kwargs = map_leaves(_for_the_replay, (args, kwargs))
        fresh = func is torch.ops.aten.lift_fresh.default
        written = list(map(id, leaves(written_arguments(func, args, kwargs))))
        given = [] if fresh else _dense((args, kwargs))
        for x in given:
            foreign = x.untyped_storage() not in self._own
            unreachable = not (x.is_cpu or self._as_written)
            if unreachable or (foreign and (x.requires_grad or id(x) in written)):
                raise NotReplayable(USES_OTHER_TENSORS)
        self.written.update(x.untyped_storage() for x in given if id(x) in written)
        if self._as_written:
            result = func(*args, **kwargs)
        else:
            result = super().__torch_dispatch__(func, types, args, kwargs)
        self._own |= {x.untyped_storage() for x in _dense(result)} - {
            x.untyped_storage() for x in given
        }
        return result


@contextmanager
def sandboxed(inputs: object, *owners: Any, rounding: Rounding | None = None) -> Iterator[Sandbox]:
    """Every such run draws the same random numbers. `owners` are the classes whose code runs."""
    with (
        random_state_kept(),
        _variables_kept(owners),
        float64_by_default(),
        Sandbox(inputs, rounding) as sandbox,
    ):
        yield sandbox


@contextmanager
def on_its_own_device(device: Device, *owners: Any) -> Iterator[None]:
    """Let a program's code run once more as it is, and leave the generators as they were."""
    state = device.random_state()
    device.activate()
    # The card's own thread for backward passes may be the one that is waiting for this run.
    with (
        random_state_kept(),
        _variables_kept(owners),
        torch.autograd.set_multithreading_enabled(False),
    ):
        try:
            yield
        finally:
            device.set_random_state(state)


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
