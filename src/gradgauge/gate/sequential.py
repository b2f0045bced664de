"""The sequential test on time. Each pair of workers gives one observation: a log ratio."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from scipy import special

Verdict = Literal["faster", "slower", "same", "inconclusive"]

# The chance that a whole run calls any unchanged case slower, if the noise is normal.
FALSE_ALARM_RATE = 0.005
_SHARE_OF_THE_MEANS = 0.1  # Of that chance. The medians get the rest.
# The numbers of pairs at which the test may stop. The end of the budget is one more look.
LOOKS = (3, 6, 9, 13, 19, 28, 42, 64)


@dataclass(frozen=True)
class Estimate:
    """Head's time over base's."""

    ratio: float
    low: float | None
    high: float | None
    pairs: int
    verdict: Verdict


def estimate(observations: Sequence[float], threshold: float, cases: int) -> Estimate:
    """A t interval, wide enough to hold over every look at every case.

    A change must be clear of 1 and beyond the threshold. `same` needs it within the threshold,
    and the interval within twice the threshold.
    """
    pairs, mean = len(observations), statistics.fmean(observations)
    if pairs < 3:
        return Estimate(math.exp(mean), None, None, pairs, "inconclusive")
    spread = math.sqrt(sum((value - mean) ** 2 for value in observations) / (pairs - 1))
    margin = min(_critical_value(pairs, cases) * spread / math.sqrt(pairs), 100)
    verdict: Verdict = "inconclusive"
    if abs(mean) > max(margin, math.log1p(threshold)):
        verdict = "slower" if mean > 0 else "faster"
    elif abs(mean) <= math.log1p(threshold) and abs(mean) + margin <= math.log1p(2 * threshold):
        verdict = "same"
    return Estimate(
        math.exp(mean), math.exp(mean - margin), math.exp(mean + margin), pairs, verdict
    )


def is_settled(observations: Sequence[float], threshold: float, cases: int) -> bool:
    if len(observations) not in LOOKS:
        return False
    last = len(observations) == LOOKS[-1]
    return last or estimate(observations, threshold, cases).verdict != "inconclusive"


def cases_for_means(cases: int) -> int:
    """What to give as `cases` in a test of the mean time."""
    return round(cases * (1 - _SHARE_OF_THE_MEANS) / _SHARE_OF_THE_MEANS)


@cache
def _critical_value(pairs: int, cases: int) -> float:
    rate = FALSE_ALARM_RATE * (1 - _SHARE_OF_THE_MEANS)
    return -float(special.stdtrit(pairs - 1, rate / (cases * (len(LOOKS) + 1))))
