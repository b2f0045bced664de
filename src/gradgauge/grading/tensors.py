"""Grading tensors against the oracle's."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gradgauge.grading.bounds import HALF_DTYPES, Bound, precision, rounding, unit_roundoff
from gradgauge.grading.checks import Check
from gradgauge.grading.msprobe import ErrorSums

# Under a bound on the norm, smaller elements count their units in the last place as if this large.
_SMALLEST_COUNTED = 1e-5
_BLOCK_ELEMENTS = 1 << 16


def grade(
    quantity: str, got: Tensor, want: Tensor, bound: Bound, *, scale: Tensor | float = 1.0
) -> Check:
    """Compare a result with the oracle's float64 one. Integer results must be equal."""
    if got.shape != want.shape:
        shapes = f"has shape {tuple(got.shape)}, should have {tuple(want.shape)}"
        return Check(quantity, math.inf, shapes, error=math.inf)
    if not got.is_floating_point():
        return _grade_integers(quantity, got.cpu(), want)

    magnitude = _magnitudes(want)
    factor = precision(got.dtype)
    slack = rounding(magnitude, got.dtype) if got.dtype in HALF_DTYPES else 0 * magnitude
    if bound.norm:
        limit = max(bound.norm * factor, bound.roundings * unit_roundoff(got.dtype)) * l2(magnitude)
        return grade_by_norm(quantity, [Piece("", got, want, slack)], limit, l2(magnitude))

    allowed = (bound.relative * magnitude).clamp_min(bound.absolute * torch.as_tensor(scale))
    allowed = allowed * factor + slack
    distance = distances(got, want)
    shares = (distance / allowed).masked_fill_(distance == 0, 0).nan_to_num_(math.inf, math.inf)
    if not shares.numel():
        return Check(quantity, 0.0, error=0.0)
    sums = ErrorSums()
    sums.add(distance, magnitude)
    return Check(
        quantity,
        float(shares.max()),
        worst_element("", got, want, shares),
        # An answer smaller than its own bound would make any relative error meaningless.
        error=ratio(l2(distance), max(l2(magnitude), l2(allowed))),
        noise_floor=unit_roundoff(got.dtype),
        largest_error=float(distance.max()),
        ulps=_ulps(distance, magnitude.maximum(allowed), got.dtype),
        msprobe=sums.figures(l2(distance)),
    )


@dataclass(frozen=True)
class Piece:
    """One tensor of a result, and how far each element may be off free of charge."""

    name: str
    got: Tensor
    want: Tensor
    slack: Tensor


def in_blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views of the same rows of each. Temporaries of a large tensor would cost page faults."""
    first = tensors[0]
    if first.numel() <= _BLOCK_ELEMENTS:
        return iter([tensors])
    rows = max(_BLOCK_ELEMENTS * len(first) // first.numel(), 1)
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def grade_by_norm(quantity: str, pieces: Iterable[Piece], limit: float, size: float) -> Check:
    """The L2 norm of the error beyond the slack must be within `limit`.

    The reported error is the whole of it, relative to `size`.
    """
    error = excess = slack = largest = ulps = floor = 0.0
    worst, detail, sums = (-1.0, -1.0), "", ErrorSums()
    for piece in pieces:
        if not piece.got.numel():
            continue
        floor, first_row = unit_roundoff(piece.got.dtype), 0
        top = max(float(_magnitudes(want).max()) for (want,) in in_blocks(piece.want))
        for got, want, free in in_blocks(piece.got.detach().cpu(), piece.want, piece.slack):
            distance = distances(got, want)
            beyond = (distance - free.nan_to_num(0, 0, 0)).clamp_min_(0)
            error, excess = math.hypot(error, l2(distance)), math.hypot(excess, l2(beyond))
            slack = math.hypot(slack, l2(free))
            peaks = float(beyond.max()), float(distance.max())
            largest = max(largest, peaks[1])
            magnitude = _magnitudes(want)
            sums.add(distance, magnitude)
            magnitude.clamp_min_(_SMALLEST_COUNTED * top)
            ulps = max(ulps, _ulps(distance, magnitude, got.dtype))
            if peaks > worst:
                ranking = beyond if peaks[0] else distance
                worst, detail = peaks, worst_element(piece.name, got, want, ranking, first_row)
            first_row += len(got) if got.dim() else 0
    return Check(
        quantity,
        ratio(excess, limit),
        detail,
        error=ratio(error, size or slack),
        noise_floor=floor,
        largest_error=largest,
        ulps=ulps,
        msprobe=sums.figures(error),
    )


def distances(got: Tensor, want: Tensor) -> Tensor:
    """|got - want|: infinite where only one is finite, 0 where both are the same non-number."""
    wide = got.detach().cpu().double()
    distance = (wide - want).abs_()
    if math.isfinite(distance.sum()):
        return distance
    # A right value beyond the dtype's range rounds to infinity.
    agree = (wide.isinf() & (wide == want.to(got.dtype))) | (wide.isnan() & want.isnan())
    return distance.nan_to_num_(math.inf, math.inf).masked_fill_(agree, 0)


def identical(first: object, second: object) -> bool:
    """Whether two nests of tensors hold the same values. NaN equals NaN."""
    left, right = tree_leaves(first), tree_leaves(second)
    return len(left) == len(right) and all(map(_same_leaf, left, right))


def _same_leaf(first: object, second: object) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return type(first) is type(second) and first == second
    first, second = first.detach().cpu(), second.detach().cpu()
    return first.shape == second.shape and bool(
        ((first == second) | (first.isnan() & second.isnan())).all()
    )


def worst_element(name: str, got: Tensor, want: Tensor, ranking: Tensor, first_row: int = 0) -> str:
    index = (
        tuple(map(int, torch.unravel_index(ranking.argmax(), ranking.shape)))
        if ranking.dim()
        else ()
    )
    place = f"{name}{[first_row + index[0], *index[1:]]} " if index else f"{name} ".lstrip()
    digits = 17 if got.dtype == torch.float64 else 9
    return f"{place}is {got[index].item():.{digits}g}, should be {want[index].item():.{digits}g}"


def l2(values: Tensor) -> float:
    """The L2 norm, also of values whose squares leave the range."""
    norm = float(torch.linalg.vector_norm(values))
    if 1e-140 < norm < math.inf or not values.numel():
        return norm
    peak = float(values.abs().max())
    return peak * float(torch.linalg.vector_norm(values / peak)) if 0 < peak < math.inf else peak


def ratio(part: float, whole: float) -> float:
    if part == 0:
        return 0.0
    return part / whole if whole else math.inf


def _magnitudes(want: Tensor) -> Tensor:
    return want.abs().nan_to_num_(0, 0, 0)


def _ulps(distance: Tensor, magnitude: Tensor, dtype: torch.dtype) -> float:
    """Callers floor the magnitude: any error in a right value of 0 is countless units."""
    info = torch.finfo(dtype)
    binade = magnitude.clamp_min_(info.tiny).log2_().floor_().exp2_()
    return float((distance / binade).max()) / info.eps


def _grade_integers(quantity: str, got: Tensor, want: Tensor) -> Check:
    wrong = got != want
    if not wrong.any():
        return Check(quantity, 0.0, error=0.0)
    detail = worst_element("", got, want, wrong.byte())
    return Check(quantity, math.inf, detail, error=float(wrong.double().mean()))
