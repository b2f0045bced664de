"""Counting what a call asks of an accelerator: operations, and waits for their results."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.torch_internals import TorchDispatchMode, leaves
from gradgauge.devices import Device
from gradgauge.subjects.driver import Prepared

_aten = torch.ops.aten
_COPIES = (_aten._to_copy, _aten.copy_)
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class Counts:
    operations: int = 0
    host_syncs: int = 0


def trace(call: Prepared, device: Device, runs: int = 2) -> Counts:
    """Of the last run, forward and backward. Views launch nothing, and do not count.

    Tracing changes the dispatcher's state, which a subject's caches may notice in the first run.
    """
    tracer = _Tracer(device)
    with tracer:
        for _ in range(runs):
            if call.single_use:
                call.refresh()
            tracer.counts = Counts()
            call.run()
    return tracer.counts


class _Tracer(TorchDispatchMode):
    def __init__(self, device: Device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self.counts = device, Counts()
        self._type = torch.device(device.place).type

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        targets = leaves((args, kwargs))
        if not any(self._is_here(target) for target in targets):
            return func(*args, **kwargs)
        result = self._device.run_operation(func, lambda: func(*args, **kwargs))
        self.counts.operations += not func.is_view
        self.counts.host_syncs += self._waits(func, args, kwargs, result)
        return result

    def _is_here(self, value: object) -> bool:
        place = value.device if isinstance(value, Tensor) else value
        return isinstance(place, torch.device) and place.type == self._type

    def _waits(self, func: Any, args: Any, kwargs: Any, result: Any) -> bool:
        if func.overloadpacket in _COPIES:
            tensors = [each for each in (*args, result) if isinstance(each, Tensor)]
            blocking = not (kwargs.get("non_blocking") or args[2:3] == (True,))
            return blocking and any(tensor.is_cpu for tensor in tensors)
        if func.overloadpacket in _INDEXING:
            indices = [index for index in args[1] if index is not None]
            return any(index.dtype == torch.bool or index.is_cpu for index in indices)
        # torch.tensor(..., device=...) copies out of sight, and then dispatches lift_fresh.
        return func is _aten.lift_fresh.default or not _READS_VALUES.isdisjoint(func.tags)
