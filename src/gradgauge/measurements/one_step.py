"""One step of an optimizer against the oracle's from the very same weights and state."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradgauge.declarations.routine import Evaluation, OptimizerRoutine
from gradgauge.grading.bounds import compute_dtype, precision, rounding, unit_roundoff
from gradgauge.grading.checks import Check
from gradgauge.grading.tensors import Piece, grade_by_norm, identical, l2
from gradgauge.measurements.stepping import ROUNDINGS_PER_STEP, Stepper
from gradgauge.measurements.trajectory import follow


def check_one_step(
    routine: OptimizerRoutine, stepper: Stepper, options: Mapping[str, Any], dtype: torch.dtype
) -> list[Check]:
    """Takes the variant's step."""
    oracle, shaken = (stepper.resumed(routine.oracle, torch.float64, "cpu") for _ in range(2))
    (waypoint,) = follow(oracle, [oracle.taken + 1], dtype, routine.carrier).values()
    _step_shaken(shaken, ROUNDINGS_PER_STEP * unit_roundoff(compute_dtype(dtype)), routine.carrier)
    stepper.step()

    tolerance = routine.tolerance * precision(dtype)
    given = list(stepper.gradients(stepper.taken - 1))
    grads_kept = identical([param.grad for param in stepper.params], given)
    checks = [
        waypoint.grade("one step", stepper.weights, tolerance, waypoint.distance(shaken.weights)),
        *_grade_states(stepper, oracle, shaken, tolerance),
        Check.that("gradients", grads_kept, "were changed"),
    ]
    if routine.judge is not None:
        weights = [weight.cpu() for weight in stepper.weights]
        expected = [(param.detach(), oracle.optimizer.state[param]) for param in oracle.params]
        checks += routine.judge(Evaluation({}, options, dtype, weights, expected))
    return [replace(check, detail=f"at step {stepper.taken}, {check.detail}") for check in checks]


def _step_shaken(oracle: Stepper, amount: float, carrier: str | None) -> None:
    """A step with the state and the gradients off by a few roundings.

    Usually that moves the result far less than the tolerance. Where terms cancel, as momentum and
    gradient can in a lone weight, it moves it more, and no arithmetic in this precision could do
    better.
    """
    for param, grad in zip(oracle.params, oracle.gradients(oracle.taken), strict=True):
        if grad is not None:
            state = oracle.optimizer.state[param]
            for name, entry in state.items():
                if (
                    name not in ("step", carrier)
                    and isinstance(entry, Tensor)
                    and entry.is_floating_point()
                ):
                    state[name] = entry * (1 + amount)
    oracle.step(1 - amount)


def _grade_states(
    variant: Stepper, oracle: Stepper, shaken: Stepper, tolerance: float
) -> Iterator[Check]:
    """The entries that both the variant and the oracle keep."""
    mine, right, blurred = map(_entries, (variant, oracle, shaken))
    for name, got in mine.items():
        if name in right and got.shape == right[name].shape:
            want = right[name].double()
            # A few roundings, because near the bottom of the range each product rounds coarsely.
            piece = Piece(name, got, want, ROUNDINGS_PER_STEP * rounding(want, got.dtype))
            limit = max(tolerance * l2(want), l2(want - blurred[name]))
            check = grade_by_norm("state", [piece], limit, l2(want))
            yield Check("state", check.bound_used, check.detail)


def _entries(stepper: Stepper) -> dict[str, Tensor]:
    return {
        f"{name}[{index}]": entry
        if isinstance(entry, Tensor)
        else torch.tensor(entry, dtype=torch.float64)
        for index, state in stepper.optimizer.state_dict()["state"].items()
        for name, entry in state.items()
        if isinstance(entry, int | float)
        or (isinstance(entry, Tensor) and entry.is_floating_point())
    }
