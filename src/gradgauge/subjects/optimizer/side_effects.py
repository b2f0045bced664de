"""What an optimizer must leave alone, and what it owes a closure."""

from torch import Tensor

from gradgauge.core.tensors import identical
from gradgauge.numerics.checks import Check
from gradgauge.subjects.optimizer.run import Run


def check_gradients(run: Run) -> Check:
    return Check.that("gradients", run.stepper.kept_gradients, "were changed by the step")


def check_parameters(run: Run) -> Check:
    pairs = zip(run.stepper.params, run.stepper.memory, strict=True)
    kept = all((a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) for a, b in pairs)
    return Check.that("parameters", kept, "changed their shape, dtype or device")


def check_views(run: Run) -> Check:
    left = "were moved out of the buffer that they were views of, which is now stale"
    return Check.that("views", identical(run.stepper.weights, run.stepper.memory), left)


def check_closure(run: Run) -> Check:
    calls, returned = run.stepper.closure_calls, run.stepper.returned
    if not calls:
        return Check.that("closure", False, "was never called")
    if not all(enabled for enabled, _ in calls):
        return Check.that("closure", False, "was called with gradients disabled")
    if returned is None and run.scenario.gradients == "closure":
        # As in SAM, its caller has had the loss from a first pass.
        return Check("closure", 0.0, remark="step does not return the closure's loss")
    number = isinstance(returned, int | float | Tensor)
    same = number and any(float(returned) == float(loss) for _, loss in calls)
    return Check.that("closure", same, f"has a loss, but step returned {returned!r}")
