"""Timing two versions against each other, in two live workers that take turns on one core."""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from gradgauge.cases import Group
from gradgauge.execution.turns import usable_cores
from gradgauge.execution.worker import Environment, Worker, WorkerLost
from gradgauge.metrics.profiling import Measure, Profile

# Short turns keep the two sides close in time, and mostly fit between other processes' slices.
_TURN_SECONDS = 0.001
# A case is timed for this long, or for as long as it took to set up if that is more. It stops
# early once its median is far sharper than any threshold, or than its own distance from 0.
_SECONDS_PER_CASE, _SHARP, _SHARE_OF_THE_MEDIAN = 0.12, 0.003, 0.03
_FEWEST_TURNS, _MOST_TURNS, _MOST_PROFILES = 5, 200, 20
_MOST_CALLS_PER_TURN, _TURNS_FOR_A_MEAN = 100, 15
_VERY_SLOW_SECONDS = 0.5
_SECONDS_FOR_PROFILES = 0.6
# At this log ratio the median will decide, and many calls in a row could take very long.
_PLAINLY_SLOWER = math.log(2)
_SIDES = (0, 1)
_AVERAGES: tuple[Callable[[list[float]], float], ...] = (statistics.fmean, statistics.median)


class Mean(NamedTuple):
    """What many calls in a row show. A rare stall moves their mean, but not their median."""

    log_ratio: float | None  # Of the head's mean time over the base's.
    excess: float  # Over the log ratio of the medians of the same calls.


class Observation(NamedTuple):
    """What one pair of workers has measured of one case."""

    log_ratio: float  # The median over the turns.
    base_seconds: float
    mean: Mean | None = None


class SideLost(Exception):
    """A worker has crashed, hung or raised while it was being timed."""

    def __init__(self, side: int, variant: str, reason: str) -> None:
        super().__init__(reason)
        self.side, self.variant = side, variant


