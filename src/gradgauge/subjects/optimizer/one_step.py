"""One step of an optimizer against the oracle's from the very same weights and state."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from gradgauge.core.tensors import finite_l2
from gradgauge.core.torch_internals import map_tensors
from gradgauge.declarations.routine import Evaluation, OptimizerRoutine
from gradgauge.numerics.bounds import by_norm
from gradgauge.numerics.checks import Check, Limit
from gradgauge.numerics.comparison import Piece, compare
from gradgauge.numerics.formats import compute_dtype, precision, rounding, unit_roundoff
from gradgauge.subjects.optimizer.stepping import Setup, Stepper
from gradgauge.subjects.optimizer.trajectory import ROUNDINGS_PER_STEP, follow

_SENSITIVITY = f"what {ROUNDINGS_PER_STEP} roundings of the state and gradient do to the oracle"


def check_one_step(
    routine: OptimizerRoutine, stepper: Stepper, setup: Setup, dtype: torch.dtype
) -> list[Check]:
    """Takes the variant's step. `setup` is the oracle's."""
    oracle, perturbed = (_taking_over(stepper, setup) for _ in range(2))
    start = [weight.to("cpu", copy=True) for weight in stepper.weights]
    (waypoint,) = follow(oracle, [oracle.taken + 1], start, routine).values()
    amount = ROUNDINGS_PER_STEP * unit_roundoff(compute_dtype(dtype))
    _step_perturbed(perturbed, amount, routine.master_weight_key)
    sensitivity = Limit("sensitivity", waypoint.distance(perturbed.weights), _SENSITIVITY)
    waypoint.further_limits.append(sensitivity)
    stepper.step(watch=True)

    tolerance = routine.tolerance * precision(dtype)
    checks = [
        waypoint.grade("one step", stepper.weights, tolerance),
        *_grade_states(stepper, oracle, perturbed, tolerance),
        Check.that("gradients", stepper.kept_gradients, "were changed"),
    ]
    if routine.judge is not None:
        weights = [weight.cpu() for weight in stepper.weights]
        expected = [(param.detach(), oracle.optimizer.state[param]) for param in oracle.params]
        checks += routine.judge(Evaluation({}, setup.options, dtype, weights, expected))
    return [replace(check, detail=f"at step {stepper.taken}, {check.detail}") for check in checks]


def _taking_over(stepper: Stepper, setup: Setup) -> Stepper:
    oracle = Stepper(setup, stepper.weights, stepper.taken)
    state = map_tensors(lambda x: x.to("cpu", copy=True), stepper.optimizer.state_dict())
    oracle.optimizer.load_state_dict(state)
    return oracle


def _step_perturbed(oracle: Stepper, amount: float, master_weight_key: str | None) -> None:
    """A step with the state and the gradients off by a few roundings.

    Usually that moves the result far less than the tolerance. Where terms cancel, as momentum and
    gradient can in a lone weight, it moves it more, and no arithmetic in this precision could do
    better.
    """
    for param, grad in zip(oracle.params, oracle.gradients(oracle.taken), strict=True):
        state = {} if grad is None else oracle.optimizer.state[param]
        for name in state.keys() - {"step", master_weight_key}:
            if isinstance(state[name], Tensor) and state[name].is_floating_point():
                state[name] = state[name] * (1 + amount)
    oracle.step(1 - amount)


def _grade_states(
    variant: Stepper, oracle: Stepper, perturbed: Stepper, tolerance: float
) -> Iterator[Check]:
    """The entries that both the variant and the oracle keep."""
    mine, right, moved = map(_entries, (variant, oracle, perturbed))
    for name, got in mine.items():
        if name in right and got.shape == right[name].shape:
            want = right[name].double()
            # A few roundings, because near the bottom of the range each product rounds coarsely.
            piece = Piece(name, got, want, ROUNDINGS_PER_STEP * rounding(want, got.dtype))
            size, sensitivity = finite_l2(want), finite_l2(want - moved[name])
            limits = [by_norm(tolerance, size), Limit("sensitivity", sensitivity, _SENSITIVITY)]
            yield compare("state", [piece], limits, size).without_errors()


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
