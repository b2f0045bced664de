"""Driving an optimizer through a workload's gradients."""

import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradgauge.inputs.call import Call, copy_to
from gradgauge.torch_internals import map_tensors

Factory = Callable[..., Optimizer]
# Without a history: enough for every piece of state to be written, read back and used.
_SHORT_RUN = 3


def step_count(call: Call) -> int:
    return len(call.inputs["history"][0]) if "history" in call.inputs else _SHORT_RUN


class Stepper:
    """An optimizer with its own copy of the weights."""

    def __init__(
        self,
        factory: Factory,
        call: Call,
        options: Mapping[str, Any],
        dtype: torch.dtype | None,
        device: str,
        jitter: float = 0.0,
    ) -> None:
        """Without `dtype` each weight keeps its own. Gradients move by up to the share `jitter`."""
        self._call, self._inputs, self._options, self._jitter = call, call.inputs, options, jitter
        self._chance = torch.Generator().manual_seed(0)
        weights = self._inputs["weights"]
        self.params = [copy_to(w, dtype or w.dtype, device).requires_grad_() for w in weights]
        groups = [
            {**group, "params": [self.params[index] for index in group["params"]]}
            for group in call.state.get("param_groups", ())
        ]
        self.optimizer = factory(groups or self.params, **options)
        self._base_rates = [group.get("lr") for group in self.optimizer.param_groups]
        self.taken = 0

    @property
    def weights(self) -> list[Tensor]:
        return [param.detach() for param in self.params]

    def feed(self, factor: float = 1.0) -> None:
        """Set the next step's learning rate, and its gradients times `factor`."""
        for param, grad in zip(self.params, self.gradients(self.taken), strict=True):
            if grad is None:
                param.grad = None
                continue
            if param.grad is None:
                param.grad = torch.empty_like(param)
            # In place, because optimizers that pack their gradients would miss a new tensor.
            held = param.grad.copy_(grad)
            if self._jitter:
                reach = 1 - self._jitter, 1 + self._jitter
                held *= torch.empty_like(param).uniform_(*reach, generator=self._chance)
            if factor != 1:
                held *= factor
        if "lr_factors" in self._inputs:
            for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
                if rate is not None:
                    group["lr"] = rate * float(self._inputs["lr_factors"][self.taken])

    def step(self, gradient_factor: float = 1.0) -> None:
        self.feed(gradient_factor)
        self.optimizer.step()
        self.taken += 1

    def advance_to(self, step: int) -> list[Tensor]:
        while self.taken < step:
            self.step()
        return self.weights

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

    def saved(self) -> Any:
        """The optimizer's state, after it has been through a file."""
        file = io.BytesIO()
        torch.save(map_tensors(Tensor.cpu, self.optimizer.state_dict()), file)
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=False)  # We just wrote it.

    def resumed(
        self, factory: Factory, dtype: torch.dtype | None, device: str, saved: Any = None
    ) -> "Stepper":
        """Another optimizer that goes on from here, with a copy of the state or with `saved`."""
        saved = saved or map_tensors(lambda x: x.to("cpu", copy=True), self.optimizer.state_dict())
        call = self._call.replacing(self._inputs | {"weights": self.weights})
        twin = Stepper(factory, call, self._options, dtype, device)
        twin.optimizer.load_state_dict(saved)
        twin.taken = self.taken
        return twin
