"""How far rounding can move each element of a result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradgauge.core.tensors import finite_l2
from gradgauge.numerics import policy
from gradgauge.numerics.formats import is_narrow, typical_rounding, underflow

# An element that a jump can reach may take the whole jump, within the limit on the worst element.
_SHARE_OF_A_JUMP = 1 / 4


@dataclass(frozen=True)
class Noise:
    """What is known of the rounding errors of one result.

    `Noise(dtype)` stands for the result's own rounding alone. The other fields hold what noisy runs
    have shown, and can only add to it. All tensors are float64, finite, and of the result's shape.

    Args:
        dtype: The precision of the work, which may be coarser than the result's own dtype.
        samples: For each source of noise, how far each of its runs moved the result.
        trusted: The error that the trusted code really has in the tested dtype.
        jumps: How far each element jumps, as at a kink, within reach of rounding.
        least: An error that every element may have, however small it is.
        roundings: How often the stored result was rounded, as a weight is in every step.
        slack: The most that those roundings can add up to in each element, if all go one way.
        pooled: Whether any single element may be as noisy as the noisiest one.
        may_cancel: Whether any small element may be the difference of terms of typical size.
    """

    dtype: torch.dtype
    samples: Sequence[Sequence[Tensor]] = ()
    trusted: Tensor | None = None
    jumps: Tensor | None = None
    least: float = 0.0
    roundings: float = 1.0
    slack: Tensor | None = None
    pooled: bool = False
    may_cancel: bool = True

    @property
    def sources(self) -> list[Sequence[Tensor]]:
        trusted = [] if self.trusted is None else [[self.trusted]]
        return [runs for runs in (*self.samples, *trusted) if runs]

    def times(self, factor: float) -> "Noise":
        """Return the noise that runs with so many times the errors would have shown."""
        return replace(self, samples=[[factor * run for run in runs] for runs in self.samples])

    def beyond(self, slack: Tensor) -> "Noise":
        """Return the noise that is left when each element may be off by its slack for free."""

        def excess(moved: Tensor) -> Tensor:
            return (moved.abs() - slack).nan_to_num_(0, 0, 0).clamp_min_(0)

        samples = [list(map(excess, runs)) for runs in self.sources]
        return replace(self, samples=samples, trusted=None)

    def share(self) -> float:
        """Return the least noise of the work, as a share of the size of what it computes."""
        return typical_rounding(self.dtype) * (
            1 if is_narrow(self.dtype) else policy.WIDE_ROUNDINGS
        )

    def smallest(self, stored_in: torch.dtype) -> float:
        return max(underflow(stored_in), underflow(self.dtype), self.least)

    def measured(self, masked: Tensor | None) -> Tensor | None:
        """Return each element's spread under the source of noise that moves it most.

        An estimate from a few runs is often too low, so no element gets less than the average.
        """
        spreads = [spread_of(runs) for runs in self.sources]
        if not spreads:
            return None
        spread = spreads.pop()
        for other in spreads:
            spread.clamp_min_(other)
        spread.clamp_min_(typical(spread, masked))
        return spread if self.jumps is None else spread.clamp_min_(_SHARE_OF_A_JUMP * self.jumps)


def spread_of(runs: Sequence[Tensor]) -> Tensor:
    """Return the root mean square of the runs, counting one more run that moves nothing.

    The further run keeps a first estimate low, so that luck in it excuses no fault.
    """
    total = runs[0].abs()
    for run in runs[1:]:
        total.hypot_(run)
    return total.div_(math.sqrt(len(runs) + 1))


def typical(values: Tensor, masked: Tensor | None) -> Tensor:
    """Return the root mean square, apart for the masks, which would drown the other values."""
    if masked is None:
        return values.new_tensor(finite_l2(values) / math.sqrt(values.numel() or 1))
    return typical(values[masked], None).where(masked, typical(values[~masked], None))
