"""Checking a function or module: its results, its derivatives and its side effects."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradgauge.cases import Setting
from gradgauge.core.call import Inputs, on_host
from gradgauge.core.errors import Refusal, describe, explain, is_deliberate
from gradgauge.core.tensors import identical
from gradgauge.core.torch_internals import operator_arguments
from gradgauge.declarations import invariants
from gradgauge.declarations.routine import FunctionRoutine
from gradgauge.declarations.variant import Variant
from gradgauge.numerics.arithmetic import Trace, uncompiled
from gradgauge.numerics.checks import WORST, Check
from gradgauge.subjects.driver import Clock, Driver, Outputs, Prepared
from gradgauge.subjects.function import own_judge
from gradgauge.subjects.function.autodiff import (
    Differentiator,
    Outcome,
    is_in_the_domain,
    refuses_second_derivatives,
)
from gradgauge.subjects.function.grading import Grader
from gradgauge.subjects.function.own_derivative import check_own_derivative
from gradgauge.subjects.function.runs import FunctionRuns
from gradgauge.subjects.function.sizing import MOST_WORK_OF_A_SUBJECT, expected_work
from gradgauge.subjects.function.timed_calls import TimedCalls

_SECOND = "second derivative"
_REMEDY = (
    "If the backward pass is not meant to be differentiated, decorate it with "
    "torch.autograd.function.once_differentiable"
)
# What an author raises on purpose, for inputs that a function does not support.
_REFUSALS = (ValueError, AssertionError, NotImplementedError, Refusal)

_UNREPEATABLE = "does not have a deterministic implementation"  # In a warning of torch's.


class FunctionDriver(Driver[FunctionRoutine]):
    def __init__(self, routine: FunctionRoutine, setting: Setting, seed: int) -> None:
        super().__init__(routine, setting, seed)
        self._runs = FunctionRuns(routine, self.workload, self.call, self.dtype, self.device, seed)
        self._setting = setting
        self._timed: dict[str, TimedCalls] = {}
        self._trusted_dtypes: dict[str, torch.dtype] | None = None

    def prepare(self, variant: Variant) -> Prepared:
        return Prepared(self._runs.bind(variant).run)

    def prepare_checked(self, variant: Variant, clock: Clock) -> Prepared:
        timed = TimedCalls(self._runs.bind(variant), self.call, self._runs.seed, clock)
        self._timed[variant.name] = timed
        return Prepared(timed.run, first=timed.first_call, conclude=timed.conclude)

    def passes(self, variant: Variant) -> dict[str, Prepared]:
        bound, pending = self._runs.bind(variant), list[Outcome]()

        def forward() -> None:
            pending[:] = [bound.forward()]

        backward = Prepared(lambda: bound.backward(pending.pop()), forward, single_use=True)
        both = {"forward_time": Prepared(bound.forward), "backward_time": backward}
        return both if bound.leaves else {"forward_time": both["forward_time"]}

    def consult_oracle(self) -> None:
        self._expected = self._runs.as_oracle(Differentiator.run).snapshot()
        self._grader = Grader(self._runs, self._expected.quantities(), _quantities)

    def checks(self, variant: Variant, *, thorough: bool) -> list[Check]:
        derived = self.routine.from_example and self.workload.generated
        if derived and not is_in_the_domain(self.call, self._expected.results()):
            return [Check.unchecked("value", "the oracle is not finite on these generated inputs")]
        if derived and (reason := self._why_not(variant)):
            return [Check.unchecked("value", reason)]
        try:
            on_a_card = self.device.name != "cpu" and self._runs.random
            if (self.workload.calling.draws or on_a_card) and not self._runs.draws_like_the_oracle(
                variant
            ):
                return [Check.unchecked("value", "it draws other random numbers than the oracle")]
            return super().checks(variant, thorough=thorough)
        except Exception as error:
            on_purpose = isinstance(error, _REFUSALS) and is_deliberate(error)
            excused = on_purpose and not self.workload.calling.upstream_layout
            excused |= bool(self.workload.shorter) and isinstance(error, torch.OutOfMemoryError)
            if not (derived and (excused or self._baseline == [])):
                raise
            return [Check.unchecked("value", f"it refuses these inputs with {describe(error)}")]

    def _why_not(self, variant: Variant) -> str:
        """Say why these generated inputs are not for this variant, if they are not."""
        assert self.routine.from_example is not None
        if make := self.workload.control:
            try:
                (driver := self._sibling(make=make)).consult_oracle()
                takes_any_value = all(check.passed for check in driver.check(variant))
            except Exception:
                takes_any_value = False
            if not takes_any_value:
                return "it relies on values within [0, 1], as the example has them"
        if self.workload.shorter and self._expected_work(variant) > MOST_WORK_OF_A_SUBJECT:
            return "it would take too much time or memory at this size"
        return self.routine.from_example.why_invalid(self.call)

    def _expected_work(self, variant: Variant) -> float:
        """The size was chosen by the oracle's work, and the variant's may grow much faster."""
        works = []
        with suppress(Exception):  # The case itself will tell whether it may raise.
            for share, make in self.workload.shorter if self.device.name == "cpu" else ():
                bound = self._sibling(make=make)._runs.bind(variant)
                with uncompiled(), Trace() as trace:
                    bound.forward()
                works.append((share, trace.work))
        return expected_work(works, 1)

    def _sibling(self, **changes: Any) -> "FunctionDriver":
        workload = replace(self.workload, control=None, shorter=(), **changes)
        routine = replace(self.routine, workloads=[workload], hard=())
        return FunctionDriver(routine, self._setting, self.seed)

    def check(self, variant: Variant) -> list[Check]:
        if (timed := self._timed.get(variant.name)) and timed.outcome:
            outcome = (
                self._runs.perform(variant)[1] if self._runs.has_free_choices else timed.outcome
            )
            return self._check_outcome(variant, outcome) + timed.checks
        return self._check_outcome(variant, self._runs.perform(variant)[1])

    def check_thoroughly(self, variant: Variant) -> list[Check]:
        bound, outcome, random_state = self._runs.perform(variant)
        untouched = all(map(torch.equal, random_state, self.device.random_state()))
        first, checks = outcome.snapshot(), self._check_outcome(variant, outcome, thorough=True)
        # Autograd hands the same tensor to every consumer of a result, as at a residual connection.
        overwritten = "was overwritten by the backward pass, which corrupts other gradients"
        further = [Check.that("upstream gradient", bound.kept_its_upstream(), overwritten)]
        side_effects = [self.check_inputs_kept(bound.call)]
        if not self._runs.random:
            side_effects.insert(0, Check.that("global random state", untouched, "was advanced"))
        if not self.routine.from_example or not self.workload.generated:
            side_effects.append(self._check_second_call(variant, bound, first))
            further += [*self._check_second_derivatives(variant), *self._check_operator(variant)]
        if self.routine.from_example and self.routine.oracle_is_subject:
            further += check_own_derivative(self._runs)
        further += self._grader.check_ties(first)
        further += [*self._check_invariants(variant, first), *side_effects]
        return checks + [replace(check, optional=True) for check in further]

    def outputs(self, variant: Variant, *, exact: bool = False, chance: int = 0) -> Outputs:
        runs = replace(self._runs, chance=chance)
        if exact:
            runs = replace(runs, routine=replace(self.routine, oracle=variant, hard=()))
            outcome = runs.as_oracle(Differentiator.run, runs.shown(self.call))
        else:
            outcome = runs.perform(variant)[1]
        return {
            name: [x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64)]
            for name, x in outcome.snapshot().quantities().items()
            if isinstance(x, Tensor | int | float)
        }

    def _check_outcome(
        self, variant: Variant, outcome: Outcome, *, thorough: bool = False
    ) -> list[Check]:
        routine, got = self.routine, on_host(outcome)
        finite = not self.may_lie_outside_the_domain(variant) and self.is_own_oracle(variant)
        checks = [self._check_types(variant, outcome)]
        if variant.role == "subject" and routine.from_example and routine.from_example.missing:
            lacking = f"only the trusted module has {', '.join(routine.from_example.missing)}"
            checks.insert(0, Check.that("parameters", False, lacking))
        how = {"must_be_finite": finite, "sharpness": thorough and variant.role == "subject"}
        if routine.bound is not None or routine.from_example:
            checks += self._grader.check_results(got, self._expected, **how)
        for name, gradient in got.gradients.items():
            bound = routine.gradient_bound or routine.bound
            checks.append(self._grader.grade_gradient(name, gradient, bound, **how))
        return checks + own_judge.judge(routine, self._runs, got.value, self._expected.value)

    def _check_types(self, variant: Variant, outcome: Outcome) -> Check:
        """Check each result's dtype and device. A coarser dtype would give a subject more noise."""
        results = {name: x for name, x in outcome.results().items() if isinstance(x, Tensor)}
        if self.keeps_dtypes and variant.name == self.routine.bound_from:
            self._trusted_dtypes = {name: x.dtype for name, x in results.items()}
        place, wrong = torch.device(self.device.place).type, []
        for name, x in results.items():
            right = self.dtype if x.is_floating_point() else x.dtype
            if self._trusted_dtypes is not None:
                right = self._trusted_dtypes.get(name, x.dtype)
            elif self.keeps_dtypes and (
                self.routine.from_example or torch.promote_types(right, x.dtype) == x.dtype
            ):
                right = x.dtype
            if (x.dtype, x.device.type) != (right, place):
                wrong.append(f"{name} is {x.dtype} on {x.device}, should be {right} on {place}")
        return Check.that("dtype and device", not wrong, "; ".join(wrong))

    def _check_second_call(self, variant: Variant, bound: Differentiator, first: Outcome) -> Check:
        bound = self._runs.bind(variant) if self.call.state else bound
        bound.upstream.clear()
        self._runs.seed()
        with warnings.catch_warnings(record=True) as caught, self._runs.settling():
            warnings.simplefilter("always")
            same = identical(first, bound.run())
        messages = (str(each.message) for each in caught)
        if not same and (excuse := next((m for m in messages if _UNREPEATABLE in m), "")):
            reason = f"{excuse.partition(_UNREPEATABLE)[0]}has no deterministic form on this device"
            return replace(Check.unchecked("a second call", reason), optional=True)
        return Check.that("a second call", same, "gives other bits")

    def _check_invariants(self, variant: Variant, first: Outcome) -> Iterator[Check]:
        def run(inputs: Inputs, upstream: Tensor | None = None) -> invariants.Outputs:
            if upstream is None and inputs is probe.inputs and identical(inputs, self.call.inputs):
                return invariants.Outputs(*first.snapshot()[::2])
            call = self.call.replacing(inputs).to("cpu", None if self.keeps_dtypes else self.dtype)
            bound = self._runs.bind(variant, call)
            if upstream is not None:
                bound.upstream["value"] = upstream.to(self.dtype).to(self.device.place)
            return invariants.Outputs(*bound.run().snapshot()[::2])

        for invariant in self.routine.invariants:
            probe = invariants.Probe(
                on_host(self.call.to("cpu").inputs), self.options, self.dtype, run
            )
            yield from invariant(probe)

    def _check_second_derivatives(self, variant: Variant) -> list[Check]:
        if not self._runs.differentiated:
            return []
        if self.skips(_SECOND):
            return [Check.that(_SECOND, True, "")]
        not_offered = [Check.unchecked(_SECOND, "it is not offered")]
        try:
            with self._runs.settling():
                got = _hessian_product(self._runs.bind(variant), self._runs.seed)
        except Exception as error:
            raises = Check(_SECOND, WORST, f"raises {explain(error)}", remark=_REMEDY)
            return not_offered if refuses_second_derivatives(error) else [raises]
        if not got or self._second_grader is None:
            return [Check.unchecked(_SECOND, "the oracle has none")] if got else not_offered
        routine = self.routine
        bound = routine.second_derivative_bound or routine.gradient_bound or routine.bound
        checks = [self._second_grader.grade(name, x, bound) for name, x in got.items()]
        if all(check.passed for check in checks):
            return checks
        if self._runs.bind(variant).is_once_differentiable():
            return not_offered
        example, marked = routine.from_example, self._runs.differentiated
        if example and (structured := marked & {*example.structured}):
            reason = f"it is defined only along the structure of {', '.join(sorted(structured))}"
            calling = replace(self.workload.calling, differentiated=sorted(marked - structured))
            rest = self._sibling(calling=calling)._check_second_derivatives(variant)
            return [Check.unchecked(_SECOND, reason), *rest]
        return [c if c.passed or c.remark else replace(c, remark=_REMEDY) for c in checks]

    @cached_property
    def _second_grader(self) -> Grader | None:
        def of_oracle(bound: Differentiator) -> dict[str, Tensor]:
            linear = {f"{_SECOND} by {name}": 0 * x.detach() for name, x in bound.leaves.items()}
            return _hessian_product(bound) or {name: x.nan_to_num(0) for name, x in linear.items()}

        try:
            return Grader(self._runs, self._runs.as_oracle(of_oracle), of_oracle)
        except Exception:
            return None

    def _check_operator(self, variant: Variant) -> list[Check]:
        """Run torch's own tests of a custom operator's schema, fake kernel and registrations."""
        if operator_arguments(target := variant.resolved()) is None or variant.adapter:
            return []
        if self.skips("opcheck"):
            return [Check.that("opcheck", True, "")]
        bound = self._runs.bind(variant)
        args, kwargs = tuple(bound.call.args.values()), {**bound.call.kwargs, **self.options}
        found: Mapping[str, object] = torch.library.opcheck(
            target, args, kwargs | dict(variant.options), raise_exception=False
        )
        faults = [f"{name}: {describe(e)}" for name, e in found.items() if isinstance(e, Exception)]
        return [Check.that("opcheck", not faults, "; ".join(faults))]


def _quantities(bound: Differentiator) -> dict[str, Tensor]:
    return bound.run().quantities()


def _hessian_product(
    bound: Differentiator, seed: Callable[[], None] = lambda: None
) -> dict[str, Tensor]:
    seed()
    return {f"{_SECOND} by {name}": x for name, x in (bound.hessian_product() or {}).items()}
