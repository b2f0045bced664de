"""Checking a function or module: its results, its derivatives and its side effects."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.accuracy.checks import PLAINLY_WRONG, TOO_WIDE, WORST, Check
from gradgauge.accuracy.comparison import EMPTY, grade
from gradgauge.accuracy.tensors import identical
from gradgauge.accuracy.tolerances import Bound
from gradgauge.declarations.invariants import Outputs, Probe
from gradgauge.declarations.routine import Evaluation, FunctionRoutine
from gradgauge.declarations.variant import Variant, with_state
from gradgauge.drivers.autodiff import Differentiator, Outcome, refuses_second_derivatives
from gradgauge.drivers.base import Driver, Prepared
from gradgauge.errors import explain
from gradgauge.inputs.call import Call, Inputs, on_host
from gradgauge.torch_internals import leaves, map_tensors

_SECOND = "second derivative"


class FunctionDriver(Driver[FunctionRoutine]):
    _expected: Outcome
    _trusted_dtypes: dict[str, torch.dtype] | None = None

    def prepare(self, variant: Variant) -> Prepared:
        return Prepared(self._bind(variant).run)

    def consult_oracle(self) -> None:
        self.device.seed(self.seed)
        self._expected = on_host(self._bind(None).run())

    def check(self, variant: Variant) -> list[Check]:
        self.device.seed(self.seed)
        return self._check_outcome(variant, self._bind(variant).run())

    def check_thoroughly(self, variant: Variant) -> list[Check]:
        self.device.seed(self.seed)
        bound, random_state = self._bind(variant), torch.get_rng_state()
        outcome = bound.run()
        untouched = torch.equal(random_state, torch.get_rng_state())
        checks = self._check_outcome(variant, outcome)
        first, given = map_tensors(Tensor.clone, on_host(outcome)), self.call.inputs
        side_effects = [
            Check.that("global random state", untouched, "was advanced"),
            self.check_inputs_kept(bound.call),
        ]
        self.device.seed(self.seed)
        second = (self._bind(variant) if self.call.state else bound).run()
        side_effects.append(
            Check.that("a second call", identical(first, second), "gives other bits")
        )

        def run(inputs: Inputs, upstream: Tensor | None = None) -> Outputs:
            known = upstream is None and inputs is probe.inputs and identical(inputs, given)
            found = first if known else self._run(variant, inputs, upstream)
            return Outputs(*map_tensors(Tensor.clone, (found.value, found.gradients)))

        probe = Probe(on_host(self.call.to("cpu").inputs), self.options, self.dtype, run)
        further = [
            *self._check_second_derivatives(variant),
            *(check for invariant in self.routine.invariants for check in invariant(probe)),
            *side_effects,
        ]
        return checks + [replace(check, optional=True) for check in further]

    def _check_outcome(self, variant: Variant, outcome: Outcome) -> list[Check]:
        types, got = self._check_types(variant, outcome), on_host(outcome)
        return [types, *self._compare(variant, got), *self._judge(got.value)]

    @cached_property
    def _differentiated(self) -> set[str]:
        return {
            path
            for path, tensor in self.call.tensors().items()
            if tensor.requires_grad or {path, path.partition("[")[0]} & {*self.routine.gradients}
        }

    def _bind(self, variant: Variant | None, call: Call | None = None) -> Differentiator:
        """A variant, or with None the oracle, on a fresh copy of the inputs."""
        routine, call = self.routine, call or self.call
        if variant is None:
            load, call = partial(with_state, routine.oracle), call.to("cpu", torch.float64)
        else:
            shown = {name: x for name, x in call.inputs.items() if name not in routine.hidden}
            load, call = partial(variant.load), call.replacing(shown).to(self.device.place)
        differentiated = self._differentiated
        return Differentiator(load, call, self.options, differentiated, routine.in_place, self.seed)

    def _run(self, variant: Variant, inputs: Inputs, upstream: Tensor | None) -> Outcome:
        call = self.call.replacing(inputs).to("cpu", None if self.keeps_dtypes else self.dtype)
        bound = self._bind(variant, call)
        if upstream is not None:
            bound.upstream["value"] = upstream.to(self.dtype).to(self.device.place)
        outcome: Outcome = on_host(bound.run())
        return outcome

    def _check_types(self, variant: Variant, outcome: Outcome) -> Check:
        """The bound depends on a result's dtype, so a subject must not choose its own."""
        results = {name: x for name, x in outcome.results().items() if isinstance(x, Tensor)}
        if self.keeps_dtypes and variant.name == self.routine.bound_from:
            self._trusted_dtypes = {name: x.dtype for name, x in results.items()}
        place, wrong = torch.device(self.device.place).type, []
        for name, x in results.items():
            right = self.dtype if x.is_floating_point() else x.dtype
            if self._trusted_dtypes is not None:
                right = self._trusted_dtypes.get(name, x.dtype)
            elif self.keeps_dtypes and torch.promote_types(right, x.dtype) == x.dtype:
                right = x.dtype
            if (x.dtype, x.device.type) != (right, place):
                wrong.append(f"{name} is {x.dtype} on {x.device}, should be {right} on {place}")
        return Check.that("dtype and device", not wrong, "; ".join(wrong))

    def _compare(self, variant: Variant, got: Outcome) -> Iterator[Check]:
        routine, want = self.routine, self._expected
        finite = not self.may_lie_outside_the_domain(variant) and self.is_own_oracle(variant)
        if routine.bound is not None:
            results, expected = got.results(), want.results()
            if results.keys() != expected.keys():
                found = f"holds {', '.join(results)}; should hold {', '.join(expected)}"
                yield Check.that("result", False, found)
            for name in (name for name in expected if name in results):
                yield self._grade(name, results[name], expected[name], routine.bound, finite)
            if not any(isinstance(each, Tensor | int | float) for each in expected.values()):
                yield Check.unchecked("value", "the oracle returns no tensor and no number")
        for name, gradient in got.gradients.items():
            bound = routine.gradient_bound or routine.bound
            yield self._grade(f"gradient of {name}", gradient, want.gradients[name], bound, finite)

    def _grade(
        self, quantity: str, got: Any, want: Any, bound: Bound | None, finite: bool = False
    ) -> Check:
        assert bound is not None
        if isinstance(got, float) and isinstance(want, float):
            got, want = torch.tensor(got, dtype=self.dtype), torch.tensor(want, dtype=torch.float64)
        if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
            found = f"is {_in_brief(got)}, should be {_in_brief(want)}"
            return Check.that(quantity, identical(got, want), found)
        scale = bound.scale(**self.oracle_call().inputs, **self.options) if bound.scale else 1.0
        return grade(quantity, got, want, bound, scale=scale, must_be_finite=finite)

    def _judge(self, value: Any) -> Iterator[Check]:
        """The routine's own checks. Where they decide alone, they must refuse wrong answers."""
        if (judge := self.routine.judge) is None:
            return

        def checks(answer: Any) -> list[Check]:
            inputs, expected = on_host(self.oracle_call().inputs), self._expected.value
            return list(judge(Evaluation(inputs, self.options, self.dtype, answer, expected)))

        found = checks(value)
        yield from (replace(check, optional=self.routine.bound is not None) for check in found)
        proven = any(check.status == "ok" and check.wrong_answer_used for check in found)
        if self.routine.bound is None and not proven and all(check.passed for check in found):
            for wrong in _plainly_wrong(value):
                with suppress(Exception):  # A judge that raises has not let it through.
                    if all(check.passed for check in checks(wrong)):
                        yield Check.unchecked(
                            "value", EMPTY if identical(wrong, value) else TOO_WIDE
                        )
                        break

    def _check_second_derivatives(self, variant: Variant) -> Iterator[Check]:
        if not self._differentiated:
            return
        self.device.seed(self.seed)
        try:
            got = self._bind(variant).hessian_product()
        except Exception as error:
            if not refuses_second_derivatives(error):
                yield Check(_SECOND, WORST, f"raises {explain(error)}")
                return
            got = None
        if got is None or self._expected_hessian_product is None:
            yield Check.unchecked(_SECOND, "the oracle has none" if got else "it is not offered")
            return
        routine = self.routine
        bound = routine.second_derivative_bound or routine.gradient_bound or routine.bound
        for name, want in self._expected_hessian_product.items():
            yield self._grade(f"{_SECOND} by {name}", got[name], want, bound)

    @cached_property
    def _expected_hessian_product(self) -> dict[str, Tensor] | None:
        self.device.seed(self.seed)
        with suppress(Exception):
            oracle = self._bind(None)
            linear = {name: torch.zeros_like(leaf) for name, leaf in oracle.leaves.items()}
            return oracle.hessian_product() or linear
        return None


def _plainly_wrong(value: Any) -> list[Any]:
    """Zeros, and every element a quarter off, up and down in turn. Zeros become ones."""
    floats = any(isinstance(x, Tensor) and x.is_floating_point() for x in leaves(value))

    def spoil(x: Tensor, zeros: bool) -> Tensor:
        if floats and not x.is_floating_point():
            return x
        if zeros or not floats or not x.any():
            return torch.full_like(x, not x.any())
        signs = (torch.arange(x.numel()) % 2 * 2 - 1).view(x.shape)
        return (x * (1 + PLAINLY_WRONG * signs)).to(x.dtype)

    if not any(isinstance(x, Tensor) for x in leaves(value)):
        return []
    return [map_tensors(partial(spoil, zeros=zeros), value) for zeros in (True, False)]


def _in_brief(value: object) -> str:
    return repr(value) if isinstance(value, int | float | None) else f"a {type(value).__name__}"
