"""Timing two trees against each other: two live workers on one core, taking turns."""

import ctypes
import math
import os
import platform
import random
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import sub
from typing import Any

import torch

from gradgauge.cases import Setting
from gradgauge.declarations.suite import Suite
from gradgauge.gate.trees import Tree
from gradgauge.measurements.kinds import open_trial
from gradgauge.measurements.timing import Timer, time_once
from gradgauge.workers.process import Channel, Worker, WorkerLost

# Short turns keep the two sides close in time, and mostly fit between other processes' slices.
_TURN_SECONDS = 0.001
_SECONDS_PER_CASE = 0.06
_FEWEST_TURNS, _MOST_TURNS = 5, 20


class SideLost(Exception):
    def __init__(self, side: int, reason: str) -> None:
        super().__init__(reason)
        self.side = side


class Pair:
    def __init__(self, workers: list[Worker], order: list[int], chance: random.Random) -> None:
        self._workers, self._order, self._chance = workers, order, chance
        self._cores = _cores()
        chance.shuffle(self._cores)

    def time(self, setting: Setting, variant: str) -> tuple[float, float]:
        """The median log of head's time over base's, and base's median seconds for a call."""
        cores = self._cores[: setting.threads] if setting.device == "cpu" else []
        seconds = self._ask_both("prepare", setting, variant, cores)
        calls = min(math.ceil(_TURN_SECONDS / min(seconds)), 100)
        turns = int(_SECONDS_PER_CASE / (calls * sum(seconds)))
        ratios, base_times = [], []
        for _ in range(min(max(turns, _FEWEST_TURNS), _MOST_TURNS)):
            times = {
                side: self._ask(side, "sample", calls) for side in self._chance.sample((0, 1), 2)
            }
            ratios.append(math.log(times[1] / times[0]))
            base_times.append(times[0])
        return statistics.median(ratios), statistics.median(base_times)

    def prove(self) -> None:
        self._ask_both("prove")

    def _ask_both(self, *request: object) -> list[Any]:
        for side in self._order:
            with self._blaming(side):
                self._workers[side].send(request)
        return [self._answer(side) for side in (0, 1)]

    def _ask(self, side: int, *request: object) -> Any:
        with self._blaming(side):
            self._workers[side].send(request)
        return self._answer(side)

    def _answer(self, side: int) -> Any:
        with self._blaming(side):
            return self._workers[side].receive()

    @contextmanager
    def _blaming(self, side: int) -> Iterator[None]:
        try:
            yield
        except WorkerLost as loss:
            raise SideLost(side, str(loss)) from None


@contextmanager
def fresh_pair(suite: Suite, base: Tree, head: Tree, timeout: float) -> Iterator[Pair]:
    """Whatever luck a process has with its addresses stays with it, so each pair counts once."""
    chance = random.Random()
    order = chance.sample((0, 1), 2)
    with ExitStack() as stack:
        workers = {
            side: stack.enter_context(
                Worker(partial(_serve, suite, tree), timeout, setup=tree.activate)
            )
            for side in order
            for tree in [(base, head)[side]]
        }
        yield Pair([workers[0], workers[1]], order, chance)


class _Side:
    """The worker's end of a pair."""

    def __init__(self, suite: Suite, tree: Tree) -> None:
        self._suite, self.prove, self._everywhere = suite, tree.proof, _cores()
        self._setting: Setting | None = None
        self._timer: Timer | None = None

    def prepare(self, setting: Setting, variant: str, cores: list[int]) -> float:
        _pin(self._everywhere)
        routine, self._timer = self._suite.routines[setting.routine], None
        if setting != self._setting:
            # Forked workers start with one layout, and would share any bias that it causes.
            self._padding = torch.empty(random.SystemRandom().randrange(1 << 16), dtype=torch.uint8)
            self._setting, self._trial = setting, open_trial(routine, setting)
        self._timer = Timer(self._trial.prepare(routine.variant(variant)), self._trial.device)
        self._alone = setting.device == "cpu" and setting.threads == 1
        _pin(cores)
        return self._timer.rough_seconds

    def sample(self, calls: int) -> float:
        assert self._timer is not None
        self._timer.settle()
        before, start = _switches(), time.thread_time()
        seconds = time_once(self._timer.call, self._timer.device, calls)
        running, (yielded, preempted) = time.thread_time() - start, map(sub, _switches(), before)
        # Another process's time slice is no cost of the subject's. Its own waiting would be.
        return (
            min(running / calls, seconds) if self._alone and preempted and not yielded else seconds
        )


def _serve(suite: Suite, tree: Tree, channel: Channel) -> None:
    keep_freed_memory()
    side = _Side(suite, tree)
    while True:
        method, *arguments = channel.receive()
        channel.send(getattr(side, method)(*arguments))


def keep_freed_memory() -> None:
    """Stop glibc from returning memory to the system.

    Whether it does depends on the accidents of a process's heap, and the page faults that follow
    can change a call's time by a third. A new temporary still shows, in the peak memory.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX of malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)


def _switches() -> tuple[int, int]:
    """How often this thread has given up its core, and how often it was made to."""
    if sys.platform != "linux":
        return 0, 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_nvcsw, usage.ru_nivcsw


def _cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def _pin(cores: list[int]) -> None:
    if cores:
        os.sched_setaffinity(0, cores)
