"""Tensor bytes: exact and repeatable, unlike the size of a process."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._C._profiler import _EventType
from torch.autograd.profiler import profile
from torch.utils._pytree import tree_leaves

from gradgauge.devices.base import Accelerator, Device
from gradgauge.measurements.trial import Call


def peak_bytes(call: Call, device: Device) -> int:
    """The most that one run holds at once, its result included. The call must be warm."""
    if isinstance(device, Accelerator):
        return device.allocator_peak(call.run)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or every profile prints two lines.
    with profile(use_kineto=True, profile_memory=True) as session:
        call.run()
    assert session.kineto_results is not None
    events = _allocations(session.kineto_results.experimental_event_tree())
    live: dict[int, int] = {}
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_time_ns):
        block = event.extra_fields
        if block.alloc_size > 0:
            live[block.ptr] = block.alloc_size
            held += block.alloc_size
            peak = max(peak, held)
        else:  # Freeing a block from before the run earns no credit.
            held -= live.pop(block.ptr, 0)
    return peak


def state_bytes(state: object) -> int:
    storages = [leaf.untyped_storage() for leaf in tree_leaves(state) if torch.is_tensor(leaf)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _allocations(events: Iterable[Any]) -> Iterator[Any]:
    for event in events:
        if event.tag == _EventType.Allocation:
            yield event
        yield from _allocations(event.children)
