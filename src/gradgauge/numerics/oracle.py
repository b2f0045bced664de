"""Holding results to a computation's exact answers, and measuring its noise when that is needed.

Noise can only excuse an error. So a result is first judged against its own rounding alone, and most
right results pass there at no further cost. After a miss the computation is run again with noise,
a few runs at a time, until the result passes or further runs cannot help it.

The noise always comes from the trusted computation, so a subject cannot excuse itself.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgauge.core.tensors import finite_l2, identical, masked_places
from gradgauge.numerics import policy
from gradgauge.numerics.bounds import Bound, NotFinite, by_norm
from gradgauge.numerics.checks import Check, Limit
from gradgauge.numerics.comparison import Piece, compare, grade_exactly
from gradgauge.numerics.formats import (
    FLOAT8_DTYPES,
    is_narrow,
    precision,
    rounding,
    typical_rounding,
    unit_roundoff,
)
from gradgauge.numerics.judge import Assessment
from gradgauge.numerics.noise import Noise, spread_of
from gradgauge.numerics.noisy import Rounding, Source

Answers = Mapping[str, Any]  # Tensors on the CPU and plain values, by the names of their checks.


class _Stage(NamedTuple):
    """How many noisy runs of each kind have been made by the end of a stage."""

    operations: int
    inputs: int
    pairs: int  # Of opposite runs that look for jumps.
    doubt: float  # How many times too low its estimate of the noise can still be.


_STAGES = (
    _Stage(1, 0, 0, math.inf),
    _Stage(1, 1, 0, math.inf),
    _Stage(3, 2, 1, 2.5),
    _Stage(6, 4, 3, 1.5),
    _Stage(12, 8, 6, 1),
)
_FEW_ELEMENTS = 4096  # The estimate for a smaller result is less sure, and its doubt is cubed.
_MOST_ELEMENTS_KEPT = 1 << 27  # In all the noisy runs together. Later stages need room for theirs.


class AsWritten(NamedTuple):
    """What the computation does when it runs as written, in the tested dtype."""

    answers: Answers  # Empty if the computation is the subject's own, whose errors excuse nothing.
    precisions: Mapping[str, torch.dtype]  # The coarsest dtype on the way to each answer.
    widens: bool = False  # Whether it takes care to leave a narrow dtype.


@dataclass(frozen=True)
class Result:
    """One tensor to judge, and what its caller knows about it.

    Args:
        quantity: The name under which the check is reported, and by default its answer's name.
        got: The subject's result.
        pick: Takes the answers of a run, and gives the tensor that corresponds to `got`.
        start: For an update in place, the values before it.
        roundings: How often the stored result was rounded.
        slack: The most that those roundings can add up to in each element. A tolerance applies
            to the error beyond it. By default, it is one rounding of a narrow result.
        least: Gives an error that every element may have. It is called only after a miss.
        may_cancel: Whether the formula's intermediate results may lose any number of digits.
        must_be_finite: Fail a NaN or an infinity even where the exact answer has the same.
        tolerance: The share of its norm by which the user allows it to be off.
        travelled: For an update in several steps, the sum of their norms, which is then the norm
            that the tolerance is a share of.
        most_runs: How many noisy runs the verdict is worth, where they are slow.
        pooled: Whether any single element may be as noisy as the noisiest one. One run then
            suffices for a result whose elements differ widely in their noise.
    """

    quantity: str
    got: Tensor
    pick: Callable[[Answers], Any] | None = None
    start: Tensor | None = None
    roundings: float = 1.0
    slack: Tensor | None = None
    least: Callable[[], float] = lambda: 0.0
    may_cancel: bool = True
    must_be_finite: bool = False
    tolerance: float | None = None
    travelled: float | None = None
    most_runs: float = math.inf
    pooled: bool = False

    def of(self, answers: Answers) -> Tensor | None:
        found = (
            (self.pick(answers) if self.pick else answers.get(self.quantity)) if answers else None
        )
        return _real(found) if isinstance(found, Tensor) else None


@dataclass
class Oracle:
    """A computation's exact answers, and the means to run it again.

    Args:
        exact: Its answers in float64.
        noisy: Runs it in float64 with the errors of a `Rounding`.
        as_written: Runs it in the tested dtype.
        is_subject: Whether it is the subject's own code.
        stages: How many times the estimate of the noise may be improved by further runs.
    """

    exact: Answers
    noisy: Callable[[Rounding], Answers]
    as_written: Callable[[], AsWritten] = lambda: AsWritten({}, {})
    is_subject: bool = False
    stages: int = len(_STAGES)
    _runs: dict[object, Answers] = field(default_factory=dict)

    @property
    def has_measured(self) -> bool:
        """Whether any result so far has needed a noisy run."""
        return bool(self._runs)

    def judge(self, result: Result, *, sharpness: bool = False) -> Check:
        """Return the verdict. With `sharpness`, a pass also says which faults would have failed."""
        got, exact = _real(result.got.detach().cpu()), result.of(self.exact)
        assert exact is not None
        if got.shape != exact.shape or not got.numel():
            return grade_exactly(result.quantity, got, exact)
        if not got.is_floating_point():
            return self._judge_integers(result, got, exact)
        if got.dtype in FLOAT8_DTYPES:  # Beyond its range a cast may saturate or give NaN.
            exact = exact.masked_fill(exact.abs() > torch.finfo(got.dtype).max, math.nan)
        start = None if result.start is None else _real(result.start)
        if result.tolerance is not None:
            return self._judge_by_tolerance(result, got, exact, start)
        for noise, doubt in self._noises(result, got, exact):
            if (found := Assessment(got, exact, noise, start)).used <= 1:
                break
            if doubt < math.inf and Assessment(got, exact, noise.times(doubt), start).used > 1:
                break
        narrow = partial(self._fits_a_narrow_accumulator, result, got, exact, noise.dtype)
        check = found.check(result.quantity, result.must_be_finite, narrow)
        if not sharpness or check.status != "ok":
            return check
        # A fault passes if any one estimate of the noise excuses it.
        noises = (noise for noise, _ in self._noises(result, got, exact))
        faults = [Assessment(got, exact, noise, start).smallest_faults() for noise in noises]
        gain, element = map(max, zip(*faults, strict=True))
        return replace(check, smallest_gain=gain, smallest_element=element)

    def _noises(self, result: Result, got: Tensor, exact: Tensor) -> Iterator[tuple[Noise, float]]:
        """Yield ever better estimates of the noise, each with how many times too low it can be."""
        own = torch.float32 if got.dtype in FLOAT8_DTYPES else got.dtype
        noise = Noise(own, roundings=result.roundings, slack=result.slack)
        noise = replace(noise, pooled=result.pooled, may_cancel=result.may_cancel or result.pooled)
        yield noise, math.inf
        dtype = self._as_written.precisions.get(result.quantity, own)
        trusted = _deviation(result.of(self._as_written.answers), exact)
        noise = replace(noise, dtype=dtype, trusted=trusted, least=result.least())
        yield noise, math.inf
        elements = sum(x.numel() for x in self.exact.values() if isinstance(x, Tensor))
        for stage in _STAGES[: self.stages]:
            runs = stage.operations + stage.inputs + 2 * stage.pairs
            too_large = stage.pairs > 1 and runs * elements > _MOST_ELEMENTS_KEPT
            if too_large or runs > result.most_runs:
                if noise.jumps is not None:  # So few runs cannot find every place that jumps.
                    yield replace(noise, jumps=noise.jumps.max().expand_as(exact)), 1
                return
            noise = self._measured(result, exact, noise, stage)
            doubt = stage.doubt ** (3 if got.numel() < _FEW_ELEMENTS else 1)
            yield noise, doubt if noise.jumps is None else math.inf

    def _measured(self, result: Result, exact: Tensor, noise: Noise, stage: _Stage) -> Noise:
        def moved(source: Source, seed: int, gain: float = 1.0) -> Tensor:
            deviation = _deviation(result.of(self._run(noise.dtype, source, seed, gain)), exact)
            return torch.zeros_like(exact) if deviation is None else deviation

        inputs = [moved("inputs", seed) for seed in range(stage.inputs)]
        operations = [moved("operations", seed) for seed in range(stage.operations)]
        nearest = [moved("nearest", 0)] if stage.pairs else []
        share = self._share_allowed(result, exact, replace(noise, samples=[inputs]), operations)
        noise = replace(noise, samples=[operations, nearest], jumps=None).times(share)
        noise, jumps = replace(noise, samples=[inputs, *noise.samples]), torch.zeros_like(exact)
        for seed in range(stage.pairs):
            # The smooth parts of two opposite runs cancel, and what jumps on one side is left.
            up, down = (moved("both", seed, sign * policy.JUMP_REACH) for sign in (1, -1))
            jumps.clamp_min_((up + down).abs_())
        if stage.pairs and (smooth := noise.measured(masked_places(exact))) is not None:
            jumps *= share * (
                jumps > policy.JUMP_REACH * smooth.clamp_min_(noise.share() * exact.abs()) / 2
            )
        return replace(noise, jumps=jumps) if jumps.any() else noise

    def _share_allowed(
        self, result: Result, exact: Tensor, of_inputs: Noise, operations: list[Tensor]
    ) -> float:
        """Return the share of the operations' noise that excuses anything.

        A formula may lose its digits in a narrow dtype, which is why trusted code widens it. A
        subject that is its own oracle must keep half of its digits, whatever its formula.
        """
        dtype, size = of_inputs.dtype, finite_l2(exact)
        if result.may_cancel or not (
            self.is_subject or (self._as_written.widens and is_narrow(dtype))
        ):
            return 1.0
        unavoidable = [finite_l2(spread_of(runs)) for runs in of_inputs.sources]
        most = policy.NARROW_INTERMEDIATES * max([typical_rounding(dtype) * size, *unavoidable])
        if self.is_subject:
            most = max(most, math.sqrt(unit_roundoff(dtype)) * size)
        return min(most / (finite_l2(spread_of(operations)) or math.inf), 1.0)

    def _fits_a_narrow_accumulator(
        self, result: Result, got: Tensor, exact: Tensor, work: torch.dtype
    ) -> bool:
        if got.dtype == torch.float64:
            return False
        dtypes = [work] if is_narrow(work) else [torch.float16, torch.bfloat16]
        error = finite_l2(got.double() - exact)
        usual = _deviation(result.of(self._run(work, "operations", 0)), exact)
        for dtype in dtypes:
            narrow = self._run(work, "operations", 0, accumulator=dtype)
            if usual is not None and (moved := _deviation(result.of(narrow), exact)) is not None:
                # A sum in blocks rounds less often than this run, but at least once.
                least, most = typical_rounding(dtype) * finite_l2(exact), 2 * finite_l2(moved)
                if most > 4 * finite_l2(usual) and least < error < most:
                    return True
        return False

    def _judge_integers(self, result: Result, got: Tensor, exact: Tensor) -> Check:
        """Hold integers to the oracle's, except for as many as ties or rounding can change."""
        if identical(got, exact):
            return grade_exactly(result.quantity, got, exact)
        dtype = self._as_written.precisions.get(result.quantity, torch.float32)
        runs = (
            self._run(dtype, "both", seed, sign * policy.NORM_LIMIT, untie=True)
            for seed in range(_STAGES[-1].pairs)
            for sign in (1, -1)
        )
        others = (x for x in map(result.of, runs) if x is not None and x.shape == exact.shape)
        unstable = max((int((x != exact).sum()) for x in others), default=0)
        if int((got != exact).sum()) > policy.NORM_LIMIT * unstable:
            return grade_exactly(result.quantity, got, exact)
        reason = "ties or rounding leave it a free choice"
        return Check(result.quantity, 0.0, skipped=reason, optional=True)

    def _judge_by_tolerance(
        self, result: Result, got: Tensor, exact: Tensor, start: Tensor | None
    ) -> Check:
        """Hold the error's norm to the user's tolerance, or to the noise if that is larger."""
        assert result.tolerance is not None
        share = Bound(norm=result.tolerance, unit_roundoffs=policy.NORM_LIMIT).share(got.dtype)
        exact, zero = exact.detach().double(), torch.zeros((), dtype=torch.float64)
        if (slack := result.slack) is None:
            slack = rounding(exact, got.dtype) if is_narrow(got.dtype) else zero
        if (size := result.travelled) is None:
            declared = by_norm(share, size := finite_l2(exact))
        else:  # The slack stands for the roundings of the result.
            share = result.tolerance * precision(got.dtype)
            declared = by_norm(share, size, "the distance travelled, beyond rounding")
        piece = Piece("", got, exact, slack, zero if start is None else start)
        count, limit = math.sqrt(got.numel()), None
        for noise, doubt in self._noises(result, got, exact):
            moved = noise.smallest(got.dtype) * count
            beyond = noise if result.slack is None else noise.beyond(slack)
            if (spread := beyond.measured(None)) is not None:
                moved = max(moved, finite_l2(spread))
            allowed = policy.NORM_LIMIT * (1 + policy.NORM_LUCK / count) * moved
            if limit is None or limit.value != allowed:
                limit = Limit("noise", allowed, "the norm of the error that rounding can cause")
                limits = [declared, limit]
                check = compare(result.quantity, [piece], limits, size, result.must_be_finite)
            finite = check.finite_part if isinstance(check, NotFinite) else check
            if finite.passed or finite.bound_used > doubt:
                break
        if check.passed or isinstance(check, NotFinite):
            return check
        found = Assessment(got, exact, noise, start).check(result.quantity)
        return replace(check, cause=found.cause, diagnosis=found.diagnosis)

    def _run(
        self, dtype: torch.dtype, source: Source, seed: int, gain: float = 1.0, **more: Any
    ) -> Answers:
        if (key := (dtype, source, seed, gain, *more.items())) not in self._runs:
            try:
                self._runs[key] = self.noisy(Rounding(dtype, source, seed, gain, **more))
            except Exception:  # The noise has left its domain, and such a run excuses nothing.
                self._runs[key] = {}
        return self._runs[key]

    @cached_property
    def _as_written(self) -> AsWritten:
        try:
            return self.as_written()
        except Exception:  # The trusted code has a case of its own, which says why.
            return AsWritten({}, {})


def _deviation(other: Tensor | None, exact: Tensor) -> Tensor | None:
    if other is None or other.shape != exact.shape:
        return None
    return (other.detach().double() - exact).nan_to_num_(0, 0, 0)


def _real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
