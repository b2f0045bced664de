"""RMSprop on flat buffers, the method of torch-npu's NpuFusedRMSprop."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradgauge_impl.published.stepping import GroupwiseOptimizer


class FusedRMSprop(GroupwiseOptimizer):
    """Packs each group and dtype once, then steps with a few whole-buffer operations.

    State has the parameters' dtype, and the centered variance is E[g^2] - E[g]^2.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
        )
        self._packings: dict[int, _Packing] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._packings = {}

    def _update(self, params: list[Tensor], group: dict[str, Any]) -> None:
        packing = self._packings.get(id(group))
        if packing is None or not packing.holds(params):
            states = [self.state[param] for param in params]
            packing = self._packings[id(group)] = _Packing(params, states, group)
        for flat in packing.buffers:
            _step(flat, group)
        for state in packing.states:
            state["step"] += 1


class _Packing:
    """Flat buffers, one set for each dtype, of which the tensors are made views."""

    def __init__(
        self, params: list[Tensor], states: list[dict[str, Any]], group: dict[str, Any]
    ) -> None:
        if any(_grad(param).is_sparse for param in params):
            raise ValueError("sparse gradients are not supported")
        names = ["square_avg"]
        names += ["grad_avg"] * bool(group["centered"])
        names += ["momentum_buffer"] * (group["momentum"] > 0)
        self.states = states
        self.buffers = [
            _pack(
                [pair for pair in zip(params, states, strict=True) if pair[0].dtype == dtype], names
            )
            for dtype in dict.fromkeys(param.dtype for param in params)
        ]
        self._grads = [param.grad for param in params]

    def holds(self, params: list[Tensor]) -> bool:
        grads = map(operator.attrgetter("grad"), params)
        return len(params) == len(self._grads) and all(map(operator.is_, grads, self._grads))


def _pack(members: list[tuple[Tensor, dict[str, Any]]], names: list[str]) -> dict[str, Tensor]:
    total = sum(param.numel() for param, _ in members)
    flat = {name: members[0][0].new_zeros(total) for name in ("weight", "grad", *names)}
    start = 0
    for param, state in members:
        stop = start + param.numel()
        views = {name: buffer[start:stop].view(param.shape) for name, buffer in flat.items()}
        param.data = views["weight"].copy_(param)
        param.grad = views["grad"].copy_(_grad(param))
        state["step"] = int(state.get("step", 0))
        for name in names:
            state[name] = views[name].copy_(state[name]) if name in state else views[name]
        start = stop
    return flat


def _grad(param: Tensor) -> Tensor:
    assert param.grad is not None
    return param.grad


def _step(flat: dict[str, Tensor], group: dict[str, Any]) -> None:
    weight, grad, alpha = flat["weight"], flat["grad"], group["alpha"]
    if group["weight_decay"] != 0:
        grad = grad.add(weight, alpha=group["weight_decay"])
    square_avg = flat["square_avg"].mul_(alpha).addcmul_(grad, grad, value=1 - alpha)
    if group["centered"]:
        mean = flat["grad_avg"].mul_(alpha).add_(grad, alpha=1 - alpha)
        denominator = torch.addcmul(square_avg, mean, mean, value=-1).sqrt_()
    else:
        denominator = square_avg.sqrt()
    denominator += group["eps"]
    if group["momentum"] > 0:
        velocity = flat["momentum_buffer"].mul_(group["momentum"]).addcdiv_(grad, denominator)
        weight.add_(velocity, alpha=-group["lr"])
    else:
        weight.addcdiv_(grad, denominator, value=-group["lr"])
