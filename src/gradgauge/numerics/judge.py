"""The one judge: is a result's error more than rounding explains?

Each element's error is divided by its noise, so that rounding errors come out near 1 everywhere.
Three tests then look at these ratios, because each sees faults that the other two miss.

- The norm sees errors that are spread over the result, such as those of a narrow accumulator.
- The worst element sees a few wrong elements among millions.
- The bias sees errors that are smaller than one rounding but all point the same way, such as a
  gain of 1.001 in bfloat16. Rounding errors average out over many elements, and a bias does not.

Errors that many elements share do not average out, as when a row's scale is rounded once. The noisy
runs share errors in the same way, so the limits on the norm and on the bias are taken from them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from gradgauge.core.tensors import finite_l2, in_blocks, masked_places, ratio
from gradgauge.numerics import policy
from gradgauge.numerics.checks import Check, Limit
from gradgauge.numerics.comparison import Errors, Piece, element_at, grade_exactly
from gradgauge.numerics.diagnosis import Diagnosis, Evidence, diagnose
from gradgauge.numerics.formats import (
    TYPICAL_SHARE,
    is_narrow,
    last_place,
    precision,
    typical_rounding,
)
from gradgauge.numerics.noise import Noise, spread_of, typical

_ZERO = torch.zeros((), dtype=torch.float64)


def judge(
    quantity: str,
    got: Tensor,
    exact: Tensor,
    noise: Noise,
    *,
    start: Tensor | None = None,
    must_be_finite: bool = False,
) -> Check:
    """Decide whether a result differs from the exact one by more than its noise.

    Args:
        quantity: The name under which the check is reported.
        got: The result, in the dtype that it was computed for.
        exact: The right answer, in float64. Elements at which it is NaN are left out.
        noise: What rounding can do to this result.
        start: For an update in place, the values before it. The update is then what is judged.
        must_be_finite: Fail a NaN or an infinity even where `exact` has the same.

    Returns:
        The `Check`. A failed one has its cause, and any other says which fault it would have found.

    >>> exact = torch.linspace(1, 4, 10_000, dtype=torch.float64)
    >>> judge("value", exact.bfloat16(), exact, Noise(torch.bfloat16)).status
    'ok'
    >>> judge("value", (1.002 * exact).bfloat16(), exact, Noise(torch.bfloat16)).diagnosis
    'a gain of 1.002'
    """
    if got.shape != exact.shape or not got.is_floating_point() or not got.numel():
        return grade_exactly(quantity, got, exact)
    return Assessment(got, exact, noise, start).check(quantity, must_be_finite)


def spreads_allowed(tests: float) -> float:
    """Return how many times its spread the worst of so many errors may be."""
    tail = policy.FALSE_ALARM_RATE / (2 * max(tests, 1))
    return policy.ESTIMATION_MARGIN * -NormalDist().inv_cdf(tail)


def norm_limit(errors: float) -> float:
    """Return how many times the noise the norm of so many independent errors may be."""
    return policy.NORM_LIMIT * (1 + policy.NORM_LUCK / math.sqrt(errors))


class Outcome(NamedTuple):
    """One of the three tests. Both figures are in units of the noise."""

    statistic: float
    limit: float
    of_a_gain: float  # The statistic that a gain of 2 would have.
    meaning: str

    @property
    def used(self) -> float:
        return ratio(self.statistic, self.limit)


class _Block(NamedTuple):
    """Some elements of a result. Those that are not finite have no error and no signal."""

    error: Tensor
    exact: Tensor
    signal: Tensor  # What was computed: the result itself, or the update.
    size: Tensor  # The larger of the signal and a typical element's.
    floor: Tensor  # The noise without any measurement.
    spread: Tensor
    where: slice


@dataclass
class _Peak:
    """The element that takes the largest share of its limit."""

    share: float = 0.0
    index: int = 0
    limit: float = 0.0
    smallest_fault: float = 0.0  # As a share of an element that is of typical size or larger.

    def add(self, block: _Block, limits: Tensor) -> None:
        share, index = (block.error.abs() / limits).max(0)
        if float(share) > self.share or not self.limit:
            self.share, self.index = float(share), block.where.start + int(index)
            self.limit = float(limits[index])
        faults = (limits + 2 * block.floor).div_(block.size).mul_(block.signal.abs() >= block.size)
        self.smallest_fault = max(self.smallest_fault, float(faults.nan_to_num_(0, 0, 0).max()))


@dataclass
class _Sums:
    error: float = 0.0  # This and the next two are sums of squares.
    signal: float = 0.0
    spread: float = 0.0
    unscaled: float = 0.0  # Of the errors as they are.
    loudest: float = 0.0  # The largest square of a spread.
    usual: _Peak = field(default_factory=_Peak)
    if_rounded_once: _Peak = field(default_factory=_Peak)
    needed_rounding: int = 0
    different: int = 0  # How many different values those are, at least.
    misrounded: int = 0
    last_rounding: float = 0.0  # The sums of squares of a correct rounding's errors...
    earlier: float = 0.0  # ...and of what the result's errors have beyond those.
    along: Tensor = _ZERO  # Each error and noisy run, times each pattern of a bias.
    patterns: Tensor = _ZERO
    products: Tensor = _ZERO  # Of the noisy runs with each other.


class Assessment:
    """The three tests on one floating-point result. `judge` describes the arguments."""

    def __init__(self, got: Tensor, exact: Tensor, noise: Noise, start: Tensor | None = None):
        self._shape, self._dtype, self._noise = got.shape, got.dtype, noise
        self._got, self._exact = got.detach().cpu().reshape(-1), exact.detach().double().reshape(-1)
        self._start = None if start is None else start.detach().cpu().reshape(-1)
        self._signal = self._exact if self._start is None else self._exact - self._start
        masked = masked_places(self._exact)
        self._typical = typical(self._signal, masked).expand_as(self._exact)
        measured = noise.measured(None if masked is None else masked.view(self._shape))
        self._measured = None if measured is None else measured.reshape(-1)
        self._noisiest = 0.0
        if noise.pooled and (spread := self._measured) is not None:
            self._noisiest = float(
                (spread if masked is None else spread.masked_fill(masked, 0)).max()
            )
        self._runs = [run.reshape(-1) for runs in noise.sources for run in runs]
        self._count, self._sums = len(self._exact), _Sums()
        self._tests_bias = is_narrow(self._dtype) or is_narrow(noise.dtype) or start is not None
        first = 0
        for (part,) in in_blocks(self._exact):
            self._add(self._block(slice(first, first := first + len(part))))

    @cached_property
    def tests(self) -> dict[str, Outcome]:
        sums, count, peak = self._sums, self._count, self._peak
        limit = norm_limit(self._independent_errors)
        norm, of_a_gain = (math.sqrt(each / count) for each in (sums.error, sums.signal))
        if self._noisiest:  # The few elements with most of the noise are lost among the others.
            loud = norm_limit(
                min(max(1.0, ratio(sums.spread, sums.loudest)), self._independent_errors)
            )
            if (whole := math.sqrt(ratio(sums.unscaled, sums.spread))) / loud > norm / limit:
                norm, limit = whole, loud
        allowed = "two roundings" if peak is sums.if_rounded_once else "what rounding can do"
        return {
            "norm": Outcome(norm, limit, of_a_gain, "the norm of the error, in units of the noise"),
            "element": Outcome(
                peak.share * peak.limit, peak.limit, 0, f"{allowed} at that element"
            ),
            **({"bias": self._bias()} if self._tests_bias else {}),
        }

    @property
    def used(self) -> float:
        """The largest share of its limit that any test takes. The result passes up to 1."""
        return max(test.used for test in self.tests.values())

    def check(
        self,
        quantity: str,
        must_be_finite: bool = False,
        fits_a_narrow_accumulator: Callable[[], bool] = bool,
    ) -> Check:
        """Return the verdict. The last argument is asked only about errors without a pattern."""
        got, exact = self._got.view(self._shape), self._exact.view(self._shape)
        errors = Errors(elementwise=False, must_be_finite=must_be_finite)
        errors.add(Piece("", got, exact, _ZERO))
        decisive = max(self.tests.values(), key=lambda test: test.used)
        gain = min(ratio(test.limit, test.of_a_gain) for test in self.tests.values())
        wrong = ratio(policy.PLAINLY_WRONG, gain)
        if not self._signal.nan_to_num(0, 0, 0).to(self._dtype).double().any():
            wrong = ratio(1, self._peak.limit)  # No share of zero is wrong, but 1 is.
        found = self._diagnosis(fits_a_narrow_accumulator) if self.used > 1 else None
        place = [int(n) for n in torch.unravel_index(torch.tensor(self._peak.index), self._shape)]
        return errors.verdict(
            quantity,
            max(finite_l2(self._signal), math.sqrt(self._sums.spread)),
            bound_used=self.used,
            detail=element_at(got, exact, tuple(place)),
            place=place,
            limit=Limit("noise", decisive.limit, decisive.meaning),
            wrong_answer_used=wrong,
            cause=found and found.cause,
            diagnosis=found and found.text,
        )

    def smallest_faults(self) -> tuple[float, float]:
        """Return the smallest gain and the smallest error in one element that would have failed.

        Both leave room for the error that the result already has, in either direction.
        """
        gains = (
            ratio(t.limit + t.statistic + t.limit / 4, t.of_a_gain) for t in self.tests.values()
        )
        return min(gains), self._peak.smallest_fault

    @property
    def _peak(self) -> _Peak:
        sums = self._sums
        enough = sums.different >= policy.FEWEST_TO_SHOW_ONE_ROUNDING
        rounded_once = enough and sums.misrounded <= policy.MISROUNDED_SHARE * sums.needed_rounding
        return sums.if_rounded_once if rounded_once and self._noise.roundings == 1 else sums.usual

    @property
    def _independent_errors(self) -> float:
        """Estimate how many of the result's errors are independent.

        The fewer there are, the more often two noisy runs point the same way.
        """
        products, runs = self._sums.products, len(self._runs)
        if runs < 2:
            return self._count
        lengths = products.diagonal().sqrt()
        cosines = (products / lengths / lengths[:, None]).nan_to_num_(0, 0, 0).fill_diagonal_(0)
        # Noise that lies below the floor does not set the limit.
        weight = min(float(products.diagonal().max()) / self._count, 1.0)
        shared = weight * float(cosines.square().sum()) / (runs * (runs - 1))
        return min(ratio(1, shared), self._count)

    def _bias(self) -> Outcome:
        sums, count = self._sums, self._count
        shares = (sums.along / (count * sums.patterns).sqrt()).nan_to_num_(0, 0, 0).abs_()
        # Correct rounding is itself biased on values that are bunched together.
        found, runs = shares[:2].amin(0), iter(shares[2:])
        spreads = [spread_of([next(runs) for _ in source]) for source in self._noise.sources]
        allowed = spreads_allowed(len(found))
        limits = allowed * torch.stack([torch.zeros_like(found), *spreads]).amax(0)
        limits = self._within_the_scatter(limits, found)
        limits.clamp_min_(allowed * math.sqrt(self._noise.roundings / count))
        of_a_gain = math.sqrt(float(sums.patterns[0]) / count)
        if is_narrow(self._dtype) or is_narrow(self._noise.dtype):
            limits.clamp_min_(policy.BIAS_ROUNDINGS)
        else:  # Library functions are biased in their last places, so only the gain is tested.
            least = policy.UPDATE_GAIN * precision(self._noise.dtype) * of_a_gain
            found, limits = found[:1], limits[:1].clamp_min_(least)
        worst = float((found / limits).max())
        meaning = "the bias that is allowed, in roundings"
        return Outcome(worst * float(limits[0]), float(limits[0]), of_a_gain, meaning)

    def _within_the_scatter(self, limits: Tensor, found: Tensor) -> Tensor:
        """Lower the limits on the bias for a result that shows few earlier roundings.

        Roundings that rows share leave a bias by chance, but they also scatter the rows. A result
        that scatters a tenth as much as one such rounding can have only a tenth of its bias.
        """
        if not (rounding := math.sqrt(self._sums.last_rounding / self._count)):
            return limits
        scatter = (self._sums.earlier / self._count - found.square()).clamp_min_(0).sqrt_()
        share = limits / rounding
        lower = share * scatter / (1 - share.square()).sqrt()
        # With few rows, chance can put all of the error into the bias.
        return limits.minimum(lower).where(policy.ESTIMATION_MARGIN * share < 1, limits)

    def _block(self, where: slice) -> _Block:
        noise, exact, signal = self._noise, self._exact[where], self._signal[where]
        error = self._got[where].double() - exact
        if not math.isfinite(float(error.sum())):
            usable = error.isfinite() & signal.isfinite()
            error, exact, signal = (each.where(usable, 0) for each in (error, exact, signal))
        size = signal.abs().clamp_min_(self._typical[where])
        own = typical_rounding(self._dtype) * math.sqrt(noise.roundings)
        floor = exact.abs().mul_(own).clamp_min_(noise.share() * size)
        floor.clamp_min_(noise.smallest(self._dtype))
        if noise.slack is not None:
            floor.clamp_min_(TYPICAL_SHARE * noise.slack.reshape(-1)[where].nan_to_num(0, 0, 0))
        spread = floor if self._measured is None else floor.maximum(self._measured[where])
        return _Block(error, exact, signal, size, floor, spread, where)

    def _add(self, block: _Block) -> None:
        sums, limits = self._sums, self._element_limits(block)
        sums.error += _squares(block.error / block.spread)
        sums.signal += _squares(block.signal / block.spread)
        sums.spread += _squares(block.spread)
        sums.usual.add(block, limits)
        if self._noisiest:
            sums.unscaled += _squares(block.error)
            sums.loudest = max(sums.loudest, float(block.spread.max().square()))
        runs = [run[block.where] for run in self._runs]
        if len(runs) > 1:
            scaled = torch.stack(runs).div_(block.spread)
            sums.products = sums.products + scaled @ scaled.T
        if not self._tests_bias:
            return
        of_rounding = (block.exact.to(self._dtype).double() - block.exact).nan_to_num_(0, 0, 0)
        # In an update, a large old value hides how often the update itself was rounded.
        if is_narrow(self._dtype) and self._start is None:
            # A value that the dtype nearly holds comes out right however often it is rounded.
            needed = of_rounding.abs() > last_place(block.exact, self._dtype) / 8
            sums.needed_rounding += int(needed.sum())
            if sums.different < policy.FEWEST_TO_SHOW_ONE_ROUNDING:  # Equal values round alike.
                some = block.exact[needed][: 16 * policy.FEWEST_TO_SHOW_ONE_ROUNDING]
                sums.different = max(sums.different, len(some.abs().float().unique()))
            sums.misrounded += int((needed & (block.error != of_rounding)).sum())
            last = _squares(of_rounding / block.floor)
            sums.last_rounding += last
            sums.earlier += _squares(block.error / block.floor) - last
            sums.if_rounded_once.add(block, self._limits_if_rounded_once(block, limits))
        # The patterns are a gain, a drift away from zero and a drift upwards.
        patterns = torch.stack([block.signal / block.floor, block.exact.sign(), block.floor.sign()])
        patterns *= block.floor > self._noise.smallest(self._dtype)  # Underflow is one-sided.
        errors = torch.stack([block.error, block.error - of_rounding, *runs]).div_(block.floor)
        sums.along = sums.along + errors @ patterns.T
        sums.patterns = sums.patterns + patterns.square().sum(1)

    def _element_limits(self, block: _Block) -> Tensor:
        spread = block.spread.clamp_min(self._noisiest)
        least = block.size * (policy.ELEMENT_ROUNDINGS * typical_rounding(self._noise.dtype))
        return least.clamp_min_(spreads_allowed(self._count) * spread)

    def _limits_if_rounded_once(self, block: _Block, usual: Tensor) -> Tensor:
        noise = self._noise
        # A small element is held to its own last place, unless it is small because terms cancel.
        size = block.size if noise.may_cancel else block.exact.abs()
        for run in () if noise.may_cancel else self._runs:
            own = block.exact.abs() * (policy.WELL_CONDITIONED * typical_rounding(noise.dtype))
            size = size.where(run[block.where].abs() <= own, block.size)
        spacing = last_place(block.exact, self._dtype).clamp_min_(last_place(size, noise.dtype))
        limits = spacing.clamp_min_(noise.smallest(self._dtype)).mul_(policy.ROUNDED_ONCE_ULPS)
        limits.clamp_min_(block.size * (policy.ELEMENT_ROUNDINGS * Noise(torch.float32).share()))
        if noise.trusted is not None:
            limits.clamp_min_(noise.trusted.reshape(-1)[block.where].abs() * policy.NORM_LIMIT)
        plain = block.spread <= policy.WELL_CONDITIONED * block.floor
        if noise.jumps is not None:
            plain &= noise.jumps.reshape(-1)[block.where] <= policy.WELL_CONDITIONED * block.floor
        return limits.minimum(usual).where(plain, usual)

    def _diagnosis(self, fits_a_narrow_accumulator: Callable[[], bool]) -> Diagnosis:
        block = self._block(slice(0, None))
        limits = self._element_limits(block)
        if self._peak is self._sums.if_rounded_once:
            limits = self._limits_if_rounded_once(block, limits)
        parts = (self._got, block.error, block.exact, block.signal, block.spread, limits)
        evidence = Evidence._make(x.view(self._shape) for x in parts)
        return diagnose(evidence, self.tests["norm"].limit, fits_a_narrow_accumulator)


def _squares(values: Tensor) -> float:
    return float(values.dot(values))
