"""Driving an optimizer through a workload's gradients."""

import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from gradgauge.declarations.workload import Inputs
from gradgauge.grading.bounds import compute_dtype, rounding
from gradgauge.grading.tensors import in_blocks
from gradgauge.measurements.trial import copy_to

Factory = Callable[..., Optimizer]
# Without a history: enough for every piece of state to be written, read back and used.
_SHORT_RUN = 3
# What the arithmetic of one step may cost.
ROUNDINGS_PER_STEP = 4


def step_count(inputs: Inputs) -> int:
    return len(inputs["history"][0]) if "history" in inputs else _SHORT_RUN


class Stepper:
    """An optimizer with its own copy of the weights."""

    def __init__(
        self,
        factory: Factory,
        inputs: Inputs,
        options: Mapping[str, Any],
        dtype: torch.dtype,
        device: str,
        jitter: float = 0.0,
    ) -> None:
        """Each gradient is moved at random by up to the share `jitter`."""
        self._inputs, self._options, self._jitter = inputs, options, jitter
        self._chance = torch.Generator().manual_seed(0)
        self.params = [copy_to(w, dtype, device).requires_grad_() for w in inputs["weights"]]
        self.optimizer = factory(self.params, **options)
        self._base_rates = [group.get("lr") for group in self.optimizer.param_groups]
        self.taken = 0

    @property
    def weights(self) -> list[Tensor]:
        return [param.detach() for param in self.params]

    def feed(self) -> None:
        """Set the next step's gradients and learning rate."""
        for param, grad in zip(self.params, self.gradients(self.taken), strict=True):
            if grad is None:
                param.grad = None
                continue
            if param.grad is None:
                param.grad = torch.empty_like(param)
            # In place, because optimizers that pack their gradients would miss a new tensor.
            param.grad.copy_(grad)
            if self._jitter:
                reach = 1 - self._jitter, 1 + self._jitter
                param.grad *= torch.empty_like(param).uniform_(*reach, generator=self._chance)
        if "lr_factors" in self._inputs:
            for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
                if rate is not None:
                    group["lr"] = rate * float(self._inputs["lr_factors"][self.taken])

    def step(self, gradient_factor: float = 1.0) -> None:
        self.feed()
        if gradient_factor != 1:
            for param in self.params:
                if param.grad is not None:
                    param.grad *= gradient_factor
        self.optimizer.step()
        self.taken += 1

    def gradients(self, step: int) -> Iterator[Tensor | None]:
        inputs = self._inputs
        if "history" not in inputs:
            # Rotating gives each step other gradients without another rounding.
            return (grad.roll(step) if step else grad for grad in inputs["grads"])
        skipped = inputs["skipped"][step].tolist() if "skipped" in inputs else None
        return (
            None if skipped and skipped[index] else history[step].reshape(self.params[index].shape)
            for index, history in enumerate(inputs["history"])
        )

    def resumed(self, factory: Factory, dtype: torch.dtype, device: str) -> "Stepper":
        """Another optimizer that goes on from here, by way of a saved file."""
        file = io.BytesIO()
        torch.save(tree_map_only(Tensor, Tensor.cpu, self.optimizer.state_dict()), file)
        file.seek(0)
        saved = torch.load(file, map_location="cpu", weights_only=False)  # We just wrote it.
        twin = Stepper(
            factory, self._inputs | {"weights": self.weights}, self._options, dtype, device
        )
        twin.optimizer.load_state_dict(saved)
        twin.taken = self.taken
        return twin


class Allowance:
    """What the rounding of the weights may add up to, along the oracle's path."""

    def __init__(
        self, oracle: Stepper, dtype: torch.dtype, carrier: str | None, writes: int
    ) -> None:
        """A step may round each weight `writes` times."""
        self._oracle, self._dtype, self._carrier, self._writes = oracle, dtype, carrier, writes
        self._totals = [torch.zeros_like(weight) for weight in oracle.weights]

    def add_step(self) -> None:
        for total, weight, carrier in self._each():
            if carrier is None:
                for part, values in in_blocks(total, weight):
                    part.add_(rounding(values.abs().add_(part), self._dtype), alpha=self._writes)
            else:
                for part, values in in_blocks(total, carrier):
                    part.add_(rounding(values, compute_dtype(self._dtype)))

    def slack(self) -> list[Tensor]:
        """For each weight. One that is derived from a carrier is rounded once more."""
        return [
            total.clone()
            if carrier is None
            else total
            + rounding(weight, self._dtype)
            + rounding(carrier, compute_dtype(self._dtype))
            for total, weight, carrier in self._each()
        ]

    def _each(self) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        for total, param in zip(self._totals, self._oracle.params, strict=True):
            yield total, param.detach(), self._oracle.optimizer.state[param].get(self._carrier)
