"""The sequential test that decides whether the head is slower than the base.

Each pair of workers gives one observation, the logarithm of the head's time over the base's. A
quiet case is clear after three pairs and a noisy one may need dozens, so the test looks at the
observations several times, and stops as soon as they decide.

Every look at every case is another chance of a false alarm. The run's false-alarm rate is therefore
divided among all of them, as in Bonferroni's correction, and each look uses a t interval at its
share of that rate.

To call a case the same is no alarm, and does not get more likely to be wrong because other cases
are timed beside it. So that verdict divides the rate among the looks alone.
"""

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
    """The head's time over the base's, with its interval and the verdict."""

    ratio: float
    low: float | None
    high: float | None
    pairs: int
    verdict: Verdict


def estimate(observations: Sequence[float], threshold: float, cases: int) -> Estimate:
    """Return the ratio of the times, and the verdict on it.

    A case is slower or faster if its ratio is beyond the threshold and its interval excludes 1. It
    is the same if its ratio is within the threshold, and the interval of this case alone is
    within twice that.

    Args:
        observations: One log ratio for each pair of workers.
        threshold: The share by which a time may change.
        cases: How many cases share the false-alarm rate.

    >>> estimate([0.099, 0.1, 0.101], threshold=0.02, cases=1).verdict
    'slower'
    """
    pairs, mean = len(observations), statistics.fmean(observations)
    if pairs < 3:
        return Estimate(math.exp(mean), None, None, pairs, "inconclusive")
    spread = math.sqrt(sum((value - mean) ** 2 for value in observations) / (pairs - 1))
    margin = min(_critical_value(pairs, cases) * spread / math.sqrt(pairs), 100)
    alone = _critical_value(pairs, 1) * spread / math.sqrt(pairs)
    verdict: Verdict = "inconclusive"
    if abs(mean) > max(margin, math.log1p(threshold)):
        verdict = "slower" if mean > 0 else "faster"
    elif abs(mean) <= math.log1p(threshold) and abs(mean) + alone <= math.log1p(2 * threshold):
        verdict = "same"
    return Estimate(
        math.exp(mean), math.exp(mean - margin), math.exp(mean + margin), pairs, verdict
    )


def is_settled(observations: Sequence[float], threshold: float, cases: int) -> bool:
    """Tell whether the test may stop after these observations."""
    if len(observations) not in LOOKS:
        return False
    last = len(observations) == LOOKS[-1]
    return last or estimate(observations, threshold, cases).verdict != "inconclusive"


def cases_for_means(cases: int) -> int:
    """Return the `cases` for a test of the mean time, which gets less of the false-alarm rate."""
    return round(cases * (1 - _SHARE_OF_THE_MEANS) / _SHARE_OF_THE_MEANS)


@cache
def _critical_value(pairs: int, cases: int) -> float:
    rate = FALSE_ALARM_RATE * (1 - _SHARE_OF_THE_MEANS)
    return -float(special.stdtrit(pairs - 1, rate / (cases * (len(LOOKS) + 1))))
