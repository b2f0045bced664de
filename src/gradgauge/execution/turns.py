"""A worker's part in timing two versions that take turns on one core."""

import math
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import sub

import torch

from gradgauge.metrics.memory import keep_freed_memory
from gradgauge.metrics.profiling import profile
from gradgauge.metrics.timing import Timer, time_once

# A mean covers at least so many calls in a row where they fit the time, which shows a stall on
# every 200th. Quick calls get more, and slow ones as many as fit the shorter time.
_FEWEST_CALLS, _MOST_CALLS = 210, 1050
_ENOUGH_SECONDS, _LONGEST_SECONDS, _SECONDS_IF_SLOW = 0.05, 2.7, 0.5
_LONGEST_TURN_SECONDS = 2.0


def sample(timer: Timer, calls: int) -> float:
    """Return the seconds for one call, from a turn of so many."""
    timer.settle()
    if not timer.runs_alone:
        return _own_seconds(timer, calls)
    seconds = [_own_seconds(timer, 1)]
    for _ in range(calls - 1):
        timer.call.refresh()
        seconds.append(_own_seconds(timer, 1))
    return statistics.median(seconds)


def calls_for_a_mean(timer: Timer) -> int:
    """Return how many calls a mean needs. Periodic work gets a whole number of periods."""
    if timer.call.reading:  # Each of its runs starts anew, so none can be the one that stalls.
        return 0
    seconds, period = timer.cost, timer.call.period()
    calls = min(max(_ENOUGH_SECONDS / seconds, _FEWEST_CALLS), _MOST_CALLS)
    if _FEWEST_CALLS * seconds > _LONGEST_SECONDS:
        calls = _SECONDS_IF_SLOW / seconds
    return math.ceil(calls / period) * period


def in_a_row(timer: Timer, calls: int) -> list[float]:
    """Return the seconds of each of so many consecutive calls, or of fewer if they stall."""
    seconds: list[float] = []
    limit = _LONGEST_TURN_SECONDS + 2 * calls * timer.rough_seconds
    while len(seconds) < calls and sum(seconds) < limit:
        if timer.call.single_use or not seconds:
            timer.call.refresh()
        seconds.append(_own_seconds(timer, 1))
    return seconds


REQUESTS: dict[str, Callable[..., object]] = {
    function.__name__: function for function in (sample, calls_for_a_mean, in_a_row, profile)
}


def _own_seconds(timer: Timer, calls: int) -> float:
    if timer.call.reading:
        return timer.call.reading()
    before, start = _switches(), time.thread_time()
    seconds = time_once(timer.call, timer.device, calls)
    running, (yielded, preempted) = time.thread_time() - start, map(sub, _switches(), before)
    # Another process's time slice is no cost of the subject's. Its own waiting would be.
    alone = timer.device.name == "cpu" and torch.get_num_threads() == 1
    return min(running / calls, seconds) if alone and preempted and not yielded else seconds


@contextmanager
def own_memory_layout() -> Iterator[object]:
    """Shift the heap at random. Forked workers start with one layout, and would share its bias."""
    keep_freed_memory()
    padding = torch.empty(random.SystemRandom().randrange(1 << 16), dtype=torch.uint8)
    yield padding


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


@contextmanager
def pinned(cores: list[int]) -> Iterator[None]:
    """Keep this process on these cores, if there are any."""
    everywhere = usable_cores()
    if cores:
        os.sched_setaffinity(0, cores)
    yield
    if cores:
        os.sched_setaffinity(0, everywhere)


def _switches() -> tuple[int, int]:
    """Return how often this thread has given up its core, and how often it was made to."""
    if sys.platform != "linux":
        return 0, 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_nvcsw, usage.ru_nivcsw
