"""Tensor bytes: exact and repeatable, unlike the size of a process."""

import ctypes
import os
import platform
from collections.abc import Callable

import torch
from torch.autograd.profiler import profile

from gradgauge.devices.base import Accelerator, Device
from gradgauge.torch_internals import allocations, leaves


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


def state_bytes(state: object) -> int:
    storages = [leaf.untyped_storage() for leaf in leaves(state) if torch.is_tensor(leaf)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def keep_freed_memory() -> None:
    """Stop glibc from returning memory to the system, for the rest of this process.

    Whether it does depends on the accidents of a process's heap, and the page faults that follow
    can change a call's time by a third. A new temporary still shows, in the peak memory.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX of malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)
