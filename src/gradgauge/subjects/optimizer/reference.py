"""The trusted optimizer's path, as an oracle for the one judge.

An optimizer is judged on its update, since the size of the weights would hide a wrong step. All the
weights are joined into one vector for that. A scalar parameter then shares the luck of the others,
and a failure is traced back to its parameter afterwards.

Storing a weight rounds it in every step, and under a steady gradient those errors all go the same
way. Their sum is known without measuring, and is called the slack. Whatever else rounding does, as
when it flips a sign or feeds back through weight decay, comes from noisy runs of the trusted
optimizer. Those are made only after a miss, and only as far as the step that is being judged.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.tensors import all_finite, finite_l2, in_blocks, ratio
from gradgauge.declarations.routine import OptimizerRoutine
from gradgauge.numerics.bounds import NotFinite
from gradgauge.numerics.checks import WORST, Check
from gradgauge.numerics.comparison import element_at
from gradgauge.numerics.formats import compute_dtype, is_narrow, rounding
from gradgauge.numerics.noisy import Rounding
from gradgauge.numerics.oracle import Answers, AsWritten, Oracle, Result
from gradgauge.subjects.optimizer.stepping import Setup, Stepper

WEIGHTS = "weights"
# A noisy update of one tensor takes some milliseconds, so a long path gets fewer runs. It still
# gets the first pair of those that look for jumps.
_MOST_NOISY_UPDATES, _RUNS_TO_FIND_A_FLIP = 1300, 7


@dataclass(frozen=True)
class Standard:
    """What one workload's results are held to.

    Args:
        routine: Says how the weights are stored.
        oracle: The trusted optimizer in float64.
        work: The dtype in which a right optimizer may do its arithmetic and keep its state.
        tolerance: The declared share of the update by which it may be off, stated for float32.
        trusted: The trusted optimizer in the tested dtype, if its real error counts as noise.
    """

    routine: OptimizerRoutine
    oracle: Setup
    work: torch.dtype
    tolerance: float | None
    trusted: Setup | None = None


@dataclass(frozen=True)
class Waypoint:
    """The oracle after some steps. The tensors are those of all parameters, joined."""

    oracle: Oracle
    slack: Tensor
    travelled: float  # The sum of the norms of the steps so far.

    @property
    def weights(self) -> Tensor:
        weights: Tensor = self.oracle.exact[WEIGHTS]
        return weights


def joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([x.detach().reshape(-1) for x in tensors]).cpu()


def weights_of(stepper: Stepper) -> dict[str, Tensor]:
    return {WEIGHTS: joined(stepper.weights)}


class Reference:
    """The oracle's path from one starting point.

    Args:
        standard: What results are held to.
        start: The subject's weights at that point.
        stops: The steps after which results will be judged.
        begin: Starts an optimizer at that point.
        read: Takes the answers from an optimizer at a stop.
    """

    def __init__(
        self,
        standard: Standard,
        start: Sequence[Tensor],
        stops: Sequence[int],
        begin: Callable[[Setup], Stepper] = Stepper,
        read: Callable[[Stepper], Answers] = weights_of,
    ) -> None:
        self.standard, self.start, self._like = standard, joined(start), start
        self._stops, self._begin, self._read = stops, begin, read
        self._runs: dict[object, tuple[Iterator[tuple[int, Answers]], dict[int, Answers]]] = {}
        self.stepper = begin(standard.oracle)
        self._first = self.stepper.taken
        self.path = dict(self._follow())

    def judge(
        self,
        quantity: str,
        weights: Sequence[Tensor],
        stop: int | None = None,
        *,
        sharpness: bool = False,
        is_trusted: bool = False,
        most_runs: float = math.inf,
        **how: Any,
    ) -> Check:
        """Hold weights to the oracle's at a stop, by default the last.

        `how` has further fields of `Result`. A NaN is only a warning where the trusted optimizer
        has one too, unless these weights are its own.
        """
        at, got = self.path[stop := stop or max(self.path)], joined(weights)
        steps = stop - self._first
        affordable = max(_MOST_NOISY_UPDATES // (steps * len(weights)), _RUNS_TO_FIND_A_FLIP)
        result = Result(
            WEIGHTS,
            got,
            start=self.start,
            roundings=steps,
            slack=at.slack,
            travelled=at.travelled,
            most_runs=min(most_runs, affordable),
            tolerance=self.standard.tolerance,
        )
        result = replace(result, **how)
        if not all_finite(got):  # No noise excuses that.
            check = at.oracle.judge(replace(result, most_runs=0))
            if isinstance(check, NotFinite) and (is_trusted or not self._trusted_breaks_by(stop)):
                return replace(self._located(check, result, at.oracle), quantity=quantity)
        if isinstance(check := at.oracle.judge(result, sharpness=sharpness), NotFinite):
            other = f"the variant {self.standard.routine.bound_from!r} is not finite there either"
            check = replace(check.finite_part, remark=f"{check.remark}, and {other}")
        if check.error is not None:  # It is reported as a share of the distance travelled.
            size = at.travelled or finite_l2(at.slack)
            check = replace(check, error=ratio(self.distance(got, stop), size))
        return replace(self._located(check, result, at.oracle), quantity=quantity)

    def diverges(self, check: Check, stop: int) -> bool:
        """Tell whether the paths are apart at this stop, by noise so large that it excuses all."""
        at = self.path[stop]
        apart = (check.error or 0) * at.travelled > finite_l2(at.slack)
        return apart and check.status == "unchecked"

    def distance(self, got: Tensor, stop: int) -> float:
        """Return how far joined weights are from the oracle's, where both are finite."""
        blocks = in_blocks(got, self.path[stop].weights)
        return math.hypot(*(finite_l2(mine - right) for mine, right in blocks))

    def _trusted_breaks_by(self, stop: int) -> bool:
        """Rounding decides the exact step and element, so any NaN or infinity counts."""
        if (got := self._trusted(stop).get(WEIGHTS)) is None:
            return False
        return bool((self.path[stop].weights.to(got.dtype).isfinite() & ~got.isfinite()).any())

    def _located(self, check: Check, result: Result, oracle: Oracle) -> Check:
        """Say which parameter holds the worst element, and what kind of error that one has."""
        if not check.place:
            return check
        index, first = 0, 0
        while check.place[0] >= (end := first + self._like[index].numel()):
            index, first = index + 1, end
        shape, name = self._like[index].shape, f"weights[{index}]"

        def part(x: Any) -> Any:
            return x[first:end].view(shape)

        offset = check.place[0] - first
        place = tuple(offset // math.prod(shape[n + 1 :]) % size for n, size in enumerate(shape))
        words = element_at(part(result.got), part(oracle.exact[WEIGHTS]), place)
        check = replace(check, detail=f"{name}{' ' * (not place)}{words}", place=[index, *place])
        if check.passed or check.bound_used == WORST or check.cause in ("gain", "drift"):
            return check
        alone = replace(
            result,
            got=part(result.got),
            pick=lambda answers: part(answers[WEIGHTS]),
            start=part(result.start),
            slack=part(result.slack),
        )
        if (found := oracle.judge(alone)).diagnosis:
            return replace(check, cause=found.cause, diagnosis=f"in {name}, {found.diagnosis}")
        return check

    def _follow(self) -> Iterator[tuple[int, Waypoint]]:
        """Run the oracle, and add up what rounding to the subject's dtypes may cost on the way."""
        stepper, routine, travelled = self.stepper, self.standard.routine, 0.0
        before = [w.to(torch.float64, copy=True) for w in stepper.weights]
        totals = [torch.zeros_like(w) for w in before]
        while stepper.taken < self._stops[-1]:
            stepper.step()
            masters, moved = self._masters(stepper), 0.0
            tensors = list(zip(totals, stepper.weights, masters, self._like, strict=True))
            for (total, weight, master, like), old in zip(tensors, before, strict=True):
                held = weight if master is None else master
                for part, values, now, earlier in in_blocks(total, held, weight, old):
                    moved = math.hypot(moved, finite_l2(now - earlier))
                    earlier.copy_(now)
                    if master is None:
                        step = rounding(values.abs() + part, like.dtype)
                        part.add_(step, alpha=routine.weight_roundings)
                    else:
                        part.add_(rounding(values, compute_dtype(like.dtype)))
            travelled += moved
            if stepper.taken in self._stops:
                slack = joined(
                    total
                    if master is None  # A weight that is derived from a master is rounded again.
                    else total
                    + rounding(w, like.dtype)
                    + rounding(master, compute_dtype(like.dtype))
                    for total, w, master, like in tensors
                )
                yield stepper.taken, Waypoint(self._oracle_here(), slack, travelled)

    def _masters(self, stepper: Stepper) -> list[Tensor | None]:
        key = self.standard.routine.master_weight_key
        return [stepper.optimizer.state[p].get(key) if key else None for p in stepper.params]

    def _oracle_here(self) -> Oracle:
        stop = self.stepper.taken
        exact = {name: x.double() for name, x in self._read(self.stepper).items()}
        precisions = dict.fromkeys(exact, self.standard.work)
        return Oracle(
            exact, partial(self._noisy, stop), lambda: AsWritten(self._trusted(stop), precisions)
        )

    def _trusted(self, stop: int) -> Answers:
        setup = self.standard.trusted
        return self._answers("trusted", setup, stop) if setup else {}

    def _noisy(self, stop: int, errors: Rounding) -> Answers:
        setup = replace(self.standard.oracle, rounding=errors)
        if (seed := setup.scenario.seed) is not None:  # What chance does counts like rounding.
            setup = replace(setup, scenario=replace(setup.scenario, seed=seed + 1 + errors.seed))
        key = errors.source, errors.seed, errors.gain, errors.accumulator
        return self._answers(key, setup, stop)

    def _answers(self, key: object, setup: Setup, stop: int) -> Answers:
        """Take the run that has this key as far as the stop. A run that breaks has no answers."""
        run, seen = self._runs.setdefault(key, (self._run(setup), {}))
        with suppress(Exception):
            while stop not in seen:
                seen.update([next(run)])
        return seen.get(stop, {})

    def _run(self, setup: Setup) -> Iterator[tuple[int, Answers]]:
        stepper, errors, gain = self._begin(setup), setup.rounding, 1.0
        if errors and errors.source == "inputs":
            # The step size is an input too. torch's `add_` rounds `alpha` to the weights' dtype.
            gain = float(errors.perturb(torch.ones((), dtype=torch.float64)))
            if errors.dtype != torch.float64:
                _hold_options_in_float32(stepper.optimizer)
        for stop in self._stops:
            while stepper.taken < stop:
                stepper.step()
                if errors and not is_narrow(errors.dtype):
                    self._store(stepper)
            yield (
                stop,
                {name: self._scaled(name, x, gain) for name, x in self._read(stepper).items()},
            )

    def _scaled(self, name: str, answer: Tensor, gain: float) -> Tensor:
        update = answer.double() - self.start if name == WEIGHTS else answer
        return answer if gain == 1 else answer + (gain - 1) * update

    def _store(self, stepper: Stepper) -> None:
        """Weights in a half type are rounded to it, even if all the work is done in float32."""
        tensors = zip(stepper.weights, self._masters(stepper), self._like, strict=True)
        for weight, master, like in tensors:
            if master is None and is_narrow(like.dtype):
                weight.copy_(weight.to(like.dtype))


class _InFloat32(float):
    """A decay rate that a kernel holds in float32, so that 1 minus it has few digits left.

    Its powers stay exact, as they do in a bias correction that is worked out on the host.
    """

    def __rsub__(self, other: Any) -> Any:
        return other - torch.tensor(float(self), dtype=torch.float32).item()


def _hold_options_in_float32(optimizer: Any) -> None:
    def held(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(held, value))
        return _InFloat32(value) if type(value) is float else value

    for group in optimizer.param_groups:
        group.update({name: held(value) for name, value in group.items() if name != "params"})
