"""Checking the backward pass of a function that has no trusted code to be compared with."""

from dataclasses import replace

from torch import Tensor

from gradgauge.core.errors import explain
from gradgauge.declarations.workload import Calling
from gradgauge.numerics.checks import Check
from gradgauge.numerics.differences import Differences, Point
from gradgauge.subjects.function.autodiff import Differentiator, has_custom_backward
from gradgauge.subjects.function.runs import FunctionRuns

_QUANTITY = "derivative"
_CONSTANT = (
    "autograd's gradient is not that of the forward pass, as where detach() or no_grad() treats "
    "a part as constant. Name a trusted implementation with --against to check it"
)


def check_own_derivative(runs: FunctionRuns) -> list[Check]:
    """Hold the float64 gradients to differences of the float64 forward pass.

    A difference fails if someone wrote a backward pass by hand. Where autograd derived all of it,
    the author has stopped a gradient, which is usually part of the formula and gets a warning.
    """
    if not runs.differentiated or runs.workload.calling != Calling():
        return []
    try:
        by_hand, given, upstream = runs.as_oracle(_survey)
        if not by_hand and runs.workload.generated:
            return []
        checks = Differences(_Run(runs, upstream), given, upstream, runs.random_seed).checks()
    except Exception as error:
        return [Check.unchecked(_QUANTITY, f"nearby inputs raise {explain(error)}")]
    if not by_hand and not all(check.passed for check in checks):
        return [Check(_QUANTITY, 0.0, remark=_CONSTANT)]
    return [
        replace(
            check.without_errors(), quantity=check.quantity.replace("gradient of", "derivative by")
        )
        for check in checks
    ]


def _survey(bound: Differentiator) -> tuple[bool, Point, Point]:
    outcome = bound.forward()
    by_hand = has_custom_backward(x for x in outcome.results().values() if isinstance(x, Tensor))
    bound.backward(outcome)
    return by_hand, {path: x.detach() for path, x in bound.leaves.items()}, bound.upstream


class _Run:
    def __init__(self, runs: FunctionRuns, upstream: Point) -> None:
        self._runs, self._names = runs, list(upstream)

    def __call__(self, point: Point, upstream: Point | None) -> tuple[Point, Point]:
        def act(bound: Differentiator) -> tuple[Point, Point]:
            outcome = bound.forward()
            values = {name: outcome.results()[name].detach().clone() for name in self._names}
            if upstream is None:
                return values, {}
            bound.upstream = {name: x.clone() for name, x in upstream.items()}
            return values, bound.backward(outcome).gradients

        call = self._runs.call
        moved = (
            point.get(path, x).detach().requires_grad_(x.requires_grad)
            for path, x in call.tensors().items()
        )
        return self._runs.as_oracle(act, call.with_tensors(moved))
