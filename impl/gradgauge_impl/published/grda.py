"""gRDA as a loop over tensors, the method of the authors' code and PaddleRec's SimpleGrda."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradgauge_impl.published.stepping import GroupwiseOptimizer


class GRDA(GroupwiseOptimizer):
    """Forms every new value, then assigns them. State has the parameters' dtype.

    The default `init_noise` is the authors'. PaddleRec's is 0.1.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        c: float = 0.0,
        mu: float = 0.7,
        *,
        init_noise: float = 0.0,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(params, lr=lr, c=c, mu=mu, init_noise=init_noise)
        self._generator = generator

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_generator": self._generator}

    def _update(self, params: list[Tensor], group: dict[str, Any]) -> None:
        lr, c, mu = group["lr"], group["c"], group["mu"]
        new_values = []
        for param in params:
            state = self.state[param]
            if not state:
                start = self._first_accumulator(param, group["init_noise"])
                state.update(step=0, threshold=0.0, accumulator=start)
            t = state["step"] = state["step"] + 1
            state["threshold"] += c * lr ** (0.5 + mu) * (t**mu - (t - 1) ** mu)
            accumulator = state["accumulator"].add_(param.grad, alpha=-lr)
            magnitude = accumulator.abs().sub_(state["threshold"]).clamp_min_(0)
            new_values.append(magnitude.mul_(accumulator.sign()))
        for param, value in zip(params, new_values, strict=True):
            param.copy_(value)

    def _first_accumulator(self, param: Tensor, reach: float) -> Tensor:
        if reach == 0:
            return param.detach().clone()
        return param + torch.empty_like(param).uniform_(-reach, reach, generator=self._generator)