class Pair:
    """The base's worker, which is side 0, and the head's, which is side 1."""

    def __init__(self, workers: dict[int, Worker], chance: random.Random, cases: int) -> None:
        self._cases = cases
        self._start_up: float | None = None
        self._workers, self._chance, self._cores = workers, chance, usable_cores()
        chance.shuffle(self._cores)

    def time(self, group: Group, means: Mapping[str, bool]) -> dict[str, Observation]:
        """Return one observation of each of the group's variants.

        The variants in `means` also run many calls in a row. They do so on both sides if their
        entry is True, and otherwise only at the head.
        """
        start = time.monotonic()
        rough, found = self._begin(group), {}
        own = time.monotonic() - start
        if self._start_up is None:  # The first group has paid for the imports of all.
            self._start_up, own = own / self._cases, 0.0
        seconds = max(_SECONDS_PER_CASE, self._start_up + own / len(group.variants))
        for name in group.variants:
            found[name] = seen = self._turns(name, [each[name] for each in rough], seconds)
            if name in means and seen.log_ratio < _PLAINLY_SLOWER:
                found[name] = seen._replace(
                    mean=self._mean(name, _SIDES if means[name] else _SIDES[1:])
                )
        self._end()
        return found

    def profiles(self, group: Group, measure: Measure) -> list[list[Profile]]:
        """Return both sides' profiles of the group's one variant, for each of some turns."""
        (name,), turns, start = group.variants, list[list[Profile]](), time.monotonic()
        seconds = min(each[name] for each in self._begin(group))
        # Six are the fewest with an interval for their median.
        fewest = 6 if seconds < _VERY_SLOW_SECONDS else 2
        while len(turns) < (fewest if measure == "time" else 1) or (
            measure == "time"
            and len(turns) < _MOST_PROFILES
            and time.monotonic() - start < _SECONDS_FOR_PROFILES
        ):
            answers = self._ask(_SIDES, "profile", variant=name, measure=measure, seconds=seconds)
            turns.append([Profile(*answer) for answer in answers])
        self._end()
        return turns

    def _begin(self, group: Group) -> list[dict[str, float]]:
        """Have both sides warm up, and return the rough cost of a run of each variant."""
        self._group, setting = group, group.setting
        cores = self._cores[: setting.threads] if setting.device == "cpu" else []
        if not setting.dtype:  # A benchmark's own random inputs must not bias all pairs alike.
            group = replace(group, seed=self._chance.randrange(2**31))
        for worker in self._workers.values():
            worker.send("take_turns", group=asdict(group), cores=cores)
        rough = [self._receive(side)["ready"] for side in _SIDES]
        for side in (side for side in _SIDES if len(rough[side]) < len(group.variants)):
            self._finish(side)
        return rough

    def _end(self) -> None:
        for worker in self._workers.values():
            worker.send("finish")
        for side in _SIDES:
            self._receive(side)

    def _turns(self, variant: str, costs: list[float], seconds: float) -> Observation:
        calls = min(math.ceil(_TURN_SECONDS / min(costs)), _MOST_CALLS_PER_TURN)
        if max(costs) > math.exp(_PLAINLY_SLOWER) * min(costs):
            calls = min(calls, math.ceil(_SECONDS_PER_CASE / 2 / max(costs)))
        fewest = 2 if max(costs) > _VERY_SLOW_SECONDS else _FEWEST_TURNS
        ratios, bases, end = list[float](), list[float](), time.monotonic() + seconds
        while len(ratios) < fewest or (
            len(ratios) < _MOST_TURNS and time.monotonic() < end and not _is_sharp(ratios)
        ):
            base, head = self._ask(_SIDES, "sample", variant=variant, calls=calls)
            ratios.append(_log_ratio(base, head))
            bases.append(base)
        return Observation(statistics.median(ratios), statistics.median(bases))

    def _mean(self, variant: str, sides: Sequence[int]) -> Mean:
        """If the base is not among the sides, it is taken to have no call that stalls."""
        left = max(self._ask(sides, "calls_for_a_mean", variant=variant))
        if not left:
            return Mean(None, 0.0)
        per_turn = min(math.ceil(left / _TURNS_FOR_A_MEAN), _MOST_CALLS_PER_TURN)
        seconds: list[list[float]] = [[] for _ in sides]
        while left > 0:
            turn = self._ask(sides, "in_a_row", variant=variant, calls=min(per_turn, left))
            seconds = [earlier + now for earlier, now in zip(seconds, turn, strict=True)]
            left = left - per_turn if min(map(len, turn)) == per_turn else 0
        means, medians = ([math.log(average(each)) for each in seconds] for average in _AVERAGES)
        if len(sides) == 1:
            return Mean(None, means[0] - medians[0])
        return Mean(means[1] - means[0], (means[1] - medians[1]) - (means[0] - medians[0]))

    def _ask(self, sides: Sequence[int], request: str, **arguments: Any) -> list[Any]:
        """Ask the sides one after the other in random order, and return their answers by side."""
        answers = {}
        for side in self._chance.sample(sides, len(sides)):
            self._workers[side].send(request, **arguments)
            answers[side] = self._receive(side)
            if answers[side] is None:
                self._finish(side)
        return [answers[side] for side in sides]

    def _finish(self, side: int) -> None:
        self._workers[side].send("finish")
        self._receive(side)

    def _receive(self, side: int) -> Any:
        """Return the side's reply. Raise SideLost if its worker is gone or its subject raised."""
        worker = self._workers[side]
        try:
            reply = worker.receive()
        except WorkerLost as loss:
            raise SideLost(side, self._group.variants[max(worker.activity, 0)], str(loss)) from None
        for result in reply.get("results", ()) if isinstance(reply, dict) else ():
            if result["status"] in ("error", "unavailable"):
                raise SideLost(side, result["variant"], result["reason"])
        return reply


def _is_sharp(ratios: list[float]) -> bool:
    low, median, high = statistics.quantiles(ratios)
    error = (high - low) / math.sqrt(len(ratios))  # About the median's standard error.
    return error <= max(_SHARP, _SHARE_OF_THE_MEDIAN * abs(median))


def _log_ratio(base: float, head: float) -> float:
    """A value that a benchmark reports may be 0 or negative. Its relative change stands in."""
    if min(base, head) > 0:
        return math.log(head / base)
    return (head - base) / (max(abs(base), abs(head)) or 1)


@contextmanager
def fresh_pair(base: Environment, head: Environment, cases: int = 1) -> Iterator[Pair]:
    """Start a worker for each side, to time so many cases.

    Memory layout is fixed when a process starts, and can bias all of its timings. So a pair gives
    only one observation of each case.
    """
    chance = random.Random()
    with ExitStack() as stack:
        order = chance.sample(_SIDES, 2)
        yield Pair(
            {side: stack.enter_context((base, head)[side].start()) for side in order}, chance, cases
        )
