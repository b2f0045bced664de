"""Grading whatever a function returns, and its derivatives, against the oracle's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Call, in_dtype, on_host
from gradgauge.core.tensors import all_finite, finite_l2, identical
from gradgauge.numerics.arithmetic import Trace
from gradgauge.numerics.bounds import Bound
from gradgauge.numerics.checks import Check
from gradgauge.numerics.comparison import EMPTY, grade
from gradgauge.numerics.formats import FLOAT8_DTYPES, coarsest, compute_dtype, is_narrow
from gradgauge.numerics.noise import Noise
from gradgauge.numerics.oracle import Answers, AsWritten, Oracle, Result
from gradgauge.numerics.products import Shortened
from gradgauge.subjects.function.autodiff import Differentiator, Outcome
from gradgauge.subjects.function.runs import FunctionRuns

# Inputs with at most this many different values are full of ties.
_FEW_VALUES = 64
_MOST_ELEMENTS, _MOST_WORK = 1 << 18, 20_000_000  # In a case that measures how sharp a pass was.
_OFF_THE_STRUCTURE = "It is compared only along changes that keep the input's structure"
_NO_GRADIENT = (
    "It is all zeros. If this input is not meant to have a gradient, mark those that are with "
    "requires_grad, or skip this check"
)


class Grader:
    """Holds one kind of quantity, such as the results and gradients, to the oracle's.

    Args:
        runs: Runs the oracle again.
        expected: The oracle's quantities.
        act: Gets those quantities from a function.
    """

    def __init__(
        self, runs: FunctionRuns, expected: Answers, act: Callable[[Differentiator], Answers]
    ) -> None:
        self._runs, self._act, self._example = runs, act, runs.routine.from_example
        self._expected = self._as_tensors(expected)
        if self._example and runs.workload.generated:  # They count only where they are finite.
            self._expected = {name: _without_infinities(x) for name, x in self._expected.items()}
        self._oracle = Oracle(
            self._expected,
            lambda rounding: self._as_tensors(runs.as_oracle(act, rounding=rounding)),
            self._as_written,
            runs.routine.oracle_is_subject,
        )

    def check_results(self, got: Outcome, want: Outcome, **how: Any) -> Iterator[Check]:
        """Yield a check for each result. `how` has the options of `grade`."""
        results, expected = got.results(), want.results()
        if results.keys() != expected.keys():
            found = f"holds {', '.join(results)}; should hold {', '.join(expected)}"
            yield Check.that("result", False, found)
        bound = self._runs.routine.bound
        checks = [self.grade(n, results[n], bound, **how) for n in expected if n in results]
        values = (check for check in checks if check.quantity.startswith("value"))
        if all(check.error is None for check in values) and not want.mutated:
            reason = next((check.skipped for check in checks if check.skipped), None)
            yield Check.unchecked("value", reason or "the oracle returns no tensor and no number")
            checks = [check for check in checks if not check.skipped]
        yield from checks

    def grade(
        self,
        quantity: str,
        got: Any,
        bound: Bound | None,
        *,
        must_be_finite: bool = False,
        sharpness: bool = False,
    ) -> Check:
        """Hold one quantity to the declared bound, or without one to its noise."""
        runs, want = self._runs, self._expected[quantity]
        if isinstance(got, int | float) and isinstance(want, Tensor):
            got = torch.tensor(
                got, dtype=self._dtype_of_numbers if want.is_floating_point() else None
            )
        if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
            found = f"is {_in_brief(got)}, should be {_in_brief(want)}"
            return Check.that(quantity, identical(got, want), found)
        if bound is None:
            check = self._judge(quantity, got, must_be_finite, sharpness)
        else:
            scale: Any = 1.0
            if bound.scale is not None:
                inputs = runs.call.to("cpu", torch.float64).inputs
                scale = bound.scale(**inputs, **runs.workload.options)
            check = grade(quantity, got, want, bound, scale=scale, must_be_finite=must_be_finite)
        return replace(check, optional=True) if check.skipped == EMPTY else check

    def grade_gradient(self, path: str, got: Tensor, bound: Bound | None, **how: Any) -> Check:
        """Like `grade`, but allow for the two ways in which right gradients differ by more."""
        quantity, example = f"gradient of {path}", self._example
        check, want = self.grade(quantity, got, bound, **how), self._expected[quantity]
        if check.passed or example is None or got.shape != want.shape or not all_finite([got]):
            return check
        x = self._runs.call.tensors()[path].detach().double()
        if path in example.structured:
            return self._judge_along_the_structure(path, x, got)
        return self._judge_as_shifted(check, x, got) or check

    def _judge_along_the_structure(self, path: str, x: Tensor, got: Tensor) -> Check:
        """Count only the changes of `x` that keep its structure.

        Two functions that agree on all symmetric matrices may read different triangles, and their
        gradients then differ by a skew-symmetric matrix.
        """
        assert self._example is not None
        want = self._expected[quantity := f"gradient of {path}"]
        within = want + self._example.along(path, x, got.double() - want)
        # The part that was left out had its roundings too.
        least = Noise(got.dtype).share() * finite_l2(got.double()) / math.sqrt(got.numel())
        tolerance = self._example.tolerance
        result = Result(quantity, within.to(got.dtype), least=lambda: least, tolerance=tolerance)
        return replace(self._oracle.judge(result), remark=_OFF_THE_STRUCTURE)

    def _judge_as_shifted(self, failed: Check, x: Tensor, got: Tensor) -> Check | None:
        """Return a pass if the gradient is right for code that subtracts each row's maximum.

        The derivative of that maximum is a sum over the row that cancels. Its rounding errors all
        go to the largest element, which is therefore held only to the noise of the row's sum.
        """
        quantity, want = failed.quantity, self._expected[failed.quantity]
        error = (got.double() - want).nan_to_num_(0, 0, 0)
        for dim in reversed(range(x.dim())) if failed.place else ():
            if not (top := x == x.amax(dim, keepdim=True))[tuple(failed.place or ())]:
                continue
            least = Noise(got.dtype).share() * finite_l2(want) / math.sqrt(x.numel() / x.shape[dim])
            sums = Result(
                quantity,
                got.double().sum(dim).to(got.dtype),
                partial(_row_sums, quantity, dim),
                least=partial(float, least),
            )
            shared = top * (error * top).sum(dim, keepdim=True) / top.sum(dim, keepdim=True)
            rest = self._judge(quantity, (got.double() - shared).to(got.dtype), False, False)
            if rest.passed and self._oracle.judge(sums).passed:
                return replace(rest, error=failed.error, largest_error=failed.largest_error)
        return None

    def check_ties(self, got: Outcome) -> list[Check]:
        """Check the sum of the gradient over tied inputs, which may share it in any way."""
        tensors = Call(self._runs.call.inputs).tensors()
        structured = self._example.structured if self._example else ()
        paths = [path for path in got.gradients if path in tensors and path not in structured]
        if not (self._example and paths and self._oracle.has_measured):
            return []
        values, groups = _joined(tensors, paths).unique(return_inverse=True)
        names = [f"gradient of {path}" for path in paths]
        if not 1 < len(values) <= min(_FEW_VALUES, len(groups) // 2):
            return []

        def pooled(answers: Answers) -> Tensor:
            sums = torch.zeros_like(values).index_add_(0, groups, _joined(answers, names))
            return sums[values != 0]  # Zero is where most functions have their kink.

        mine, size = pooled(got.quantities()), finite_l2(_joined(self._expected, names))
        if not (all_finite([mine, pooled(self._expected)]) and size):
            return []
        dtype = coarsest(*(got.gradients[path].dtype for path in paths))
        # Its terms may all have been rounded the same way.
        least = Noise(dtype).share() * size * math.sqrt(int(groups.bincount().max()))
        result = Result(
            "gradient summed over tied inputs",
            mine,
            pooled,
            least=lambda: least,
            tolerance=self._example.tolerance,
        )
        return [self._oracle.judge(result).without_errors()]

    def _judge(self, quantity: str, got: Tensor, must_be_finite: bool, sharpness: bool) -> Check:
        assert self._example is not None
        is_derivative = quantity.startswith(("gradient", "second"))
        result = Result(
            quantity,
            got,
            least=partial(self._noise_of_terms, quantity, got.dtype) if is_derivative else float,
            may_cancel=is_derivative,
            must_be_finite=must_be_finite,
            tolerance=self._example.tolerance,
        )
        check = self._oracle.judge(result, sharpness=sharpness and self._shows_sharpness(got))
        if quantity.startswith("gradient") and not check.passed and not got.ne(0).any():
            return replace(check, remark=_NO_GRADIENT)
        if check.status == "unchecked" and self._is_always_zero(quantity):
            return replace(check, optional=True)
        return check

    def _shows_sharpness(self, got: Tensor) -> bool:
        """Tell whether this case is worth all the noisy runs that a claim of sharpness needs."""
        name = self._runs.workload.name
        if self._runs.call.elements > _MOST_ELEMENTS:
            return False
        # Many rows show a bias best, and only a narrow dtype is tested for one.
        shows_a_bias = name == "many_rows" and is_narrow(got.dtype)
        return name == "captured" or (shows_a_bias and self._work <= _MOST_WORK)

    @cached_property
    def _work(self) -> int:
        with Trace() as trace:
            self._runs.as_oracle(self._act)
        return int(trace.work)

    def _noise_of_terms(self, quantity: str, dtype: torch.dtype) -> float:
        """Return the noise that a derivative has where it vanishes because its terms cancel."""
        usual = self._usual_sizes
        size = max(usual.values()) if self._is_always_zero(quantity) else usual.get(quantity, 0.0)
        return Noise(compute_dtype(dtype)).share() * size

    def _is_always_zero(self, quantity: str) -> bool:
        """Tell whether a gradient vanishes on ordinary inputs, as a bias's does before a norm."""
        usual = self._usual_sizes
        return quantity in usual and usual[quantity] < 1e-10 * max(usual.values())

    @cached_property
    def _usual_sizes(self) -> dict[str, float]:
        """The root mean square of each quantity on ordinary inputs."""
        runs = self._runs
        assert self._example is not None
        ordinary = in_dtype(self._example.ordinary(torch.Generator().manual_seed(0)), runs.dtype)
        try:
            answers = _floats(runs.as_oracle(self._act, ordinary))
        except Exception:  # These inputs have a case of their own, which says why.
            return {}
        return {n: finite_l2(x.detach()) / math.sqrt(x.numel() or 1) for n, x in answers.items()}

    @property
    def _dtype_of_numbers(self) -> torch.dtype:
        return torch.float32 if self._runs.dtype in FLOAT8_DTYPES else self._runs.dtype

    def _as_written(self) -> AsWritten:
        answers, trace = self._runs.traced(self._act)
        floats = _floats(answers)
        tensors = (*floats.values(), *self._runs.call.tensors().values())
        dtypes = (
            x.dtype for x in tensors if x.is_floating_point() and x.dtype not in FLOAT8_DTYPES
        )
        shown = coarsest(self._dtype_of_numbers, *dtypes)
        precisions = dict.fromkeys(answers, shown)
        # A subject's own roundings excuse nothing, but it may work in any dtype that it shows.
        if self._runs.routine.oracle_is_subject:
            answers = {}
        else:
            precisions |= {name: trace.precision(x) for name, x in floats.items()}
        if shown == torch.float32 and any(map(self._runs.device.reduced_precision, trace.products)):
            with Shortened(self._runs.device.reduced_precision):
                answers = self._runs.as_oracle(self._act)
            precisions = dict.fromkeys(precisions, torch.float16)  # It has as many digits.
        return AsWritten(self._as_tensors(answers), precisions, trace.upcasts)

    def _as_tensors(self, answers: Answers) -> dict[str, Any]:
        return {
            name: torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None)
            if isinstance(x, int | float)
            else x
            for name, x in on_host(dict(answers)).items()
        }


def _floats(answers: Answers) -> dict[str, Tensor]:
    return {n: x for n, x in answers.items() if isinstance(x, Tensor) and x.is_floating_point()}


def _row_sums(quantity: str, dim: int, answers: Answers) -> Tensor:
    gradient: Tensor = answers[quantity]
    return gradient.sum(dim)


def _without_infinities(x: Any) -> Any:
    usable = isinstance(x, Tensor) and x.is_floating_point()
    return x.masked_fill(x.isinf(), math.nan) if usable else x


def _joined(tensors: Answers, names: list[str]) -> Tensor:
    return torch.cat([tensors[name].detach().flatten().double() for name in names])


def _in_brief(value: object) -> str:
    return repr(value) if isinstance(value, int | float | None) else f"a {type(value).__name__}"
