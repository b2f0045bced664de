"""Holding tensors to a declared bound, and computing the figures of their error."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.tensors import finite_l2, in_blocks, l2, ratio
from gradgauge.numerics import policy
from gradgauge.numerics.bounds import Bound, NotFinite, by_norm, largest
from gradgauge.numerics.checks import WORST, Check, Limit
from gradgauge.numerics.formats import is_narrow, last_place, precision, rounding, unit_roundoff
from gradgauge.numerics.msprobe import FIGURES, ErrorSums

# Under a bound on the norm, smaller elements count their units in the last place as if this large.
_SMALLEST_COUNTED = 1e-5
_ZERO = torch.zeros((), dtype=torch.float64)
EMPTY = "the tensors are empty"


def grade(
    quantity: str,
    got: Tensor,
    want: Tensor,
    bound: Bound,
    *,
    scale: Tensor | float = 1.0,
    must_be_finite: bool = False,
) -> Check:
    """Compare a result with the oracle's, as a judge or an invariant may need to.

    Elements at which the oracle is NaN are left out. Integer results must be equal.

    Args:
        quantity: The name under which the check is reported.
        got: The result, in the dtype that it was computed for.
        want: The right answer, in float64.
        bound: The error that is allowed.
        scale: Multiplies the bound's `absolute` limit.
        must_be_finite: Fail a NaN or an infinity even where the oracle has the same.

    Returns:
        The `Check`, with the errors, the worst element and the limit that was applied.

    >>> want = torch.tensor([3.0, 4.0], dtype=torch.float64)
    >>> print(grade("value", torch.tensor([3.0, 4.5]), want, Bound(absolute=0.25)))
    value: [1] is 4.5, should be 4 (2x the bound)
    """
    if got.shape != want.shape:
        return grade_exactly(quantity, got, want)
    got, want = got.detach().cpu(), want.detach()
    if got.is_complex() and want.is_complex():
        got, want = (torch.view_as_real(each.resolve_conj()) for each in (got, want))
    if not got.is_floating_point():
        return grade_exactly(quantity, got, want)

    half, want = is_narrow(got.dtype), want.double()
    slack = rounding(want, got.dtype) if half else _ZERO
    if bound.norm:
        size = finite_l2(want)
        limits = [by_norm(bound.share(got.dtype), size)]
        return compare(quantity, [Piece("", got, want, slack)], limits, size, must_be_finite)

    factor = precision(got.dtype)
    allowed = (bound.relative * want.abs()).clamp_min(bound.absolute * torch.as_tensor(scale))
    errors = Errors(elementwise=True, must_be_finite=must_be_finite)
    errors.add(Piece("", got, want, allowed * factor + slack))
    origin = (
        f"the declared bound on each element (absolute {bound.absolute * factor:.3g}, relative "
        f"{bound.relative * factor:.3g}){', plus one rounding' * half}"
    )
    # An answer smaller than its own bound would make any relative error meaningless.
    size = max(finite_l2(want), errors.slack)
    return errors.check(quantity, [Limit("element", errors.allowed_at_worst, origin)], size)


@dataclass(frozen=True)
class Piece:
    """One tensor of a result."""

    name: str
    got: Tensor
    want: Tensor
    slack: Tensor  # How far each element may be off free of charge.
    start: Tensor = _ZERO  # What `got` would be if nothing had been computed.


def compare(
    quantity: str,
    pieces: Iterable[Piece],
    limits: list[Limit],
    size: float,
    must_be_finite: bool = False,
) -> Check:
    """The L2 norm of the error beyond the slack must be within the largest of the limits.

    The reported error is the whole of it, relative to `size`.
    """
    errors = Errors(elementwise=False, must_be_finite=must_be_finite)
    for piece in pieces:
        errors.add(piece)
    return errors.check(quantity, limits, size or errors.slack)


class Errors:
    """Accumulates a result's errors block by block, and those that a wrong result would have."""

    def __init__(self, *, elementwise: bool, must_be_finite: bool) -> None:
        self._elementwise, self._must_be_finite = elementwise, must_be_finite
        self.slack = self.allowed_at_worst = 0.0
        self._error = self._excess = self._wrong = self._largest = self._ulps = self._floor = 0.0
        self._worst, self._detail, self._sums = (-1.0, -1.0), "", ErrorSums()
        self._elements = self._left_out = self._nans = self._infinities = 0
        self._faults: dict[object, Tensor] = {}
        self._first_fault, self._zero_is_right = "", True
        self._place: list[int] | None = None
        self._place_of_fault: list[int] | None = None

    def add(self, piece: Piece) -> None:
        if not piece.got.numel():
            return
        self._floor, row = unit_roundoff(piece.got.dtype), 0
        smallest = 0.0 if self._elementwise else _SMALLEST_COUNTED * _largest_finite(piece.want)
        whole = (each.expand_as(piece.want) for each in (piece.slack, piece.start))
        for block in in_blocks(piece.got.cpu(), piece.want, *whole):
            self._add_block(Piece(piece.name, *block), row, smallest)
            row += len(block[0]) if piece.got.dim() else 0

    def _add_block(self, block: Piece, row: int, smallest: float) -> None:
        got, want, slack = block.got.double(), block.want, block.slack
        distance, magnitude = (want - got).abs_(), want.abs()
        signal = (want - block.start).abs_()
        error, room = l2(distance), l2(slack)
        self._elements, left_out_before = self._elements + got.numel(), self._left_out
        if not math.isfinite(error + room):
            left_out, slack = self._set_aside(block, row), slack.nan_to_num(0, 0, 0)
            for each in (distance, magnitude, signal):
                each.masked_fill_(left_out, 0)
            error, room = l2(distance), l2(slack)
        self._zero_is_right = self._zero_is_right and not signal.to(block.got.dtype).double().any()

        wrong = signal.mul_(policy.PLAINLY_WRONG)
        if self._elementwise:
            beyond, wrong = ((each / slack).nan_to_num_(0, math.inf) for each in (distance, wrong))
            self._excess = max(self._excess, float(beyond.max()))
            self._wrong = max(self._wrong, float(wrong.max()))
        else:
            beyond = (distance - slack).clamp_min_(0)
            self._excess = math.hypot(self._excess, l2(beyond))
            self._wrong = math.hypot(self._wrong, l2(wrong.sub_(slack).clamp_min_(0)))
        self._error = math.hypot(self._error, error)
        self.slack = math.hypot(self.slack, room)
        self._sums.add(distance, magnitude, block.got.dtype, self._left_out - left_out_before)

        peaks = float(beyond.max()), float(distance.max())
        self._largest = max(self._largest, peaks[1])
        if peaks > self._worst:
            index = _argmax(beyond if peaks[0] else distance)
            self._worst, self._detail = peaks, _element(block, index, row)
            self.allowed_at_worst, self._place = float(slack[index]), _whole_index(index, row)
        # Any error in a right value of 0 would be countless units, so the magnitude has a floor.
        magnitude = magnitude.maximum(slack) if self._elementwise else magnitude
        ulps = distance.div_(last_place(magnitude.clamp_min_(smallest), block.got.dtype))
        self._ulps = max(self._ulps, float(ulps.max()))

    def _set_aside(self, block: Piece, row: int) -> Tensor:
        """Return a mask of the elements that are not finite, and note which of them are faults."""
        got, want = block.got.double(), block.want
        left_out = ~(got.isfinite() & want.isfinite())
        # A right value beyond the dtype's range rounds to infinity.
        faults = left_out & ~want.isnan() & (got != want.to(block.got.dtype).double())
        if self._must_be_finite:
            faults = ~got.isfinite()
        self._left_out += int(left_out.sum())
        if faults.any():
            self._faults[block.name, row] = faults
            self._nans += int((faults & got.isnan()).sum())
            self._infinities += int((faults & got.isinf()).sum())
            if not self._first_fault:
                index = _argmax(faults.byte())
                self._first_fault = _element(block, index, row)
                self._place_of_fault = _whole_index(index, row)
        return left_out

    def check(self, quantity: str, limits: list[Limit], size: float) -> Check:
        """Return the verdict under the largest of these limits."""
        return self._concluded(largest(self._under(quantity, limit, size) for limit in limits))

    def verdict(self, quantity: str, size: float, **found: Any) -> Check:
        """Return a `Check` with the caller's verdict on the finite elements, and these figures."""
        return self._concluded(Check(quantity, **self._figures(size), **found))

    def _figures(self, size: float) -> dict[str, Any]:
        return {
            "error": ratio(self._error, size),
            "noise_floor": self._floor,
            "largest_error": self._largest,
            "ulps": self._ulps,
            "msprobe": self._sums.figures(self._elements),
        }

    def _concluded(self, finite: Check) -> Check:
        quantity = finite.quantity
        if self._elements == self._left_out:
            reason = "the oracle gives no finite value" if self._elements else EMPTY
            finite = Check.unchecked(quantity, "no value is finite" if self._faults else reason)
        if not self._faults:
            return finite
        counts = {"NaN": self._nans, "infinite": self._infinities}
        kinds = [
            f"{n:,} of {self._elements:,} values are {kind}" for kind, n in counts.items() if n
        ]
        return NotFinite(
            quantity, WORST, self._first_fault, WORST, self._floor, WORST, WORST, [WORST] * FIGURES,
            remark=" and ".join(kinds) or "the right value is infinite",
            cause="not finite", place=self._place_of_fault, finite_part=finite, places=self._faults,
        )  # fmt: skip

    def _under(self, quantity: str, limit: Limit, size: float) -> Check:
        unit = 1.0 if self._elementwise else limit.value
        # Where the right answer is zero, no share of it is wrong, but 1 is.
        wrong = ratio(1, limit.value) if self._zero_is_right else ratio(self._wrong, unit)
        return Check(
            quantity,
            ratio(self._excess, unit),
            self._detail,
            **self._figures(size),
            limit=replace(limit, value=min(limit.value, WORST)),
            wrong_answer_used=wrong,
            place=self._place,
        )


