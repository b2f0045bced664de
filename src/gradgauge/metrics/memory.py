"""Tensor bytes: exact and repeatable, unlike the size of a process."""

import ctypes
import os
import platform
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType

import torch
from torch.autograd.profiler import profile

from gradgauge.devices.base import Accelerator, Device
from gradgauge.drivers.base import Prepared
from gradgauge.torch_internals import allocations, inner_tensors


def true_peak(call: Prepared, device: Device) -> int:
    """Over each kind of run, since an optimizer may do its heavy work in one step of a hundred."""
    peak = 0
    for novel in call.novel():
        call.refresh()
        if novel:
            peak = max(peak, peak_bytes(call.run, device))
        else:
            call.run()
    return peak


def peak_bytes(run: Callable[[], object], device: Device) -> int:
    """The most that one run holds at once, its result included. It must have run before."""
    if isinstance(device, Accelerator):
        return device.allocator_peak(run)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or every profile prints two lines.
    with profile(use_kineto=True, profile_memory=True) as session:
        run()
    live: dict[int, int] = {}
    held = peak = 0
    for address, size in allocations(session):
        if size > 0:
            live[address] = size
            held += size
            peak = max(peak, held)
        else:  # Freeing a block from before the run earns no credit.
            held -= live.pop(address, 0)
    return peak


def state_bytes(holder: object, others: object = ()) -> int:
    """The storage that `holder` keeps alive, wherever it hides it, apart from that of `others`."""
    own, theirs = (
        {
            x.untyped_storage().data_ptr(): x.untyped_storage().nbytes()
            for x in _tensors(each, set())
        }
        for each in (holder, others)
    )
    return sum(size for address, size in own.items() if address not in theirs)


def _tensors(value: object, seen: set[int]) -> Iterator[torch.Tensor]:
    if id(value) in seen or isinstance(value, type | ModuleType | str | int | float):
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield from inner_tensors(value)
    parts = [*getattr(value, "__dict__", {}).values()]
    if isinstance(value, Mapping | list | tuple | set | deque):
        parts += value.values() if isinstance(value, Mapping) else value
    for part in parts:
        yield from _tensors(part, seen)


def keep_freed_memory() -> None:
    """Stop glibc from returning memory to the system, for the rest of this process.

    Whether it does depends on the accidents of a process's heap, and the page faults that follow
    can change a call's time by a third. A new temporary still shows, in the peak memory.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX of malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)
