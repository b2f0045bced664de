"""Grading one operator's results, with limits that follow its dtype and its conditioning."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Call
from gradgauge.core.snapshots import widened
from gradgauge.core.tensors import (
    SMALLEST_MASK,
    finite_l2,
    in_blocks,
    l2,
    magnitudes,
    masked_places,
    ratio,
    signed_noise,
)
from gradgauge.numerics import formats
from gradgauge.numerics.bounds import Bound, by_norm
from gradgauge.numerics.checks import Check, Limit
from gradgauge.numerics.comparison import Piece, compare, grade
from gradgauge.numerics.formats import (
    HALF_DTYPES,
    compute_dtype,
    precision,
    rounding,
    unit_roundoff,
)
from gradgauge.subjects.operator import replay

_SHARE = 1e-5  # Of a float32 result's norm, as for any function.
_ROUNDINGS = 4  # A right kernel is exact for inputs that are this many roundings off.
_FEW_ELEMENTS, _TIMES_THE_SENSITIVITY, _TIMES_IF_FEW = 64, 2, 8
_TIMES_THE_PEAK = 16
# Equal terms, or tiny ones, all round the same way. Only a short sum may be one running sum.
_RUNNING_SUMS, _MOST_FOR_ONE_SUM = 32, 5e-4
_REDUCED_ROUNDOFF = {"TF32": 2.0**-10, "HF32": 2.0**-10, "bfloat16": 2.0**-8}
_NOTABLE_ERROR, _SMALLEST_SCREENED = 1e-4, 1e-30


class OperationGrader:
    """A result that misses the plain limit costs further runs of the oracle."""

    def __init__(self, operation: Any, call: Call, reduced_precision: str) -> None:
        self._operation, self._call, self._reduced = operation, call, reduced_precision
        self._tensors = call.tensors()
        self._nearby: dict[tuple[int, bool], list[replay.Results]] = {}

    def screen(self, name: str, got: Tensor, want: Tensor) -> Check | None:
        """A pass for a result that is plainly right, at a third of the cost of describing it."""
        if got.shape != want.shape or not got.is_floating_point() or want.dtype != torch.float64:
            return None
        before, half = self._before(name, want), got.dtype in HALF_DTYPES
        flat = [x.reshape(-1) for x in (got, want, before) if x is not None]
        error = excess = size = update = 0.0
        for mine, right, *start in in_blocks(*flat):
            distance = mine.double().sub(right)
            error, size = math.hypot(error, l2(distance)), math.hypot(size, l2(right))
            if start:
                update = math.hypot(update, l2(start[0].double().sub(right)))
            if start or half:
                beyond = distance.abs_().sub_(right.abs(), alpha=unit_roundoff(got.dtype))
                excess = math.hypot(excess, l2(beyond.clamp_min_(0)))
        limit = _plain_limit(got.dtype, size, size if before is None else update)
        used = ratio(excess if half or before is not None else error, limit.value)
        if not (used <= 1 and size > _SMALLEST_SCREENED * got.numel() ** 0.5) or not math.isfinite(
            error
        ):
            return None
        if size > -SMALLEST_MASK and masked_places(want) is not None:
            return None
        return Check(
            name, used, error=error / size, noise_floor=unit_roundoff(got.dtype), limit=limit
        )

    def grade(self, name: str, got: Tensor, want: Tensor) -> Check:
        if got.shape != want.shape or not got.numel():
            return grade(name, got, want, Bound())
        if not (got.is_floating_point() or got.is_complex()):
            return self._grade_integers(name, got, want)
        got, want = _real(got), _real(want).double()
        slack, visible = rounding(want, got.dtype), want
        if (masked := masked_places(want)) is not None:  # It would hide every other element.
            slack, visible = slack.where(~masked, want.abs() / 16), want.masked_fill(masked, 0)
        size = update = finite_l2(visible)
        if (before := self._before(name, want)) is not None:
            update = finite_l2(want - before)
            slack.mul_(1 if got.dtype in HALF_DTYPES else 2)
        piece = Piece("", got, want, slack)
        limits = [_plain_limit(got.dtype, size, update), underflow(got.dtype, got.numel())]
        check = compare(name, [piece], limits, finite_l2(want))
        if check.passed:
            return check
        return self._allow_for_conditioning(check, piece, limits, size)

    def _before(self, name: str, like: Tensor) -> Tensor | None:
        """The earlier values of a tensor that the operator updates."""
        before = self._tensors.get(name.removesuffix(replay.AFTER))
        updated = before is not None and before.shape == like.shape and not name.startswith("out")
        return before if updated else None

    def _allow_for_conditioning(
        self, plain: Check, piece: Piece, limits: list[Limit], size: float
    ) -> Check:
        name, got, want = plain.quantity, piece.got, piece.want
        terms, unit = self._terms(got.numel()), unit_roundoff(got.dtype)
        summed = max(x.numel() for x in (got, *self._tensors.values())) / got.numel()
        one_way = unit_roundoff(compute_dtype(got.dtype)) * summed
        stagnation = max(
            one_way / _RUNNING_SUMS, min(one_way / 2, _MOST_FOR_ONE_SUM * precision(got.dtype))
        )
        share = unit * math.sqrt(self._collisions) + stagnation
        limits = [*limits, by_norm(share, size, "the right answer's L2 norm, for rounded sums")]
        moved = peak = 0.0
        for answers in self.nearby(terms, got.numel()):
            if name in answers and (other := _real(answers[name])).shape == want.shape:
                distance = (other - want).abs_().nan_to_num_(0, 0, 0)
                moved, peak = max(moved, finite_l2(distance)), max(peak, float(distance.max()))
        times = _TIMES_IF_FEW if got.numel() < _FEW_ELEMENTS else _TIMES_THE_SENSITIVITY
        origin = f"{times} times what rounding the inputs does to the oracle"
        limits.append(Limit("sensitivity", times * moved, origin))
        check = replace(compare(name, [piece], limits, size), error=plain.error)
        if check.passed and got.dtype in HALF_DTYPES:
            # One wrong element among millions would be lost in a half type's norm.
            largest = float(piece.slack.nan_to_num(0, 0, 0).median()) / unit
            allowed = _TIMES_THE_PEAK * max(peak, share * largest)
            each = grade(name, got, want, Bound(absolute=allowed, relative=_TIMES_THE_PEAK * share))
            if not each.passed and each.limit:
                origin = f"{_TIMES_THE_PEAK} times what rounding the inputs does to any element"
                return replace(each, error=plain.error, limit=replace(each.limit, origin=origin))
        if (
            check.status == "ok"
            and got.dtype == torch.float32
            and (check.error or 0) > _NOTABLE_ERROR
        ):
            if self._reduced:
                return replace(check, remark=f"{self._reduced} is on, and rounds its inputs")
            if stagnation > _NOTABLE_ERROR:
                lost = f"a sum of {summed:,.0f} terms in float32 is off by {check.error:.1e}"
                return replace(check, remark=lost)
        return check

    def _grade_integers(self, name: str, got: Tensor, want: Tensor) -> Check:
        check = grade(name, got, want, Bound())
        if check.passed:
            return check
        others = (answers.get(name, want) for answers in self.nearby(1, 1, untie=True))
        unstable = max((int((x != want).sum()) for x in others if x.shape == want.shape), default=0)
        if int((got != want).sum()) > 4 * unstable:
            return check
        return Check.unchecked(name, "ties or rounding leave it a free choice")

    def nearby(self, terms: int, elements: int, untie: bool = False) -> list[replay.Results]:
        """The oracle's answers on inputs that are a few roundings off, on both sides."""
        if (terms, untie) not in self._nearby:
            small = sum(map(Tensor.numel, self._tensors.values())) < 1 << 15
            moves = [(seed, sign) for seed in range(3 if small else 1) for sign in (1, -1)]
            self._nearby[terms, untie] = [
                self._moved(seed, sign, terms, untie)
                for seed, sign in (
                    moves if small or untie or elements < _FEW_ELEMENTS else moves[:1]
                )
            ]
        return self._nearby[terms, untie]

    def _moved(self, seed: int, sign: int, terms: int, untie: bool) -> replay.Results:
        generator = torch.Generator().manual_seed(seed)

        def move(x: Tensor) -> Tensor:
            if not (x.is_floating_point() or x.is_complex()) or not x.numel():
                return widened(x)
            dtype, values = x.dtype.to_real(), _real(wide := widened(x))
            # The roundings of a long sum add up as a random walk does.
            roundings = max(_ROUNDINGS, math.sqrt(terms))
            amount = max(
                unit_roundoff(compute_dtype(dtype)) * roundings,
                unit_roundoff(dtype) * math.sqrt(self._collisions),
                _REDUCED_ROUNDOFF.get(self._reduced, 0),
            )
            if untie:  # Equal zeros and equal masks are ties too.
                size = magnitudes(values.clamp_(-1e100, 1e100))
            else:
                size, masked = values.abs().nan_to_num_(0, 0, 0), masked_places(values)
                size = size if masked is None else size.masked_fill_(masked, 0)
            values.addcmul_(size, signed_noise(values.shape, generator), value=sign * amount)
            return wide

        try:
            return replay.in_float64(self._operation, self._call, move)
        except Exception:  # The edge of its domain.
            return {}

    def _terms(self, elements: int) -> int:
        """About how many go into one element: as in a reduction, a product or a running sum."""
        # The foreach forms and the fused optimizers lack the tag.
        listed = self._operation.__name__.startswith(("_foreach_", "_fused_")) and elements > 1
        if listed or torch.Tag.pointwise in self._operation.tags or not self._tensors:
            return 1
        second, first = sorted([0, *(x.numel() for x in self._tensors.values())])[-2:]
        axis = max(max(x.shape, default=1) for x in self._tensors.values())
        return int(max(first / elements, math.sqrt(first * second / elements), axis))

    @cached_property
    def _collisions(self) -> int:
        """Terms that are scattered to one place are added there one by one, in its own dtype."""
        name = self._operation.__name__
        scatters = any(word in name for word in ("backward", "add", "put", "scatter", "reduce"))
        indices = [x for x in self._tensors.values() if x.dtype in (torch.int64, torch.int32)]
        counts = (x.unique(return_counts=True)[1] for x in indices if scatters and x.numel())
        return max((int(each.max()) for each in counts), default=1)


def underflow(dtype: torch.dtype, elements: int) -> Limit:
    each = formats.underflow(dtype)
    return by_norm(math.sqrt(elements), each, "the smallest number that the dtype holds well")


def _plain_limit(dtype: torch.dtype, size: float, update: float) -> Limit:
    """A wrong update of a weight would be lost in the norm of the weight itself."""
    share = _SHARE * precision(dtype)
    return by_norm(share, update, "the update's L2 norm") if update < size else by_norm(share, size)


def _real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
