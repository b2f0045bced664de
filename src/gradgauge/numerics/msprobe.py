"""The grade that Ascend's msprobe gives one device's error against another's.

The rule and its constants are those of the benchmark standard in mindstudio-probe 26.2.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradgauge.core.tensors import in_blocks, l2
from gradgauge.numerics.checks import WORST

# As ratios, the most that these may be: the largest relative, mean relative and root mean square
# error of the ordinary values, and the share of the small values that are off.
_LEVELS = {"L2": (2, 1.2, 1.2, 2), "L1": (5, 1.5, 1.5, 2), "L0": (10, 2, 2, 2)}
FIGURES = 4
GRADES = (*_LEVELS, "below L0")  # The best comes first.
# The benchmark's errors count as at least this. For float32 that is loose.
_FLOORS = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-14}
# Up to which size a value is small, and beyond which error a small value is off.
_SMALL = dict.fromkeys((torch.float16, torch.bfloat16), (2**-10, 1e-16))
_USUAL_SMALL = 2**-20, 2**-30
Figures = Mapping[str, Sequence[float]]  # Those of each quantity.


@dataclass
class ErrorSums:
    largest: float = 0.0
    relative: float = 0.0
    length: float = 0.0  # Of the errors.
    ordinary: int = 0
    small: int = 0
    small_and_off: int = 0

    def add(self, distance: Tensor, magnitude: Tensor, dtype: torch.dtype, left_out: int) -> None:
        """Add a block.

        Its `left_out` elements are not finite, and have distance and magnitude 0.
        """
        size, tolerance = _SMALL.get(dtype, _USUAL_SMALL)
        if count := int((small := magnitude <= size).count_nonzero()):
            self.small += count - left_out
            self.small_and_off += int((small & (distance > tolerance)).count_nonzero())
            distance = distance.masked_fill(small, 0)
        relative = distance / (magnitude + (2**-8 if dtype == torch.bfloat16 else 2**-52))
        self.largest = max(self.largest, float(relative.max()))
        self.relative += float(relative.sum())
        self.length = math.hypot(self.length, l2(distance))
        self.ordinary += distance.numel() - count

    def figures(self, elements: int) -> tuple[float, ...] | None:
        if not elements:
            return None
        rms = self.length * math.sqrt(1 / (self.ordinary + 1e-4) + 1e-4 / elements)
        mean, off = self.relative / max(self.ordinary, 1), self.small_and_off / max(self.small, 1)
        return self.largest, mean, rms, off


def figures_of(got: Tensor, want: Tensor) -> Sequence[float]:
    """Return the four figures from which msprobe's grade is made.

    Elements at which the oracle is not finite are left out. Any other NaN is the worst error.
    """
    sums = ErrorSums()
    for mine, right in in_blocks(got.flatten(), want.flatten()):
        left_out = ~right.to(got.dtype).isfinite()
        distance = (right - mine).abs_().nan_to_num_(WORST, WORST).masked_fill_(left_out, 0)
        sums.add(distance, right.abs().masked_fill_(left_out, 0), got.dtype, int(left_out.sum()))
    return sums.figures(got.numel()) or ()


def msprobe_grade(tested: Figures, benchmark: Figures, dtype: str) -> str:
    """Return the strictest level that every quantity meets, or "" if none can be graded."""
    # Release 0.1.0 stored three figures, which included the small values.
    shared = [name for name in tested if len(tested[name]) == len(benchmark.get(name, ()))]
    if dtype not in _FLOORS or not shared:
        return ""
    ratios = [
        [ours / max(theirs, _FLOORS[dtype]) for ours, theirs in zip(*pair, strict=True)]
        for pair in ((tested[name], benchmark[name]) for name in shared)
    ]
    for level, limits in _LEVELS.items():
        if all(all(map(operator.le, each, limits)) for each in ratios):
            return level
    return GRADES[-1]
