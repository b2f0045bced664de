"""Grading whatever a function returns, and its derivatives, against the oracle's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Call, in_dtype, on_host
from gradgauge.core.tensors import all_finite, finite_l2, identical
from gradgauge.numerics.arithmetic import coarsest
from gradgauge.numerics.bounds import Bound, by_norm
from gradgauge.numerics.checks import Check
from gradgauge.numerics.comparison import EMPTY, grade
from gradgauge.subjects.function.allowances import Allowances, Quantities, Trusted
from gradgauge.subjects.function.autodiff import Differentiator, Outcome
from gradgauge.subjects.function.runs import FunctionRuns

# Inputs with at most this many different values are full of ties.
_FEW_VALUES = 64
_POOLED_SHARE = 0.1
_NO_GRADIENT = (
    "It is all zeros. If this input is not meant to have a gradient, mark those that are with "
    "requires_grad, or skip this check"
)


class Grader:
    """`act` gets the quantities from a function, and `expected` are the oracle's."""

    def __init__(
        self, runs: FunctionRuns, expected: Quantities, act: Callable[[Differentiator], Quantities]
    ) -> None:
        self._runs, self._expected, self._act = runs, on_host(expected), act
        self._example = runs.routine.from_example

    def check_results(
        self, got: Outcome, want: Outcome, bound: Bound, finite: bool
    ) -> Iterator[Check]:
        results, expected = got.results(), want.results()
        if results.keys() != expected.keys():
            found = f"holds {', '.join(results)}; should hold {', '.join(expected)}"
            yield Check.that("result", False, found)
        checks = [
            self.grade(name, results[name], bound, finite) for name in expected if name in results
        ]
        values = (check for check in checks if check.quantity.startswith("value"))
        if all(check.error is None for check in values) and not want.mutated:
            reason = next((check.skipped for check in checks if check.skipped), None)
            yield Check.unchecked("value", reason or "the oracle returns no tensor and no number")
            checks = [check for check in checks if not check.skipped]
        yield from checks

    def grade(self, quantity: str, got: Any, bound: Bound | None, finite: bool = False) -> Check:
        assert bound is not None
        runs, want = self._runs, self._expected[quantity]
        if all(isinstance(each, int | float) for each in (got, want)):
            floats = isinstance(want, float)
            got = torch.tensor(got, dtype=runs.dtype if floats else None)
            want = torch.tensor(want, dtype=torch.float64 if floats else None)
        if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
            found = f"is {_in_brief(got)}, should be {_in_brief(want)}"
            return Check.that(quantity, identical(got, want), found)
        if self._example and runs.workload.generated and want.is_floating_point():
            want = want.masked_fill(want.isinf(), math.nan)  # It counts only where it is finite.
        scale: Any = 1.0
        if bound.scale is not None:
            scale = bound.scale(
                **runs.call.to("cpu", torch.float64).inputs, **runs.workload.options
            )
        check = grade(quantity, got, want, bound, scale=scale, must_be_finite=finite)
        if not check.passed and self._example and got.shape == want.shape:
            check = self._allow_for_the_function(check, got.detach().cpu(), want, bound, finite)
        return replace(check, optional=True) if check.skipped == EMPTY else check

    def _allow_for_the_function(
        self, check: Check, got: Tensor, want: Tensor, bound: Bound, finite: bool
    ) -> Check:
        quantity, allowances = check.quantity, self._allowances
        if not got.is_floating_point():
            others = (
                answers.get(quantity, want) for answers in allowances.untied(self._runs.dtype)
            )
            unstable = max(
                (int((x != want).sum()) for x in others if x.shape == want.shape), default=0
            )
            if int((got != want).sum()) > 4 * unstable:
                return check
            return replace(Check.unchecked(quantity, "ties leave it a free choice"), optional=True)
        limits = allowances.limits(quantity, got, want, bound)
        check = grade(quantity, got, want, bound, must_be_finite=finite, further_limits=limits)
        if quantity.startswith("gradient") and not check.passed and not got.any():
            return replace(check, remark=_NO_GRADIENT)
        return replace(check, optional=allowances.is_always_zero(quantity))

    def check_ties(self, got: Outcome, checks: list[Check]) -> list[Check]:
        """Tied inputs may share a gradient in any way, but its sum over them is not free."""
        paths = [path for path in got.gradients if path in Call(self._runs.call.inputs).tensors()]
        limits = (c.limit for c in checks if c.quantity.startswith("gradient") and c.passed)
        if not (self._example and paths and any(x and x.kind == "sensitivity" for x in limits)):
            return []
        tensors = self._runs.call.tensors()
        values, groups = _joined(tensors, paths).unique(return_inverse=True)
        if not 1 < len(values) <= min(_FEW_VALUES, len(groups) // 2):
            return []
        names = [f"gradient of {path}" for path in paths]

        def pooled(answers: Quantities) -> Tensor | None:
            if not answers:
                return None
            sums = torch.zeros_like(values).index_add_(0, groups, _joined(answers, names))
            return sums[values != 0]  # Zero is where most functions have their kink.

        mine, right = pooled(got.quantities()), pooled(self._expected)
        assert mine is not None
        assert right is not None
        size = finite_l2(_joined(self._expected, names))
        further = [
            by_norm(_POOLED_SHARE, max(size, finite_l2(right)), "the gradient's L2 norm"),
            self._allowances.sensitivity(pooled, right, self._runs.dtype),
        ]
        quantity = "gradient summed over tied inputs"
        if not all_finite([mine, right]) or not size:
            return []
        return [
            grade(quantity, mine, right, Bound(norm=1e-5), further_limits=further).without_errors()
        ]

    @cached_property
    def _allowances(self) -> Allowances:
        runs, example = self._runs, self._example
        assert example is not None

        def oracle(call: Call, noise: float) -> Quantities:
            answers: Quantities = on_host(runs.as_oracle(self._act, call, noise))
            return answers

        def ordinary() -> Call:
            return in_dtype(example.ordinary(torch.Generator().manual_seed(0)), runs.dtype)

        return Allowances(
            runs.call,
            example.perturbed,
            oracle,
            ordinary,
            self._trusted,
            generated=runs.workload.generated,
            oracle_is_subject=runs.routine.oracle_is_subject,
        )

    def _trusted(self) -> Trusted:
        try:
            answers, trace = self._runs.traced(self._act)
        except Exception:  # Its own row says why.
            return Trusted({}, {})
        floats = {
            n: x for n, x in answers.items() if isinstance(x, Tensor) and x.is_floating_point()
        }
        if not self._runs.routine.oracle_is_subject:
            precisions = {name: trace.precision(x) for name, x in floats.items()}
            return Trusted(on_host(floats), precisions, trace.upcasts)
        # A subject's own roundings excuse nothing, but it may work in any dtype that it shows.
        tensors = (*floats.values(), *self._runs.call.tensors().values())
        shown = coarsest(self._runs.dtype, *(x.dtype for x in tensors if x.is_floating_point()))
        return Trusted({}, dict.fromkeys(floats, shown), trace.upcasts)


def _joined(tensors: dict[str, Tensor], names: list[str]) -> Tensor:
    return torch.cat([tensors[name].detach().flatten().double() for name in names])


def _in_brief(value: object) -> str:
    return repr(value) if isinstance(value, int | float | None) else f"a {type(value).__name__}"
