"""Trials of a function: its value and its derivatives."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gradgauge.declarations.invariants import Outputs, Probe
from gradgauge.declarations.routine import Evaluation, FunctionRoutine
from gradgauge.declarations.variant import Variant
from gradgauge.declarations.workload import Inputs
from gradgauge.grading.bounds import Bound
from gradgauge.grading.checks import Check
from gradgauge.grading.tensors import grade, identical
from gradgauge.measurements.trial import Call, Trial, copy_inputs

Function = Callable[..., Any]


class FunctionTrial(Trial[FunctionRoutine]):
    _expected: Outputs | None = None
    _expected_curvature: dict[str, Tensor] | None = None

    def prepare(self, variant: Variant) -> Call:
        return Call(self._bind(variant.load(), self._for_variant(self.inputs)))

    def consult_oracle(self) -> None:
        self._expected = _on_host(self._bind(self.routine.oracle, self.oracle_inputs())())

    def forget_oracle(self) -> None:
        self._expected = self._expected_curvature = None

    def check(self, variant: Variant) -> list[Check]:
        torch.manual_seed(self.seed)
        outputs = self.prepare(variant).run()
        assert isinstance(outputs, Outputs)
        return [self._check_types(outputs.value), *self._compare(_on_host(outputs))]

    def check_thoroughly(self, variant: Variant) -> list[Check]:
        function = variant.load()
        probe = Probe(self.inputs, self.options, self.dtype, partial(self._evaluate, function))
        return [
            *self.check(variant),
            *self._check_second_derivatives(function),
            *(check for invariant in self.routine.invariants for check in invariant(probe)),
            *self._check_manners(function),
        ]

    def _for_variant(self, inputs: Inputs) -> Inputs:
        shown = {name: value for name, value in inputs.items() if name not in self.routine.hidden}
        return copy_inputs(shown, self.dtype, self.device.place)

    def _evaluate(
        self, function: Function, inputs: Inputs, upstream: Tensor | None = None
    ) -> Outputs:
        upstream = None if upstream is None else upstream.to(self.dtype).to(self.device.place)
        return _on_host(self._bind(function, self._for_variant(inputs), upstream)())

    def _bind(
        self,
        function: Function,
        inputs: Inputs,
        upstream: Tensor | None = None,
        *,
        create_graph: bool = False,
    ) -> Callable[[], Outputs]:
        forward = partial(function, **inputs, **self.options)
        names = self.routine.gradients
        leaves = [inputs[name].requires_grad_() for name in names]
        if not leaves:
            return lambda: Outputs(forward(), {})

        def forward_and_backward() -> Outputs:
            nonlocal upstream
            value = forward()
            if upstream is None:
                upstream = self._weights_for(value)
            gradients = torch.autograd.grad(
                value, leaves, upstream, create_graph=create_graph, materialize_grads=True
            )
            return Outputs(value, dict(zip(names, gradients, strict=True)))

        return forward_and_backward

    def _weights_for(self, value: Tensor) -> Tensor:
        """An upstream gradient. Ones would hide a backward pass that ignores or mixes it."""
        generator = torch.Generator().manual_seed(self.seed + 1)
        # Sixteenths from 1/2 to 1 are exact in every dtype.
        sizes = torch.randint(8, 17, value.shape, generator=generator) / 16
        signs = torch.randint(2, value.shape, generator=generator) * 2 - 1
        return (sizes * signs).to(value.dtype).to(value.device)

    def _check_types(self, value: Any) -> Check:
        # The bound depends on the result's dtype, so a variant must not choose its own.
        wrong = [
            f"the result is {tensor.dtype} on {tensor.device}"
            for tensor in tree_leaves(value)
            if isinstance(tensor, Tensor)
            and (
                (tensor.is_floating_point() and tensor.dtype != self.dtype)
                or tensor.device.type != torch.device(self.device.place).type
            )
        ]
        return Check.that("dtype and device", not wrong, "; ".join(wrong))

    def _compare(self, got: Outputs) -> Iterator[Check]:
        routine, want = self.routine, self._expected
        assert want is not None
        if routine.bound is not None:
            yield self._grade("value", got.value, want.value, routine.bound)
        for name, gradient in got.gradients.items():
            bound = routine.gradient_bound or routine.bound
            yield self._grade(f"gradient of {name}", gradient, want.gradients[name], bound)
        if routine.judge is not None:
            yield from routine.judge(
                Evaluation(self.oracle_inputs(), self.options, self.dtype, got.value, want.value)
            )

    def _grade(self, quantity: str, got: Tensor, want: Tensor, bound: Bound | None) -> Check:
        assert bound is not None
        scale = 1.0 if bound.scale is None else bound.scale(**self.oracle_inputs(), **self.options)
        return grade(quantity, got, want, bound, scale=scale)

    def _check_second_derivatives(self, function: Function) -> Iterator[Check]:
        routine = self.routine
        if not routine.gradients:
            return
        try:
            got = self._curvature(function, self._for_variant(self.inputs))
        except RuntimeError:  # Refusing is honest; only a wrong answer fails.
            yield Check("second derivative", 0.0, "is not offered")
            return
        if self._expected_curvature is None:
            self._expected_curvature = {}
            with suppress(RuntimeError):
                self._expected_curvature = self._curvature(routine.oracle, self.oracle_inputs())
        if not self._expected_curvature:
            yield Check("second derivative", 0.0, "is not checked, since the oracle has none")
        bound = routine.second_derivative_bound or routine.gradient_bound or routine.bound
        for name, want in self._expected_curvature.items():
            yield self._grade(f"second derivative by {name}", got[name], want, bound)

    def _curvature(self, function: Function, inputs: Inputs) -> dict[str, Tensor]:
        """The Hessian times a seeded direction."""
        gradients = self._bind(function, inputs, create_graph=True)().gradients
        leaves = [inputs[name] for name in gradients]
        along = sum(
            (gradient * self._weights_for(gradient)).sum() for gradient in gradients.values()
        )
        assert isinstance(along, Tensor)
        if function is self.routine.oracle and not along.requires_grad:  # A linear function.
            return {name: torch.zeros_like(inputs[name]) for name in gradients}
        products = torch.autograd.grad(along, leaves, materialize_grads=True)
        return {
            name: product.detach().cpu() for name, product in zip(gradients, products, strict=True)
        }

    def _check_manners(self, function: Function) -> Iterator[Check]:
        inputs = self._for_variant(self.inputs)
        call = self._bind(function, inputs)
        random_state = torch.manual_seed(self.seed).get_state()
        first = tree_map_only(Tensor, Tensor.clone, _on_host(call()))
        untouched = torch.equal(random_state, torch.get_rng_state())
        yield Check.that("global random state", untouched, "was advanced")
        yield self._check_inputs_kept(inputs)
        torch.manual_seed(self.seed)
        yield Check.that("a second call", identical(first, call()), "gives other bits")


def _on_host(outputs: Outputs) -> Outputs:
    moved: Outputs = tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), outputs)
    return moved
