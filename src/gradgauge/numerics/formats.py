"""Facts about floating-point formats."""

import torch
from torch import Tensor, finfo  # Bound now, since an optimizer may be shown another `torch.finfo`.

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# The error of rounding is uniform within half a last place. Averaged over a binade, its root mean
# square is this share of the unit roundoff.
TYPICAL_SHARE = 0.425
_EXPONENT_BITS = 0x7FF << 52


def is_narrow(dtype: torch.dtype) -> bool:
    return dtype.itemsize < 4


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which kernels do the arithmetic for tensors of this one."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=unit_roundoff)


def precision(dtype: torch.dtype) -> float:
    """Return the factor by which a bound that is stated for float32 applies to this dtype."""
    return unit_roundoff(compute_dtype(dtype)) / unit_roundoff(torch.float32)


def unit_roundoff(dtype: torch.dtype) -> float:
    """Return the largest relative error of rounding a normal number to this dtype."""
    return finfo(dtype).eps / 2


def typical_rounding(dtype: torch.dtype) -> float:
    """Return the root mean square of the relative error of rounding to this dtype."""
    return TYPICAL_SHARE * unit_roundoff(dtype)


def rounding(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the most that rounding each value to `dtype` can move it."""
    return values.abs().clamp_min_(finfo(dtype).tiny).mul_(unit_roundoff(dtype))


def last_place(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the spacing of `dtype`'s numbers at each of these float64 values."""
    info = finfo(dtype)
    bits = values.abs().clamp_min_(info.tiny).view(torch.int64)
    return bits.bitwise_and_(_EXPONENT_BITS).view(torch.float64).mul_(info.eps)


def underflow(dtype: torch.dtype) -> float:
    """Return the error that any small result may have.

    Kernels may flush subnormal numbers to zero, except in the dtypes whose range needs them.
    """
    info = finfo(dtype)
    return info.tiny * (info.eps if dtype in (torch.float16, *FLOAT8_DTYPES) else 1)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


# By name, since a card's reduced forms of float32 are no dtypes.
UNIT_ROUNDOFFS = {
    name_of(dtype): unit_roundoff(dtype)
    for dtype in (torch.float64, torch.float32, *HALF_DTYPES, *FLOAT8_DTYPES)
} | {"TF32": 2.0**-11, "HF32": 2.0**-11}
