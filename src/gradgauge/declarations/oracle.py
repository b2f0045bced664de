"""An optimizer's oracle from its update rule."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Rule = Callable[..., Tensor]


def stepwise(rule: Rule) -> Callable[..., torch.optim.Optimizer]:
    """An optimizer that sets each weight to `rule(weight, grad, state, **options)`."""
    return partial(_Stepwise, rule)


class _Stepwise(torch.optim.Optimizer):
    def __init__(self, rule: Rule, params: list[Tensor], **options: Any) -> None:
        super().__init__(params, options)
        self._rule, self._option_names = rule, tuple(options)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            options = {name: group[name] for name in self._option_names}
            for param in group["params"]:
                if param.grad is not None:
                    param.copy_(self._rule(param, param.grad, self.state[param], **options))
