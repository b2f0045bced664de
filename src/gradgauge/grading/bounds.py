"""Declared limits on error, and what rounding adds to them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Bound:
    """A limit for float32. It shrinks with float64's precision; half types add one rounding.

    Either each element may be off by max(`absolute` * scale, `relative` * |right value|), or the
    whole by `norm` times the right answer's L2 norm. `scale` is called like the oracle. With
    every limit at 0 the result must be exact.
    """

    absolute: float = 0.0
    relative: float = 0.0
    norm: float = 0.0
    scale: Callable[..., Tensor] | None = None
    # With `norm`: the limit is at least this many roundings of the result's own dtype.
    roundings: float = 0.0

    def __post_init__(self) -> None:
        if not all(0 <= limit < 1e30 for limit in (self.absolute, self.relative, self.norm)):
            raise ValueError(f"a bound's limits must be finite and not negative, got {self}")
        if self.norm and (self.absolute or self.relative):
            raise ValueError("a bound limits either the norm or each element, not both")


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def precision(dtype: torch.dtype) -> float:
    """What a bound stated for float32 is multiplied by."""
    return torch.finfo(compute_dtype(dtype)).eps / torch.finfo(torch.float32).eps


def unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def rounding(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The most that rounding each value to `dtype` can move it."""
    return values.abs().clamp_min_(torch.finfo(dtype).tiny).mul_(unit_roundoff(dtype))
