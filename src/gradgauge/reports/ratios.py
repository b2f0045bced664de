"""The ratio of two measured times, with its interval."""

import math
from typing import Any, NamedTuple

from gradgauge.metrics import figures
from gradgauge.metrics.timing import WIDEST, Budget, median_interval, ratios_by_round

NOISY = "too noisy"


class Ratio(NamedTuple):
    value: float
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def of(cls, above: Any, below: Any) -> "Ratio":
        """Divide one time by another. Each is given with the two ends of its interval."""
        (time, low, high), (other, other_low, other_high) = above, below
        return cls(time / other, low / other_high, high / max(other_low, 1e-12))

    @classmethod
    def paired(cls, above: Any, below: Any) -> "Ratio":
        """Divide the times of two cases that took turns, round by round.

        A disturbance that lasts for a round then cancels. Other tools' files have no rounds.
        """
        if len(ratios := ratios_by_round(above.samples, below.samples)) >= Budget.fewest:
            return cls(*median_interval(ratios))
        return cls.of(*((case.time, case.low, case.high) for case in (above, below)))

    @property
    def noisy(self) -> bool:
        return self.high > WIDEST * self.low

    @property
    def side(self) -> int:
        """It is 1 if the ratio is clearly above 1, -1 if it is clearly below, and otherwise 0."""
        low, high = (self.value if math.isnan(end) else end for end in self[1:])
        return int(low > 1) - int(high < 1)

    @property
    def interval(self) -> str:
        return "" if math.isnan(self.low) else " to ".join(map(figures.times, self[1:]))

    def inverse(self) -> "Ratio":
        return Ratio(1 / self.value, 1 / self.high, 1 / max(self.low, 1e-12))

    def __str__(self) -> str:
        if not self.noisy:
            return "" if math.isnan(self.value) else figures.times(self.value)
        sure = {1: f"≥ {figures.times(self.low)}", -1: f"≤ {figures.times(self.high)}"}
        return sure.get(self.side, NOISY)


def spread(time: float, low: float, high: float) -> str:
    return "" if math.isnan(low + high) else f"±{max(high - time, time - low) / time:,.0%}"
