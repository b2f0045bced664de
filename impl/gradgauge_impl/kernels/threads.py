"""Running a kernel on as many threads as torch uses."""

import os
import threading
from functools import cached_property
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch

from gradgauge_impl.kernels.compiler import Compiled, compile_cached, inlined
from gradgauge_impl.kernels.elements import INDEX, pointer, prefetch

# Below this much work, in elements streamed, a thread costs more to wake than it saves.
_WORK_PER_THREAD = 1 << 16
# GNU OpenMP does not survive a fork, so a forked child stays on one thread.
_IMPORTING_PROCESS = os.getpid()
# Numba's fallback thread pool aborts the process when two threads enter it.
_POOL_LOCK = threading.Lock()

_SERIAL: Any = None  # Each kernel's copy of `_every_share` sees its own.


def count_shares(work: int) -> int:
    threads = torch.get_num_threads()
    if threads == 1 or work < 2 * _WORK_PER_THREAD or os.getpid() != _IMPORTING_PROCESS:
        return 1
    pool_size: int = numba.config.NUMBA_NUM_THREADS
    return min(threads, pool_size, work // _WORK_PER_THREAD)


class Kernel:
    """Decorates `function(share, shares, *args)`. A call takes `shares`, and runs them all."""

    def __init__(self, function: Compiled) -> None:
        self._name = f"{function.__module__.rpartition('.')[2]}_{function.__name__}"
        self._serial = compile_cached(function)

    def __call__(self, shares: int, *args: Any) -> None:
        if shares == 1:
            self._serial(0, 1, *args)
            return
        with _POOL_LOCK:
            torch_threads, numba_threads = torch.get_num_threads(), numba.get_num_threads()
            numba.set_num_threads(shares)
            try:
                self._threaded(shares, args)
            finally:
                numba.set_num_threads(numba_threads)
                # Starting Numba's pool resets the OpenMP thread count, which torch shares.
                if torch.get_num_threads() != torch_threads:
                    torch.set_num_threads(torch_threads)

    @cached_property
    def _threaded(self) -> Compiled:
        # Through globals, because Numba cannot cache a closure over a compiled function.
        twin = FunctionType(_every_share.__code__, globals() | {"_SERIAL": self._serial})
        twin.__qualname__ = self._name
        return compile_cached(twin, parallel=True)


def _every_share(shares: int, args: Any) -> None:
    for share in numba.prange(shares):
        _SERIAL(np.int64(share), shares, *args)


@inlined
def share_of(count: int, share: int, shares: int) -> Any:
    return range(count * share // shares, count * (share + 1) // shares)


@inlined
def share_of_tensor(offsets: Any, tensor: int, share: int, shares: int) -> Any:
    """The range of one tensor's elements that falls in an even share of all the tensors'."""
    first, size = offsets[tensor], offsets[tensor + 1] - offsets[tensor]
    start = _boundary(offsets[-1] * share // shares - first, size)
    stop = _boundary(offsets[-1] * (share + 1) // shares - first, size)
    # Unsigned indices spare the test for negative ones, which would stop vectorisation.
    return numba.uint64(start), numba.uint64(stop)


@inlined
def _boundary(place: int, size: int) -> int:
    """On a cache line, so that threads share none."""
    return min(max(place + 63, 0) // 64 * 64, size)


@inlined
def prefetch_next(addresses: Any, tensor: int) -> None:
    """The start of the next tensor, which the processor cannot foresee."""
    following = pointer(addresses[min(tensor + 1, len(addresses) - 1)], INDEX)
    for line in range(16):
        prefetch(following, 8 * line)
