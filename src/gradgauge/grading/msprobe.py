"""The grade that Ascend's msprobe gives one device's error against another's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from gradgauge.grading.checks import Check

# The most that the largest relative, mean relative and root mean square error may be, as ratios.
_LEVELS = {"L2": (2, 1.2, 1.2), "L1": (5, 1.5, 1.5), "L0": (10, 2, 2)}
# The benchmark's errors count as at least this. For float32 that is loose.
_FLOORS = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-14}
_AVOIDS_ZERO = 1e-7


@dataclass
class ErrorSums:
    largest: float = 0.0
    relative: float = 0.0
    count: int = 0

    def add(self, distance: Tensor, magnitude: Tensor) -> None:
        relative = (magnitude + _AVOIDS_ZERO).reciprocal_().mul_(distance)
        self.largest = max(self.largest, float(relative.max()))
        self.relative += float(relative.sum())
        self.count += relative.numel()

    def figures(self, l2_error: float) -> tuple[float, float, float] | None:
        if not self.count:
            return None
        return self.largest, self.relative / self.count, l2_error / math.sqrt(self.count)


def msprobe_grade(tested: Iterable[Check], benchmark: Iterable[Check], dtype: str) -> str | None:
    """The strictest level that every quantity meets, or None if none can be graded."""
    theirs = {check.quantity: check.msprobe for check in benchmark}
    ratios = [
        [
            ours / max(other, _FLOORS[dtype])
            for ours, other in zip(check.msprobe, known, strict=True)
        ]
        for check in tested
        if dtype in _FLOORS and check.msprobe and (known := theirs.get(check.quantity))
    ]
    if not ratios:
        return None
    worst = [max(column) for column in zip(*ratios, strict=True)]
    met = (
        level
        for level, limits in _LEVELS.items()
        if all(map(float.__le__, worst, map(float, limits)))
    )
    return next(met, "below L0")
