"""Timing two trees against each other: two live workers on one core, taking turns."""

import math
import random
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

from gradgauge.cases import Group
from gradgauge.execution.turns import usable_cores
from gradgauge.execution.worker import Environment, Worker, WorkerLost

# Short turns keep the two sides close in time, and mostly fit between other processes' slices.
_TURN_SECONDS = 0.001
_SECONDS_PER_CASE = 0.06
_FEWEST_TURNS, _MOST_TURNS = 5, 20
_SIDES = (0, 1)


class SideLost(Exception):
    def __init__(self, side: int, variant: str, reason: str) -> None:
        super().__init__(reason)
        self.side, self.variant = side, variant


class Pair:
    def __init__(self, workers: dict[int, Worker], chance: random.Random) -> None:
        self._workers, self._chance, self._cores = workers, chance, usable_cores()
        chance.shuffle(self._cores)

    def time(self, group: Group) -> dict[str, tuple[float, float]]:
        """For each variant: the median log of head's time over base's, and base's median time."""
        self._group, setting = group, group.setting
        cores = self._cores[: setting.threads] if setting.device == "cpu" else []
        for worker in self._workers.values():
            worker.send("take_turns", group=asdict(group), cores=cores)
        rough = [self._receive(side)["ready"] for side in _SIDES]
        for side in (side for side in _SIDES if len(rough[side]) < len(group.variants)):
            self._finish(side)
        found = {name: self._turns(name, [each[name] for each in rough]) for name in group.variants}
        for side in _SIDES:
            self._finish(side)
        return found

    def _turns(self, variant: str, seconds: list[float]) -> tuple[float, float]:
        calls = min(math.ceil(_TURN_SECONDS / min(seconds)), 100)
        turns = int(_SECONDS_PER_CASE / (calls * sum(seconds)))
        ratios, base_times, times = [], [], [0.0, 0.0]
        for _ in range(min(max(turns, _FEWEST_TURNS), _MOST_TURNS)):
            for side in self._chance.sample(_SIDES, 2):
                self._workers[side].send("sample", variant=variant, calls=calls)
                times[side] = self._receive(side)
                if times[side] is None:
                    self._finish(side)
            ratios.append(math.log(times[1] / times[0]))
            base_times.append(times[0])
        return statistics.median(ratios), statistics.median(base_times)

    def _finish(self, side: int) -> None:
        self._workers[side].send("finish")
        self._receive(side)

    def _receive(self, side: int) -> Any:
        """Raises SideLost if the worker is gone, or its results tell of an exception."""
        worker = self._workers[side]
        try:
            reply = worker.receive()
        except WorkerLost as loss:
            raise SideLost(side, self._group.variants[max(worker.activity, 0)], str(loss)) from None
        for result in reply.get("results", ()) if isinstance(reply, dict) else ():
            if result["status"] in ("error", "unavailable"):
                raise SideLost(side, result["variant"], result["reason"])
        return reply


@contextmanager
def fresh_pair(base: Environment, head: Environment) -> Iterator[Pair]:
    """Whatever luck a process has with its addresses stays with it, so each pair counts once."""
    chance = random.Random()
    with ExitStack() as stack:
        order = chance.sample(_SIDES, 2)
        yield Pair(
            {side: stack.enter_context(Worker((base, head)[side])) for side in order}, chance
        )
