"""Optimizers that hold other weights for evaluation, as the schedule-free ones do."""

from collections.abc import Iterator

from torch import Tensor

from gradgauge.numerics.checks import Check
from gradgauge.subjects.optimizer.reference import Reference, weights_of
from gradgauge.subjects.optimizer.run import Run
from gradgauge.subjects.optimizer.stepping import Stepper


def check_modes(run: Run) -> Iterator[Check]:
    """Judge the weights that `eval()` gives, and those that `train()` then brings back."""
    stepper, training = run.stepper, run.reference
    if not (training.stepper.has_modes and training.judge("", stepper.weights).passed):
        return
    start = run.oracle.call.inputs["weights"]
    evaluating = Reference(training.standard, start, [stepper.taken], read=_weights_in_eval_mode)
    for mode, reference in (("eval", evaluating), ("train", training)):
        stepper.set_mode(mode)
        yield reference.judge(f"weights after {mode}()", stepper.weights)


def _weights_in_eval_mode(oracle: Stepper) -> dict[str, Tensor]:
    oracle.set_mode("eval")
    return weights_of(oracle)
