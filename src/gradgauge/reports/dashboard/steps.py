"""Change points in a noisy series, by asv's step detection and a test of each step."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SMALLEST_STEP = 0.05
_DEVIATIONS = 4.0
# Until a series shows its own noise, it is taken to have that of a shared machine.
_PRIOR_NOISE, _PRIOR_WEIGHT = 0.1, 2
# Slow outliers are common, so one or two results alone must stand out by this much.
_SMALLEST_LONE_STEP = 0.5
_PENALTY, _SHORT, _DRIFT = 1.0, 5, 0.1

Values = NDArray[np.float64]


class Step(NamedTuple):
    first: int  # The index of the first value after it.
    before: float
    after: float


def noisy_steps(values: Sequence[float] | Values) -> list[Step]:
    """Find the steps in positive values whose noise is proportional to them, such as times."""
    from asv.step_detect import solve_potts_approx

    logs = np.log(values)
    if len(logs) < 2:
        return []
    noise = _noise(logs)
    penalty = _PENALTY * noise * math.log(len(logs) + 1)
    ends = solve_potts_approx(logs.tolist(), [1.0] * len(logs), gamma=penalty)[0]
    # A lone value between two levels is an outlier.
    starts = [
        0,
        *(end for end, later in pairwise(ends) if later - end > 1 or later == len(logs)),
    ]
    while len(starts) > 1:
        parts = np.split(logs, starts[1:])
        levels = [float(np.median(part)) for part in parts]
        strengths = [_strength(*pair, noise, pair[1] is parts[-1]) for pair in pairwise(parts)]
        if min(strengths) >= 1:
            return [
                Step(starts[i], math.exp(levels[i - 1]), math.exp(levels[i]))
                for i in range(1, len(parts))
            ]
        del starts[1 + int(np.argmin(strengths))]
    return []


def _noise(logs: Values) -> float:
    """Estimate the standard deviation from neighbours' differences, which few steps affect."""
    differences = np.abs(np.diff(logs))
    seen, weight = float(np.median(differences)) / 0.954, len(differences) - 1
    return (weight * seen + _PRIOR_WEIGHT * _PRIOR_NOISE) / (weight + _PRIOR_WEIGHT)


def _strength(before: Values, after: Values, noise: float, newest: bool) -> float:
    """Return the size of a step as a multiple of what chance allows."""
    levels = [float(np.median(part)) for part in (before, after)]
    sign = math.copysign(1, levels[1] - levels[0])
    # A short stretch must differ in every value, since a few outliers could carry its median.
    start = (sign * before).max() if len(before) <= _SHORT else sign * levels[0]
    end = (sign * after).min() if len(after) <= _SHORT else sign * levels[1]
    lone = len(before) <= 2 or len(after) <= (1 if newest else 2)
    # A machine also drifts, which no number of results averages away.
    chance = _DEVIATIONS * noise * math.sqrt(1 / len(before) + 1 / len(after) + _DRIFT)
    return float(end - start) / max(
        math.log1p(_SMALLEST_LONE_STEP if lone else SMALLEST_STEP), chance
    )
