"""Measuring which slowdowns the gate can see on this machine, by comparing a tree with itself."""

import math
import random
import statistics
import time
from dataclasses import dataclass

from gradgauge.execution.tree import Tree
from gradgauge.gate import sequential
from gradgauge.gate.changes import Change
from gradgauge.gate.comparison import Gate

SLOWDOWNS = (0.02, 0.03, 0.05)
_STEPS = (0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5)
_REPLAYS, _SURE = 200, 0.95


@dataclass(frozen=True)
class Sensitivity:
    """The slowdowns that the gate would find in the noisiest case of one routine."""

    routine: str
    noise: float  # The standard deviation of one pair's log ratio.
    caught: dict[float, float]  # For each of SLOWDOWNS, the share of replays that find it.
    smallest_visible: float | None
    threshold: float
    # The least threshold at which unchanged code is found `same`, not left inconclusive.
    suggested_threshold: float | None


@dataclass(frozen=True)
class Calibration:
    runs: int
    false_alarms: int
    cases: int
    inconclusive: int
    routines: list[Sensitivity]


def calibrate(gate: Gate, first: Tree, second: Tree, seconds: float) -> Calibration:
    """Compare two copies of one version for about so many seconds, and at least once."""
    runs: list[list[Change]] = []
    start = time.monotonic()
    while not runs or (time.monotonic() - start) * (1 + 1 / len(runs)) < seconds:
        runs.append(gate.compare(first, second))
    noisiest: dict[str, list[float]] = {}
    most_pairs = sequential.LOOKS[-1]
    for repeats in zip(*runs, strict=True):
        noise = [value for change in repeats for value in change.log_ratios]
        routine = repeats[0].head.setting.routine
        if len(noise) > 1 and statistics.stdev(noise) >= statistics.pstdev(
            noisiest.get(routine, [0])
        ):
            noisiest[routine] = noise
        # A case that was left unclear shows how many pairs the budget buys.
        most_pairs = min(
            [most_pairs, *(c.time.pairs for c in repeats if _is_unclear(c) and c.time)]
        )
    changes = [change for run in runs for change in run]
    return Calibration(
        len(runs),
        sum(any(c.regressions() or c.undecided for c in run) for run in runs),
        len(changes),
        sum(map(_is_unclear, changes)),
        [
            sensitivity(name, noise, gate.project.thresholds_for(name).time, gate.cases, most_pairs)
            for name, noise in noisiest.items()
        ],
    )


def sensitivity(
    routine: str, noise: list[float], threshold: float, cases: int, most_pairs: int
) -> Sensitivity:
    """Replay the gate's own test on resampled noise, with a slowdown added."""
    chance = random.Random(0)

    def share(verdict: str, slowdown: float, limit: float) -> float:
        hits = 0
        for _ in range(_REPLAYS):
            seen: list[float] = []
            while len(seen) < most_pairs and not sequential.is_settled(seen, limit, cases):
                # The two trees are alike, so either could have been the base.
                seen.append(chance.choice((-1, 1)) * chance.choice(noise) + math.log1p(slowdown))
            hits += sequential.estimate(seen, limit, cases).verdict == verdict
        return hits / _REPLAYS

    return Sensitivity(
        routine,
        statistics.stdev(noise),
        {slowdown: share("slower", slowdown, threshold) for slowdown in SLOWDOWNS},
        next((step for step in _STEPS if share("slower", step, threshold) >= _SURE), None),
        threshold,
        next((step for step in _STEPS if share("same", 0, step) >= _SURE), None),
    )


def _is_unclear(change: Change) -> bool:
    return change.time is not None and change.time.verdict == "inconclusive"
