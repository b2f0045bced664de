"""The oracle's path, and how far an optimizer strays from it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradgauge.grading.bounds import compute_dtype, unit_roundoff
from gradgauge.grading.checks import WORST, Check
from gradgauge.grading.tensors import Piece, distances, grade_by_norm, l2, ratio
from gradgauge.measurements.stepping import ROUNDINGS_PER_STEP, Allowance, Stepper

# From this many steps on, the limit on drift is set by the yardstick.
LONG_RUN = 1000
_TIMES_THE_YARDSTICK = 2
# However badly the yardstick does, the drift stays within this share of the distance travelled.
_MOST_DRIFT = 0.01
# Rounding errors are uniform within half a unit in the last place, which makes their root mean
# square this share of the bound on them.
_TYPICAL_ROUNDING = 0.42


@dataclass(frozen=True)
class Waypoint:
    weights: list[Tensor]
    slack: list[Tensor]
    # The sum of the norms of the steps so far.
    travelled: float
    steps: int
    # How far roundings of the gradients move the oracle itself, as where a sign can flip.
    blur: float = 0.0

    def grade(
        self, quantity: str, weights: list[Tensor], tolerance: float, least: float = 0.0
    ) -> Check:
        """The limit is `tolerance` times the distance travelled, or `least` if that is more."""
        pieces = (
            Piece(f"weights[{index}]", *tensors)
            for index, tensors in enumerate(zip(weights, self.weights, self.slack, strict=True))
        )
        return grade_by_norm(
            quantity, pieces, max(tolerance * self.travelled, least, self.blur), self.travelled
        )

    def distance(self, weights: list[Tensor]) -> float:
        return math.hypot(
            *(l2(distances(*pair)) for pair in zip(weights, self.weights, strict=True))
        )

    @property
    def rounding_drift(self) -> float:
        """The drift to expect from rounding alone, as a random walk."""
        return _TYPICAL_ROUNDING * math.hypot(*map(l2, self.slack)) / math.sqrt(self.steps)


def checkpoints(steps: int) -> list[int]:
    """1, 2, 3, 5, 7, 10, 20, 30 and so on, and the last step."""
    marks = (digit * 10**power for power in range(7) for digit in (1, 2, 3, 5, 7))
    return [mark for mark in marks if mark < steps] + [steps]


def follow(
    oracle: Stepper, stops: list[int], dtype: torch.dtype, carrier: str | None, writes: int = 1
) -> dict[int, Waypoint]:
    allowance, path, travelled, first = (
        Allowance(oracle, dtype, carrier, writes),
        {},
        0.0,
        oracle.taken,
    )
    while oracle.taken < stops[-1]:
        before = [weight.clone() for weight in oracle.weights]
        oracle.step()
        allowance.add_step()
        travelled += math.hypot(
            *(l2(old.sub_(new)) for old, new in zip(before, oracle.weights, strict=True))
        )
        if oracle.taken in stops:
            weights = [old.copy_(new) for old, new in zip(before, oracle.weights, strict=True)]
            path[oracle.taken] = Waypoint(
                weights, allowance.slack(), travelled, oracle.taken - first
            )
    return path


def allow_for_storage(path: dict[int, Waypoint], oracle: Stepper, dtype: torch.dtype) -> None:
    """Give each weight the slack that a fresh oracle needs if it stores its weights in `dtype`.

    Its gradients are also off by the roundings of a step. It needs more than the roundings add up
    to only where they feed back, as when weight decay cancels a gradient that is then normalised.
    """
    factor = 1 - ROUNDINGS_PER_STEP * unit_roundoff(compute_dtype(dtype))
    for stop, waypoint in path.items():
        while oracle.taken < stop:
            oracle.step(factor)
            for weight in oracle.weights:
                weight.copy_(weight.to(dtype))
        for slack, stored, exact in zip(
            waypoint.slack, oracle.weights, waypoint.weights, strict=True
        ):
            slack.clamp_min_((stored - exact).abs_().nan_to_num_(0, 0, 0))


class Drift:
    """One optimizer's distance from the oracle's path, step by step."""

    def __init__(self, path: dict[int, Waypoint], tolerance: float) -> None:
        self._path, self._tolerance = path, tolerance
        self._seen: dict[int, list[Tensor]] = {}
        self._breakdown: tuple[int, list[Tensor]] | None = None

    def observe(self, step: int, weights: list[Tensor]) -> bool:
        """False once a weight is not finite where the oracle's still is, or will be."""
        weights = [weight.cpu() for weight in weights]
        if not all(bool(weight.isfinite().all()) for weight in weights):
            ahead = self._path[min(stop for stop in self._path if stop >= step)]
            if not math.isfinite(ahead.distance(weights)):
                self._breakdown = step, weights
                return False
        if step in self._path:
            self._seen[step] = [weight.clone() for weight in weights]
        return True

    def verdict(self, yardstick: dict[int, float]) -> Check:
        graded = {
            step: self._grade(step, weights, yardstick) for step, weights in self._seen.items()
        }
        curve = [(step, check.error or 0.0) for step, check in graded.items()]
        if self._breakdown is not None:
            step, weights = self._breakdown
            stop = min(stop for stop in self._path if stop >= step)
            culprit = self._path[stop].grade("drift", weights, self._tolerance).detail
            detail = f"not finite from step {step}: {culprit} at step {stop}"
            return Check("drift", WORST, detail, error=WORST, curve=curve, first_not_finite=step)
        step, worst = max(graded.items(), key=lambda item: (item[1].bound_used, item[0]))
        last = graded[max(graded)]
        detail = f"at step {step}, {worst.detail}"
        return replace(last, bound_used=worst.bound_used, detail=detail, curve=curve)

    def _grade(self, step: int, weights: list[Tensor], yardstick: dict[int, float]) -> Check:
        waypoint = self._path[step]
        if max(self._path) < LONG_RUN:
            return waypoint.grade("drift", weights, self._tolerance)
        # Over a long run the rounding of the state adds up too, as it does for the yardstick.
        check = waypoint.grade("drift", weights, max(_MOST_DRIFT, self._tolerance))
        if step < LONG_RUN or step not in yardstick:
            return check
        limit = _TIMES_THE_YARDSTICK * max(yardstick[step], waypoint.rounding_drift)
        return replace(
            check, bound_used=max(check.bound_used, ratio(waypoint.distance(weights), limit))
        )
