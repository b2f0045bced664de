"""Trials of a function: its value and its gradients."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gradgauge.declarations.routine import Evaluation, FunctionRoutine
from gradgauge.declarations.variant import Variant
from gradgauge.declarations.workload import Inputs
from gradgauge.grading.bounds import Bound
from gradgauge.grading.checks import Check
from gradgauge.grading.tensors import grade
from gradgauge.measurements.trial import Call, Trial


class Outputs(NamedTuple):
    value: Any
    gradients: tuple[Tensor, ...]


class FunctionTrial(Trial[FunctionRoutine]):
    _expected: Outputs | None = None

    def prepare(self, variant: Variant) -> Call:
        return Call(self._bind(variant.load(), self._variant_inputs()))

    def consult_oracle(self) -> None:
        self._expected = _on_host(self._bind(self.routine.oracle, self.oracle_inputs())())

    def forget_oracle(self) -> None:
        self._expected = None

    def check(self, variant: Variant) -> list[Check]:
        torch.manual_seed(self.seed)
        outputs = self._bind(variant.load(), self._variant_inputs())()
        return [self._check_types(outputs.value), *self._compare(_on_host(outputs))]

    def _variant_inputs(self) -> Inputs:
        inputs = self.device_inputs()
        return {name: value for name, value in inputs.items() if name not in self.routine.hidden}

    def _bind(self, function: Callable[..., Any], inputs: Inputs) -> Callable[[], Outputs]:
        forward = partial(function, **inputs, **self.options)
        leaves = [inputs[name].requires_grad_() for name in self.routine.gradients]
        if not leaves:
            return lambda: Outputs(forward(), ())
        upstream: Tensor | None = None

        def forward_and_backward() -> Outputs:
            nonlocal upstream
            value = forward()
            if upstream is None:
                upstream = self._weights_for(value)
            return Outputs(
                value, torch.autograd.grad(value, leaves, upstream, materialize_grads=True)
            )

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
                or tensor.device.type != torch.device(self.device).type
            )
        ]
        return Check.that("dtype and device", not wrong, "; ".join(wrong))

    def _compare(self, got: Outputs) -> Iterator[Check]:
        routine, want = self.routine, self._expected
        assert want is not None
        if routine.bound is not None:
            yield self._grade("value", got.value, want.value, routine.bound)
        bound = routine.gradient_bound or routine.bound
        for name, mine, right in zip(routine.gradients, got.gradients, want.gradients, strict=True):
            assert bound is not None
            yield self._grade(f"gradient of {name}", mine, right, bound)
        if routine.judge is not None:
            yield from routine.judge(
                Evaluation(self.oracle_inputs(), self.options, self.dtype, got.value, want.value)
            )

    def _grade(self, quantity: str, got: Tensor, want: Tensor, bound: Bound) -> Check:
        scale = 1.0 if bound.scale is None else bound.scale(**self.oracle_inputs(), **self.options)
        return grade(quantity, got, want, bound, scale=scale)


def _on_host(outputs: Outputs) -> Outputs:
    moved: Outputs = tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), outputs)
    return moved
