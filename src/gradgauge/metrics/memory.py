"""Measuring memory as tensor bytes, which are exact and repeatable, unlike a process's size."""

import ctypes
import gc
import math
import os
import platform
import sys
import tracemalloc
from collections.abc import Callable
from functools import partial

from torch.autograd.profiler import profile

from gradgauge.core.torch_internals import allocations
from gradgauge.devices.base import Accelerator, Device
from gradgauge.metrics.timing import time_once
from gradgauge.subjects.driver import Prepared

_GROWTH_SECONDS, _MOST_GROWTH_CALLS = 0.02, 20
_PYTHON_NOISE = 2000  # The bytes by which Python's own tables differ from run to run.
_FILLING_SECONDS, _FILLINGS = 1.0, 60


def true_peak(call: Prepared, device: Device) -> int:
    """Return the highest peak of any kind of run. An optimizer may do its heavy work rarely."""
    peak = 0
    for novel in call.novel():
        call.refresh()
        if novel:
            peak = max(peak, peak_bytes(call.run, device))
        else:
            call.run()
    return peak


def peak_bytes(run: Callable[[], object], device: Device) -> int:
    """Return the most bytes that a run holds at once, with its result. It must have run before."""
    return _allocated(run, device)[0]


def held_bytes(run: Callable[[], object], device: Device) -> int:
    """Return the bytes that a run leaves allocated once its result is gone."""

    def run_and_collect() -> None:
        run()
        gc.collect()

    gc.collect()
    return _allocated(run_and_collect, device)[1]


def growth(call: Prepared, device: Device) -> float:
    """Return the bytes that each call adds for good, in tensors or in Python's own memory."""

    def repeat(calls: int) -> None:
        call.refresh()
        for _ in range(calls):
            call.run()

    def per_call(held: Callable[[Callable[[], None]], int], noise: int) -> float:
        # What a call only replaces counts once in both, and so cancels.
        few, many = (held(partial(repeat, count)) for count in (calls, 2 * calls))
        return (many - few) / calls if many - few > noise else 0.0

    seconds = max(time_once(call, device), 1e-9)
    calls = min(math.ceil(_GROWTH_SECONDS / seconds), _MOST_GROWTH_CALLS)
    total = 0.0
    for kind in ((partial(held_bytes, device=device), 0), (_python_bytes, _PYTHON_NOISE)):
        if found := per_call(*kind):  # A history or a cache of bounded size stops growing.
            for _ in range(min(math.ceil(_FILLING_SECONDS / seconds / calls), _FILLINGS)):
                repeat(calls)
            found = min(found, per_call(*kind), per_call(*kind))
        total += found
    return total


def _python_bytes(run: Callable[[], object]) -> int:
    return _traced(run)[0]


def _traced(run: Callable[[], object]) -> tuple[int, int]:
    """Return the bytes of Python's own memory that a run holds at its end, and at its peak."""
    tracemalloc.start()
    try:
        run()
        gc.collect()
        sys._clear_type_cache()  # It holds on to the names of attributes.
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def _allocated(run: Callable[[], object], device: Device) -> tuple[int, int]:
    """Return the bytes that a run holds at its peak, and at its end."""
    if isinstance(device, Accelerator):
        return device.allocated(run)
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
    return peak, held


def python_peak(call: Prepared) -> int:
    """Return the most bytes that a run holds at once in Python's objects and NumPy's arrays."""
    call.refresh()
    gc.collect()
    return _traced(call.run)[1]


def keep_freed_memory() -> None:
    """Stop glibc from returning memory to the system, for the rest of this process.

    Whether it does depends on the accidents of a process's heap, and the page faults that follow
    can change a call's time by a third. A new temporary still shows, in the peak memory.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX of malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)
