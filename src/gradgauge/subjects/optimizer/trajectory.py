"""How far an optimizer strays from the oracle's path, step by step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from gradgauge.core.tensors import all_finite, finite_l2, ratio
from gradgauge.numerics import policy
from gradgauge.numerics.bounds import NotFinite
from gradgauge.numerics.checks import Check, Limit, worst
from gradgauge.numerics.formats import TYPICAL_SHARE
from gradgauge.subjects.optimizer.reference import Reference, joined

QUANTITY = "drift"
# One noisy run of each kind is enough for a norm, unless a sign flips.
FEW_RUNS = 2
_FIGURES = ("error", "noise_floor", "largest_error", "ulps", "msprobe")


def checkpoints(steps: int) -> list[int]:
    """Return 1, 2, 3, 5, 7, 10, 20, 30 and so on, and the last step."""
    marks = (digit * 10**power for power in range(7) for digit in (1, 2, 3, 5, 7))
    return [mark for mark in marks if mark < steps] + [steps]


class Drift:
    """Watches one optimizer's weights after each step, and judges them at the reference's stops.

    Args:
        reference: The oracle's path.
        sharpness: Whether to measure which faults would have failed the first stop that passes.
        **how: Further arguments of `Reference.judge`.
    """

    def __init__(self, reference: Reference, *, sharpness: bool = False, **how: Any) -> None:
        self._reference, self._path, self._how = reference, reference.path, how
        if max(self._path) >= policy.LONG_RUN:
            tolerance = max(reference.standard.tolerance or 0, policy.MOST_DRIFT)
            self._how |= {"tolerance": tolerance, "most_runs": FEW_RUNS}
        self._sharpness, self._saw_a_nan = sharpness, False
        self._graded: dict[int, Check] = {}
        self._distances: dict[int, float] = {}
        self._decided_at = math.inf  # Later stops only add to the curve, and need no noise.
        self.broke_down: Check | None = None
        self.diverged: list[int] = []  # The stops at which the noise is too large for a verdict.

    def observe(self, step: int, weights: Sequence[Tensor]) -> None:
        # The first NaN is judged at once, since the next step might raise on it.
        if step not in self._path:
            if self._saw_a_nan or all_finite(weights):
                return
            self._saw_a_nan = True
        stop = min(stop for stop in self._path if stop >= step)
        counts = step == stop < self._decided_at
        how = self._how if counts else self._how | {"most_runs": 0}
        sharpness = counts and self._sharpness and self._path[stop].travelled > 0
        check = self._reference.judge(QUANTITY, weights, stop, sharpness=sharpness, **how)
        if isinstance(check, NotFinite):
            detail = f"not finite from step {step}: {check.detail} at step {stop}"
            self.broke_down = replace(check, detail=detail, first_not_finite=step)
        elif step == stop:
            self._graded[step] = replace(check, detail=f"at step {step}, {check.detail}")
            self._distances[step] = self._reference.distance(joined(weights), step)
            if counts:
                self._note(stop, check)

    def _note(self, stop: int, check: Check) -> None:
        self._sharpness &= check.smallest_gain is None
        if not check.passed:
            self._decided_at = stop
        elif self._reference.diverges(check, stop):
            self.diverged.append(stop)
            if (check.error or 0) > policy.PLAINLY_WRONG:  # Two right paths never meet again.
                self._decided_at = stop
                self.diverged += [later for later in self._path if later > stop]

    def verdict(self, baseline: Mapping[int, float], name: str | None) -> Check:
        """Return one check for the whole run. `baseline` is the drift of the variant `name`."""
        every = [check for check in self._graded.values() if not check.skipped]
        curve = [
            (step, check.error) for step, check in self._graded.items() if check.error is not None
        ]
        if self.broke_down:
            return replace(self.broke_down, curve=curve)
        graded = {n: check for n, check in self._graded.items() if n <= self._decided_at}
        if not (measured := {n: check for n, check in graded.items() if not check.skipped}):
            return next(iter(graded.values()))
        long = (step for step in measured if step >= policy.LONG_RUN and step in baseline)
        decisive = worst([*measured.values(), *(self._beside(n, baseline[n], name) for n in long)])
        # A first step that only sets the state up vouches for nothing that follows.
        moved = [check for n, check in measured.items() if self._path[n].travelled]
        sharp = next((c for c in every if c.smallest_gain and decisive.passed), decisive)
        return replace(
            decisive,
            **{figure: getattr(every[-1], figure) for figure in _FIGURES},
            wrong_answer_used=max(c.wrong_answer_used or 0 for c in moved or measured.values()),
            curve=curve,
            remark=next((c.remark for c in self._graded.values() if c.remark), None),
            smallest_gain=sharp.smallest_gain,
            smallest_element=sharp.smallest_element,
        )

    def _beside(self, step: int, baseline: float, name: str | None) -> Check:
        random_walk = TYPICAL_SHARE * finite_l2(self._path[step].slack) / math.sqrt(step)
        allowed = policy.NORM_LIMIT * max(baseline, random_walk)
        return Check(
            QUANTITY,
            ratio(self._distances[step], allowed),
            self._graded[step].detail,
            limit=Limit("baseline", allowed, f"twice the drift of {name!r}, or of rounding"),
        )
