"""Telling the operator that makes a NaN or overflows from those that hand one on."""

import math
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Call
from gradgauge.core.tensors import masked_places
from gradgauge.core.torch_internals import leaves
from gradgauge.numerics.checks import WORST, Check
from gradgauge.numerics.formats import name_of

# These name the checks. In the first two, float64 would have given a finite number.
# The last is for a loss, a gradient or a weight.
FAULTS = BROKEN, OVERFLOW, NAN, NAN_FROM_INFINITY, NOT_FINITE = (
    "finite result", "overflow", "NaN", "NaN from infinity", "not finite",
)  # fmt: skip
FINITE, INFINITE, NOT_A_NUMBER = range(3)
_OVERWRITES_SELF = ("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_")


def level(value: Any) -> int:
    """Return the worst kind of number in a tensor or a plain value."""
    ends: tuple[float, ...] = (value,) if isinstance(value, float) else ()
    if isinstance(value, Tensor) and value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
        if math.isfinite(value.sum().item()):  # The quickest test, but the sum may overflow.
            return FINITE
        ends = (math.nan if value.isnan().any() else math.inf if value.isinf().any() else 0.0,)
    return max((math.isnan(x) + (not math.isfinite(x)) for x in ends), default=FINITE)


def read_inputs(operation: Any, call: Call) -> list[Any]:
    """Return the arguments without a destination, which may hold anything."""
    name = operation.overloadpacket.__name__
    ignored = {"out", "self"} if name in _OVERWRITES_SELF or name.endswith("_like") else {"out"}
    return leaves([value for key, value in call.inputs.items() if key not in ignored])


def check_finite(name: str, got: Tensor, want: Tensor | None, inputs: list[Any]) -> Check | None:
    """Return a failure if `got` is not finite by this operator's own doing."""
    given = max(map(level, inputs), default=FINITE)
    if given == NOT_A_NUMBER:
        return None
    right = torch.full_like(got, math.nan) if want is None else want
    in_range = right.to(got.dtype).isfinite()
    overflow = got.isinf() & right.isfinite() & ~in_range
    if overflow.any() and not got.is_complex() and any(map(_is_a_mask, inputs)):
        overflow &= got > 0  # A mask may round to -inf, or be added to another.
    also = "" if want is None else ", as in float64"
    for quantity, places, remark in (
        (BROKEN, ~got.isfinite() & in_range, "float64 gives a finite number that the dtype holds"),
        (OVERFLOW, overflow, f"the right value is too large for {name_of(got.dtype)}"),
        (NAN, got.isnan() & (given == FINITE), f"its inputs are finite, and it gives NaN{also}"),
        (NAN_FROM_INFINITY, got.isnan(), f"an infinite input gives NaN{also}"),
    ):
        if count := int(places.sum()):
            index = tuple(places.nonzero()[0].tolist())
            detail = f"{name}{list(index) if index else ''} is {got[index].item():.9g}"
            if bool(right[index].isfinite()):
                detail += f", should be {right[index].item():.9g}"
            detail += f" ({count:,} of {got.numel():,} values)"
            return Check(quantity, WORST, detail, WORST, remark=remark, cause="not finite")
    return None


def _is_a_mask(value: Any) -> bool:
    x = torch.tensor(value, dtype=torch.float64) if isinstance(value, int | float) else value
    return isinstance(x, Tensor) and masked_places(x) is not None
