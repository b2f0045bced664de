"""Running a kernel on as many threads as torch uses."""

import os
import threading
from typing import Any

import numba
import torch

from gradgauge_impl.kernels.compiler import Kernel, kernel

# Below this many elements a thread costs more to wake than it saves.
_ELEMENTS_PER_THREAD = 1 << 16
# GNU OpenMP does not survive a fork, so a forked child stays on one thread.
_IMPORTING_PROCESS = os.getpid()
# Numba's fallback thread pool aborts the process when two threads enter it.
_POOL_LOCK = threading.Lock()


def launch(serial: Kernel, threaded: Kernel, elements: int, *args: Any) -> None:
    """Call `serial(0, 1, *args)`, or `threaded(shares, *args)` if the work is worth sharing."""
    torch_threads = torch.get_num_threads()
    pool_size = numba.config.NUMBA_NUM_THREADS
    shares = min(torch_threads, pool_size, elements // _ELEMENTS_PER_THREAD)
    if shares <= 1 or os.getpid() != _IMPORTING_PROCESS:
        serial(0, 1, *args)
        return
    with _POOL_LOCK:
        numba_threads = numba.get_num_threads()
        numba.set_num_threads(shares)
        try:
            threaded(shares, *args)
        finally:
            numba.set_num_threads(numba_threads)
            # Starting Numba's pool resets the OpenMP thread count, which torch shares.
            if torch.get_num_threads() != torch_threads:
                torch.set_num_threads(torch_threads)


@kernel
def share_of_tensor(offsets: Any, tensor: int, share: int, shares: int) -> Any:
    """The range of one tensor's elements that falls in an even share of all the tensors'."""
    total = offsets[-1]
    start = max(total * share // shares, offsets[tensor])
    stop = min(total * (share + 1) // shares, offsets[tensor + 1])
    # Unsigned indices spare the test for negative ones, which would stop vectorisation.
    return numba.uint64(start - offsets[tensor]), numba.uint64(max(start, stop) - offsets[tensor])
