"""The oracle's path, and how far an optimizer strays from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gradgauge.core.tensors import all_finite, finite_l2, in_blocks, l2, ratio
from gradgauge.declarations.routine import OptimizerRoutine
from gradgauge.numerics.bounds import NotFinite, by_norm
from gradgauge.numerics.checks import Check, Limit, worst
from gradgauge.numerics.comparison import Piece, compare
from gradgauge.numerics.formats import compute_dtype, rounding, unit_roundoff
from gradgauge.subjects.optimizer.stepping import Stepper

# What the arithmetic of one step may cost.
ROUNDINGS_PER_STEP = 4
# From this many steps on, the routine's `drift_baseline` sets the limit.
LONG_RUN = 1000
_TIMES_THE_BASELINE = 2
# However badly the baseline does, the drift stays within this share of the distance travelled.
MOST_DRIFT = 0.01
# Rounding errors are uniform within half a unit in the last place, which makes their root mean
# square this share of the bound on them.
_TYPICAL_ROUNDING = 0.42


@dataclass(frozen=True)
class Waypoint:
    start: list[Tensor]  # In the tested dtypes.
    weights: list[Tensor]
    slack: list[Tensor]  # What the rounding of each weight may have added up to.
    travelled: float  # The sum of the norms of the steps so far.
    steps: int
    further_limits: list[Limit] = field(default_factory=list)

    def grade(
        self, quantity: str, weights: list[Tensor], tolerance: float, must_be_finite: bool = False
    ) -> Check:
        tensors = zip(weights, self.weights, self.slack, self.start, strict=True)
        pieces = (Piece(f"weights[{index}]", *each) for index, each in enumerate(tensors))
        limit = by_norm(tolerance, self.travelled, "the distance travelled, beyond rounding")
        limits = [limit, *self.further_limits]
        return compare(quantity, pieces, limits, self.travelled, must_be_finite)

    def distance(self, weights: list[Tensor]) -> float:
        """It is infinite if either side is not finite."""
        pairs = zip(weights, self.weights, strict=True)
        total = math.hypot(*(l2(got.cpu() - want) for got, want in pairs))
        return math.inf if math.isnan(total) else total

    @property
    def displacement(self) -> float:
        pairs = zip(self.weights, self.start, strict=True)
        return math.hypot(*(finite_l2(now - then) for now, then in pairs))

    @property
    def rounding_drift(self) -> float:
        """The drift to expect from rounding alone, as a random walk."""
        return _TYPICAL_ROUNDING * math.hypot(*map(finite_l2, self.slack)) / math.sqrt(self.steps)


Path = dict[int, Waypoint]  # By the number of the step.
Grade = Callable[[Path], Check]


def checkpoints(steps: int) -> list[int]:
    """1, 2, 3, 5, 7, 10, 20, 30 and so on, and the last step."""
    marks = (digit * 10**power for power in range(7) for digit in (1, 2, 3, 5, 7))
    return [mark for mark in marks if mark < steps] + [steps]


def follow(
    oracle: Stepper, stops: list[int], start: list[Tensor], routine: OptimizerRoutine
) -> Path:
    """Run the oracle, and add up what rounding to the dtypes of `start` may cost on the way."""
    before = [w.to(torch.float64, copy=True) for w in oracle.weights]
    totals, key = [torch.zeros_like(w) for w in before], routine.master_weight_key
    path, travelled, first = {}, 0.0, oracle.taken
    while oracle.taken < stops[-1]:
        oracle.step()
        weights = [weight.double() for weight in oracle.weights]
        masters = [oracle.optimizer.state[p].get(key) if key else None for p in oracle.params]
        tensors, moved = list(zip(totals, weights, masters, start, strict=True)), 0.0
        for (total, weight, master, like), old in zip(tensors, before, strict=True):
            held = weight if master is None else master
            for part, values, now, earlier in in_blocks(total, held, weight, old):
                moved = math.hypot(moved, finite_l2(now - earlier))
                earlier.copy_(now)
                if master is None:
                    step = rounding(values.abs().add_(part), like.dtype)
                    part.add_(step, alpha=routine.weight_roundings)
                else:
                    part.add_(rounding(values, compute_dtype(like.dtype)))
        travelled += moved
        if oracle.taken in stops:
            keep = Tensor.detach if oracle.taken == stops[-1] else Tensor.clone
            slack = [
                keep(total)
                if master is None  # A weight that is derived from a master is rounded once more.
                else rounding(weight, like.dtype)
                .add_(rounding(master, compute_dtype(like.dtype)))
                .add_(total)
                for total, weight, master, like in tensors
            ]
            steps = oracle.taken - first
            path[oracle.taken] = Waypoint(start, list(map(keep, before)), slack, travelled, steps)
    return path


def allow_for_storage(path: Path, oracle: Stepper) -> None:
    """Give each weight the slack that a fresh oracle needs if it stores it in its half type.

    Its gradients are also off by the roundings of a step. It needs more than the roundings add up
    to only where they feed back, as when weight decay cancels a gradient that is then normalised.
    """
    for stop, waypoint in path.items():
        while oracle.taken < stop:
            oracle.step(1 - ROUNDINGS_PER_STEP * unit_roundoff(torch.float32))
            for weight, like in zip(oracle.weights, waypoint.start, strict=True):
                weight.copy_(weight.to(like.dtype))
        tensors = zip(waypoint.slack, oracle.weights, waypoint.weights, strict=True)
        for slack, stored, exact in tensors:
            slack.clamp_min_((stored - exact).abs_().nan_to_num_(0, 0, 0))


class Drift:
    """One optimizer's distance from the oracle's path, step by step."""

    def __init__(self, path: Path, tolerance: float, must_be_finite: bool) -> None:
        # Over a long run the rounding of the state adds up too.
        self._tolerance = max(MOST_DRIFT, tolerance) if max(path) >= LONG_RUN else tolerance
        self._path, self._must_be_finite = path, must_be_finite
        self._graded: dict[int, Check] = {}
        self._distances: dict[int, float] = {}
        self._observed: list[tuple[int, list[Tensor]]] = []
        self.broke_down: NotFinite | None = None

    def under(self, path: Path) -> "Drift":
        """The same run, on a path with other limits."""
        if path is self._path:
            return self
        other = Drift(path, self._tolerance, self._must_be_finite)
        for step, weights in self._observed:
            other.observe(step, weights)
        return other

    def observe(self, step: int, weights: list[Tensor]) -> None:
        if step not in self._path and (self.broke_down or all_finite(weights)):
            return
        last = step == max(self._path)
        if not self._observed or self._observed[-1][0] in self._path or step in self._path:
            self._observed.append((step, weights if last else [w.clone() for w in weights]))
        stop = min(stop for stop in self._path if stop >= step)
        check = self._path[stop].grade("drift", weights, self._tolerance, self._must_be_finite)
        if isinstance(check, NotFinite):
            # The exact step depends on rounding, so two runs break alike if before the same stop.
            self.broke_down = self.broke_down or replace(
                check,
                detail=f"not finite from step {step}: {check.detail} at step {stop}",
                first_not_finite=step,
                places={later: torch.tensor(True) for later in self._path if later >= stop},
            )
            check = check.finite_part
        if step == stop:
            self._graded[step] = replace(check, detail=f"at step {step}, {check.detail}")
            self._distances[step] = self._path[step].distance(weights)

    def verdict(self, baseline: dict[int, float], name: str | None) -> Check:
        """`baseline` is the drift of the variant `name` at each stop."""
        graded, checks = self._graded, list(self._graded.values())
        for step in (step for step in graded.keys() & baseline.keys() if step >= LONG_RUN):
            allowed = _TIMES_THE_BASELINE * max(baseline[step], self._path[step].rounding_drift)
            if math.isfinite(allowed + self._distances[step]):
                limit = Limit("baseline", allowed, f"twice the drift of {name!r}, or of rounding")
                share = ratio(self._distances[step], allowed)
                checks.append(replace(graded[step], bound_used=share, limit=limit))
        broken = self.broke_down and self.broke_down.first_not_finite
        curve = [(n, c.error or 0.0) for n, c in graded.items() if not broken or n < broken]
        finite = Check.unchecked("drift", "no value is finite")
        if measured := [check for check in graded.values() if not check.skipped]:
            decisive = worst(checks)
            # A first step that only sets the state up vouches for nothing that follows.
            moved = [c for n, c in graded.items() if self._path[n].travelled and not c.skipped]
            finite = replace(
                measured[-1],
                bound_used=decisive.bound_used,
                detail=decisive.detail,
                limit=decisive.limit,
                wrong_answer_used=max(check.wrong_answer_used or 0 for check in moved or measured),
                curve=curve,
            )
        elif graded:
            finite = checks[0]
        return (
            replace(self.broke_down, finite_part=finite, curve=curve) if self.broke_down else finite
        )
