"""Trials of an optimizer. It is judged on its update: the weights' size hides a wrong step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradgauge.declarations.routine import OptimizerRoutine
from gradgauge.declarations.variant import Variant
from gradgauge.grading.bounds import compute_dtype, precision, rounding
from gradgauge.grading.checks import Check
from gradgauge.grading.tensors import Piece, grade_by_norm, l2
from gradgauge.measurements.trial import Call, Trial, copy_to

# Enough for every piece of state to be written, read back and used.
_STEPS = 3


@dataclass(frozen=True)
class _Expected:
    weights: list[Tensor]
    slack: list[Tensor]
    update_norm: float


class OptimizerTrial(Trial[OptimizerRoutine]):
    _expected: _Expected | None = None

    def prepare(self, variant: Variant) -> Call:
        params, optimizer = self._start(variant.load(), self.dtype, self.device)
        self._feed(params, step=0)

        def reverse_gradients() -> None:
            # Under a steady gradient the weights run away and a centered variance dies out.
            torch._foreach_neg_([param.grad for param in params if param.grad is not None])

        return Call(optimizer.step, reverse_gradients, state=lambda: list(optimizer.state.values()))

    def consult_oracle(self) -> None:
        params, oracle = self._start(self.routine.oracle, torch.float64, "cpu")
        slack = [torch.zeros_like(param) for param in params]
        carriers: list[Tensor | None] = []
        for step in range(_STEPS):
            self._feed(params, step)
            oracle.step()
            carriers = [oracle.state[param].get(self.routine.carrier) for param in params]
            for total, param, carrier in zip(slack, params, carriers, strict=True):
                total += self._rounding_of_step(param.detach(), carrier, total)
        weights = [param.detach() for param in params]
        for total, weight, carrier in zip(slack, weights, carriers, strict=True):
            if carrier is not None:
                total += rounding(weight, self.dtype) + rounding(carrier, compute_dtype(self.dtype))
        starts = self.inputs["weights"]
        moves = (l2(weight - start) for weight, start in zip(weights, starts, strict=True))
        self._expected = _Expected(weights, slack, math.hypot(*moves))

    def forget_oracle(self) -> None:
        self._expected = None

    def check(self, variant: Variant) -> list[Check]:
        want = self._expected
        assert want is not None
        params, optimizer = self._start(variant.load(), self.dtype, self.device)
        for step in range(_STEPS):
            self._feed(params, step)
            optimizer.step()
        del optimizer
        pieces = (
            Piece(f"weights[{index}]", param.detach(), want.weights[index], want.slack[index])
            for index, param in enumerate(params)
        )
        limit = self.routine.tolerance * precision(self.dtype) * want.update_norm
        return [grade_by_norm(f"update over {_STEPS} steps", pieces, limit, want.update_norm)]

    def _start(
        self, factory: Callable[..., Optimizer], dtype: torch.dtype, device: str
    ) -> tuple[list[Tensor], Optimizer]:
        params = [copy_to(w, dtype, device).requires_grad_() for w in self.inputs["weights"]]
        return params, factory(params, **self.options)

    def _feed(self, params: list[Tensor], step: int) -> None:
        for param, grad in zip(params, self.inputs["grads"], strict=True):
            # Rotating gives each step other gradients without another rounding.
            rotated = grad.roll(step) if step else grad
            if param.grad is None:
                param.grad = torch.empty_like(param)
            # In place, because optimizers that pack their gradients would miss a new tensor.
            param.grad.copy_(rotated)

    def _rounding_of_step(self, weight: Tensor, carrier: Tensor | None, so_far: Tensor) -> Tensor:
        if carrier is None:
            return rounding(weight.abs().add_(so_far), self.dtype)
        return rounding(carrier, compute_dtype(self.dtype))
