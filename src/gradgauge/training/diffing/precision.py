"""Comparing the two runs' own errors, which their twins do not have.

Only the first step counts. In it both runs start from their twins' weights, while later errors are
mostly the luck of earlier updates. For the same reason gradients and updates are left out if
rounding has flipped a kink.
"""

import math
from statistics import median

import torch

from gradgauge.core.tensors import ratio
from gradgauge.numerics import policy
from gradgauge.numerics.formats import TYPICAL_SHARE, UNIT_ROUNDOFFS
from gradgauge.numerics.judge import norm_limit
from gradgauge.numerics.noise import Noise
from gradgauge.results.recordings import Kind, Point
from gradgauge.training.diffing.gaps import Gap
from gradgauge.training.diffing.locating import StepPair


def relative_error(point: Point) -> float:
    return ratio(point.error, point.size) if point.size else 0.0


def error_ratio(pair: StepPair) -> float:
    """Return how many times the first run's error the second has, where that is furthest from 1."""
    kinds: list[Kind] = ["output", *["gradient"] * _gradients_count(pair)]  # type: ignore[list-item]
    found = [1.0]
    for kind in kinds:
        least = TYPICAL_SHARE * UNIT_ROUNDOFFS["float64"]
        ratios = [
            max(relative_error(gap.b), least) / max(relative_error(gap.a), least)
            for gap in _comparable(pair, kind)
            if (gap.a.error and gap.b.error) or gap.a.work != gap.b.work
        ]
        found += [math.exp(median(map(math.log, ratios)))] if ratios else []
    return max(found, key=lambda each: abs(math.log(each)))


def first_coarser(pair: StepPair, side: int) -> Gap | None:
    """Return the first point at which this run works in a coarser format than the other."""
    for gap in pair.of("weights", "output", "loss", "flow", "gradient"):
        own, other = (UNIT_ROUNDOFFS[each.work] for each in _sides(gap, side))
        if own > other and gap.a.values:
            return gap
    return None


def first_unexplained(pair: StepPair) -> tuple[Gap, int, float] | None:
    """Return the first point at which a run's formats do not explain its error.

    With it come that run's number, and the relative error that they would explain.
    """
    kinds: tuple[Kind, ...] = ("output",) if _has_flipped(pair) else ("output", "flow", "gradient")
    candidates = _comparable(pair, *kinds)
    updates = [] if _has_flipped(pair) else _comparable(pair, "update")
    for side in (0, 1):  # One update's error is a matter of luck, but not that of most.
        if updates and median(_used(pair, gap, side) for gap in updates) > 1:
            candidates += [gap for gap in updates if _used(pair, gap, side) > 1]
    for gap in candidates:
        for side in (side for side in (0, 1) if _used(pair, gap, side) > 1):
            return gap, side, _allowed(pair, gap, side)
    return None


def _has_flipped(pair: StepPair) -> bool:
    return pair.a.flipped or pair.b.flipped


def _gradients_count(pair: StepPair) -> bool:
    return not _has_flipped(pair) or any(g.a.work != g.b.work for g in pair.of("gradient"))


def _comparable(pair: StepPair, *kinds: Kind) -> list[Gap]:
    """Leave out what is truly 0, what a twin has not followed, and what only seems the same."""
    return [
        gap
        for gap in pair.of(*kinds)
        if gap.a.size and gap.b.size and not (gap.differs or gap.a.blur or gap.b.blur)
        if min(relative_error(gap.a), relative_error(gap.b)) < policy.PLAINLY_WRONG
    ]


def _sides(gap: Gap, side: int) -> tuple[Point, Point]:
    return (gap.b, gap.a) if side else (gap.a, gap.b)


def _allowed(pair: StepPair, gap: Gap, side: int) -> float:
    """Return the limit on a run's error, which follows from the other's and from their formats."""
    own, other = _sides(gap, side)
    # A run in float64 has no error to go by, even where a constant of it is narrower.
    if other.work == "float64" or pair.in_float64[1 - side]:
        return math.inf
    unit = UNIT_ROUNDOFFS[own.work]
    expected = relative_error(other) * max(unit / UNIT_ROUNDOFFS[other.work], 1)
    noise = max(expected, TYPICAL_SHARE * unit, Noise(torch.float32).share())
    if own.kind == "update" and (weights := pair.gaps.get(("weights", own.name))):
        held_in = UNIT_ROUNDOFFS[_sides(weights, side)[0].work]
        noise = max(noise, TYPICAL_SHARE * held_in * own.facts["weights"] / own.size)
    return policy.TIMES_THE_BASELINE * norm_limit(len(own.values)) * noise


def _used(pair: StepPair, gap: Gap, side: int) -> float:
    return relative_error(_sides(gap, side)[0]) / _allowed(pair, gap, side)
