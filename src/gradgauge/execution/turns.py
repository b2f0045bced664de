"""Keeping a sample of time fair when two workers take turns on one core."""

import os
import random
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from operator import sub

import torch

from gradgauge.metrics.memory import keep_freed_memory
from gradgauge.metrics.timing import Timer, time_once


def sample(timer: Timer, calls: int) -> float:
    timer.settle()
    before, start = _switches(), time.thread_time()
    seconds = time_once(timer.call, timer.device, calls)
    running, (yielded, preempted) = time.thread_time() - start, map(sub, _switches(), before)
    # Another process's time slice is no cost of the subject's. Its own waiting would be.
    alone = timer.device.name == "cpu" and torch.get_num_threads() == 1
    return min(running / calls, seconds) if alone and preempted and not yielded else seconds


@contextmanager
def own_memory_layout() -> Iterator[object]:
    """Forked workers start with one layout, and would share any bias that it causes."""
    keep_freed_memory()
    padding = torch.empty(random.SystemRandom().randrange(1 << 16), dtype=torch.uint8)
    yield padding


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


@contextmanager
def pinned(cores: list[int]) -> Iterator[None]:
    everywhere = usable_cores()
    if cores:
        os.sched_setaffinity(0, cores)
    yield
    if cores:
        os.sched_setaffinity(0, everywhere)


def _switches() -> tuple[int, int]:
    """How often this thread has given up its core, and how often it was made to."""
    if sys.platform != "linux":
        return 0, 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_nvcsw, usage.ru_nivcsw
