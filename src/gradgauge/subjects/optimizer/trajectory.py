"""How far an optimizer strays from the oracle's path, step by step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.tensors import all_finite, finite_l2, ratio
from gradgauge.numerics import policy
from gradgauge.numerics.bounds import NotFinite
from gradgauge.numerics.checks import Check, Limit, worst
from gradgauge.numerics.formats import TYPICAL_SHARE
from gradgauge.subjects.optimizer.reference import Reference, joined

QUANTITY = "drift"
# A run of so many steps is held to `policy.MOST_DRIFT`, and to the routine's `drift_baseline`.
LONG_RUN = 1000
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
        sharpness: Whether to measure, at the first stop that passes, which faults would have failed.
        **how: Further fields of `Result`.
    """

    def __init__(self, reference: Reference, *, sharpness: bool = False, **how: Any) -> None:
        self._reference, self._path, self._how = reference, reference.path, how
        if max(self._path) >= LONG_RUN:
            tolerance = max(reference.standard.tolerance or 0, policy.MOST_DRIFT)
            self._how |= {"tolerance": tolerance, "most_runs": FEW_RUNS}
        self._sharpness = sharpness
        self._sharpest: Check | None = None
        self._graded: dict[int, Check] = {}
        self._distances: dict[int, float] = {}
        self._decided_at = math.inf
        self.broke_down: NotFinite | None = None
        self.diverged: list[int] = []  # The stops at which the noise is too large for a verdict.

    def observe(self, step: int, weights: Sequence[Tensor]) -> None:
        if step not in self._path and (self.broke_down or all_finite(weights)):
            return
        stop = min(stop for stop in self._path if stop >= step)
        # Once the verdict is in, further stops only add to the curve, and need no noise.
        counts = step == stop < self._decided_at
        how = self._how if counts else self._how | {"most_runs": 0}
        sharpness = counts and self._sharpness and not self._sharpest
        check = self._reference.judge(QUANTITY, weights, stop, sharpness=sharpness, **how)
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
            self._distances[step] = self._reference.distance(joined(weights), step)
        if counts:
            self._note(stop, check)

    def _note(self, stop: int, check: Check) -> None:
        if check.smallest_gain is not None:
            self._sharpest = check
        if not check.passed:
            self._decided_at = stop
        elif self._reference.diverges(check, stop):
            self.diverged.append(stop)
            if (check.error or 0) > policy.PLAINLY_WRONG:  # Two right paths never meet again.
                self._decided_at = stop
                self.diverged += [later for later in self._path if later > stop]

    def verdict(self, baseline: Mapping[int, float], name: str | None) -> Check:
        """Return one check for the whole run. `baseline` is the drift of the variant `name`."""
        graded = {n: check for n, check in self._graded.items() if n <= self._decided_at}
        checks = list(graded.values())
        for step in (step for step in graded.keys() & baseline.keys() if step >= LONG_RUN):
            random_walk = TYPICAL_SHARE * finite_l2(self._path[step].slack) / math.sqrt(step)
            allowed = policy.NORM_LIMIT * max(baseline[step], random_walk)
            limit = Limit("baseline", allowed, f"twice the drift of {name!r}, or of rounding")
            share = ratio(self._distances[step], allowed)
            checks.append(replace(graded[step], bound_used=share, limit=limit))
        broken = self.broke_down and self.broke_down.first_not_finite
        curve = [(n, c.error or 0.0) for n, c in self._graded.items() if not broken or n < broken]
        finite = checks[0] if checks else Check.unchecked(QUANTITY, "no value is finite")
        if measured := {n: check for n, check in graded.items() if not check.skipped}:
            decisive = worst(checks)
            last = [check for check in self._graded.values() if not check.skipped][-1]
            # A first step that only sets the state up vouches for nothing that follows.
            moved = [check for n, check in measured.items() if self._path[n].travelled]
            sharpest = self._sharpest if decisive.passed else None
            finite = replace(
                decisive,
                skipped=None,
                **{figure: getattr(last, figure) for figure in _FIGURES},
                wrong_answer_used=max(c.wrong_answer_used or 0 for c in moved or measured.values()),
                curve=curve,
                smallest_gain=sharpest and sharpest.smallest_gain,
                smallest_element=sharpest and sharpest.smallest_element,
            )
        if self.broke_down:
            return replace(self.broke_down, finite_part=finite, curve=curve)
        return finite
