"""The grade that Ascend's msprobe gives one device's error against another's."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

# The most that the largest relative, mean relative and root mean square error may be, as ratios.
_LEVELS = {"L2": (2, 1.2, 1.2), "L1": (5, 1.5, 1.5), "L0": (10, 2, 2)}
# The benchmark's errors count as at least this. For float32 that is loose.
_FLOORS = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-14}
_AVOIDS_ZERO = 1e-7
Figures = Mapping[str, Sequence[float]]  # The three errors of each quantity.


@dataclass
class ErrorSums:
    largest: float = 0.0
    relative: float = 0.0
    count: int = 0

    def add(self, distance: Tensor, magnitude: Tensor) -> None:
        relative = distance / (magnitude + _AVOIDS_ZERO)
        self.largest = max(self.largest, float(relative.max()))
        self.relative += float(relative.sum())
        self.count += relative.numel()

    def figures(self, l2_error: float) -> tuple[float, float, float] | None:
        if not self.count:
            return None
        return self.largest, self.relative / self.count, l2_error / math.sqrt(self.count)


def msprobe_grade(tested: Figures, benchmark: Figures, dtype: str) -> str:
    """The strictest level that every quantity meets. It is empty if none can be graded."""
    shared = tested.keys() & benchmark.keys()
    if dtype not in _FLOORS or not shared:
        return ""
    worst = [
        max(tested[name][figure] / max(benchmark[name][figure], _FLOORS[dtype]) for name in shared)
        for figure in range(3)
    ]
    met = (level for level, limits in _LEVELS.items() if all(map(operator.le, worst, limits)))
    return next(met, "below L0")
