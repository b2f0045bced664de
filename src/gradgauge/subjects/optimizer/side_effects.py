"""What an optimizer must leave alone, and what it owes a closure."""

from collections.abc import Iterator

from torch import Tensor

from gradgauge.core.tensors import identical
from gradgauge.declarations.scenario import ONE_BUFFER
from gradgauge.numerics.checks import Check
from gradgauge.subjects.optimizer.stepping import Stepper


def check_side_effects(stepper: Stepper) -> Iterator[Check]:
    """After a run whose steps were watched."""
    scenario = stepper.scenario
    if scenario.closure:
        yield _check_closure(stepper)
    elif scenario.gradients != "closure" and not scenario.overflows:
        yield Check.that("gradients", stepper.kept_gradients, "were changed by the step")
    pairs = zip(stepper.params, stepper.memory, strict=True)
    kept = all((a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) for a, b in pairs)
    yield Check.that("parameters", kept, "changed their shape, dtype or device")
    if scenario.layout == ONE_BUFFER:
        left = "were moved out of the buffer that they were views of, which is now stale"
        yield Check.that("views", identical(stepper.weights, stepper.memory), left)


def _check_closure(stepper: Stepper) -> Check:
    calls, returned = stepper.closure_calls, stepper.returned
    if not calls:
        return Check.that("closure", False, "was never called")
    if not all(enabled for enabled, _ in calls):
        return Check.that("closure", False, "was called with gradients disabled")
    if returned is None and stepper.scenario.gradients == "closure":
        # As in SAM, its caller has had the loss from a first pass.
        return Check("closure", 0.0, remark="step does not return the closure's loss")
    number = isinstance(returned, int | float | Tensor)
    same = number and any(float(returned) == float(loss) for _, loss in calls)
    return Check.that("closure", same, f"has a loss, but step returned {returned!r}")
