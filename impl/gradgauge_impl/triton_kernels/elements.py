"""Loading, rounding and storing elements, and arithmetic that is correctly rounded.

bfloat16 is converted by its bits, because Triton's interpreter truncates where a card rounds.
"""

import torch
import triton
import triton.language as tl

DTYPES = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
}


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.bfloat16:
        wide = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.float16:
        wide = x.to(tl.float32)
    else:
        wide = x
    return wide


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """To the nearest, and at a tie to the even one."""
    if dtype == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        upper = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        rounded = upper.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(dtype)
    return rounded


@triton.jit
def load(places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widen(tl.load(places, mask))


@triton.jit
def store(places: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(places, narrow(x, places.dtype.element_ty), mask)


@triton.jit
def square_root(x: tl.tensor) -> tl.tensor:
    """In float32 the plain forms are approximate."""
    if x.dtype == tl.float32:  # noqa: SIM108  Triton 3.2 would compile both sides.
        root = tl.sqrt_rn(x)
    else:
        root = tl.sqrt(x)
    return root


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:  # noqa: SIM108
        quotient = tl.div_rn(x, y)
    else:
        quotient = x / y
    return quotient