def _largest_finite(values: Tensor) -> float:
    size = max(abs(float(end)) for end in values.aminmax())
    return size if math.isfinite(size) else float(values.abs().nan_to_num_(0, 0, 0).max())


def _argmax(ranking: Tensor) -> tuple[int, ...]:
    flat, shape = int(ranking.argmax()), ranking.shape
    return tuple(flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def _whole_index(index: tuple[int, ...], row: int) -> list[int]:
    return [row + index[0], *index[1:]] if index else []


def _element(block: Piece, index: tuple[int, ...], row: int) -> str:
    place = f"{block.name}{_whole_index(index, row) or ''}"
    got, want = block.got[index].item(), block.want[index].item()
    digits = 17 if block.got.dtype == torch.float64 else 9
    same = got == want or (math.isnan(got) and math.isnan(want))
    right = "finite" if same and not math.isfinite(got) else f"{want:.{digits}g}"
    return f"{place} is {got:.{digits}g}, should be {right}".lstrip()


def element_at(got: Tensor, want: Tensor, index: tuple[int, ...]) -> str:
    """Return words such as "[2, 5] is 1.5, should be 1.25"."""
    return _element(Piece("", got, want, _ZERO), index, 0)


def grade_exactly(quantity: str, got: Tensor, want: Tensor) -> Check:
    """Compare what no rounding can change: the shape, and the values if they are integers."""
    if got.shape != want.shape:
        shapes = f"has shape {tuple(got.shape)}, should have {tuple(want.shape)}"
        return Check(quantity, math.inf, shapes, error=math.inf, cause="shape")
    if not got.numel():
        return Check.unchecked(quantity, EMPTY)
    wrong, limit = got != want, Limit("element", 0.0, "the rule that integers must be equal")
    if not wrong.any():
        return Check(quantity, 0.0, error=0.0, limit=limit)
    detail = _element(Piece("", got, want, _ZERO), _argmax(wrong.byte()), 0)
    return Check(quantity, math.inf, detail, error=float(wrong.double().mean()), limit=limit)
