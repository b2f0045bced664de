"""The part of `step` that the published optimizers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from gradgauge_impl._arguments import check_number


class GroupwiseOptimizer(Optimizer, ABC):
    def __init__(self, params: ParamsT, **defaults: float) -> None:
        for name, value in defaults.items():
            check_number(name, value)
        super().__init__(params, defaults)

    @abstractmethod
    def _update(self, params: list[Tensor], group: dict[str, Any]) -> None:
        """Step the group's parameters that have a gradient."""

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                self._update([p for p in group["params"] if p.grad is not None], group)
        return loss
