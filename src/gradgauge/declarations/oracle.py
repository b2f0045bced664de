"""An optimizer's oracle from its update rule."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Rule = Callable[..., Tensor]


def stepwise(rule: Rule) -> Callable[..., torch.optim.Optimizer]:
    """Turn an update rule into the oracle of an `OptimizerRoutine`.

    Args:
        rule: Is called as `rule(weight, grad, state, **options)` and returns the new weight.
            `state` is a dict that it keeps for that weight between steps.

    Returns:
        A function that builds an optimizer from parameters and options.

    >>> sgd = stepwise(lambda weight, grad, state, lr: weight - lr * grad)
    >>> sgd([torch.zeros(3)], lr=0.1).defaults
    {'lr': 0.1}
    """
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
