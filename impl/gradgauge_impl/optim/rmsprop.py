"""RMSprop (Tieleman and Hinton 2012), with the interface of torch-npu's NpuFusedRMSprop."""

import math

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from gradgauge_impl._arguments import check_number
from gradgauge_impl._backend import Backend
from gradgauge_impl._boundary import check_storage
from gradgauge_impl._precision import compute_dtype, widen
from gradgauge_impl._torch_internals import is_zero_tensor
from gradgauge_impl.optim.base import BatchedOptimizer, Group, require_saved, zeros_like_state
from gradgauge_impl.optim.batch import Batch, State
from gradgauge_impl.optim.chunks import GRAD, WEIGHT
from gradgauge_impl.optim.foreach import cast_as, copy_as, each
from gradgauge_impl.optim.fused import run_kernel
from gradgauge_impl.optim.shards import is_distributed

_REFUSED = {
    "capturable": "its steps are counted on the host, which a captured graph does not replay",
    "differentiable": "its step is hidden from autograd",
}


class FusedRMSprop(BatchedOptimizer):
    """A drop-in for `torch.optim.RMSprop` that makes one pass over memory.

        g = grad + weight_decay * w
        v = alpha * v + (1 - alpha) * g^2
        w -= lr * g / (sqrt(v) + eps)

    With `momentum`, B = momentum * B + g / (sqrt(v) + eps) and w -= lr * B. With `centered`, v is
    the variance of g. It is carried itself, because E[g^2] - E[g]^2 rounds below zero under a
    steady gradient:

        d = g - m;  v = alpha * (v + (1 - alpha) * d^2);  m += (1 - alpha) * d

    Half parameters have float32 state. `master_weights` also keeps a float32 copy of them, so
    that updates too small for the half type add up.

    `foreach` has no effect, since `backend` chooses the implementation. `capturable=True` and
    `differentiable=True` are refused.

    >>> weight = torch.ones(2, requires_grad=True)
    >>> optimizer = FusedRMSprop([weight], lr=0.01)
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.detach()
    tensor([0.9000, 0.9000])
    """

    _routine = "FusedRMSprop"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        master_weights: bool = False,
        backend: Backend = "auto",
    ) -> None:
        _check_torch_options({"capturable": capturable, "differentiable": differentiable})
        defaults = {
            "lr": lr,
            "alpha": alpha,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "centered": centered,
            "maximize": maximize,
            "master_weights": master_weights,
        }
        super().__init__(params, defaults, backend)

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Scale all gradients to a joint L2 norm of at most `max_norm`. Returns the norm before."""
        if max_norm != math.inf:
            check_number("max_norm", max_norm)
        # A zero tensor adds nothing, and cannot be written to.
        held = {p: p.grad for p in self._parameters() if p.grad is not None}
        held = {param: grad for param, grad in held.items() if not is_zero_tensor(grad)}
        params, grads = list(held), list(held.values())
        for grad in grads:
            check_storage("a gradient", grad)
        if not grads:
            return torch.zeros(())
        wide = torch.float64 if any(g.dtype == torch.float64 for g in grads) else torch.float32
        if any(map(is_distributed, grads)):  # In torch 2.14 their foreach form takes no dtype.
            norms = [torch.linalg.vector_norm(grad, dtype=wide) for grad in grads]
        else:
            norms = list(torch._foreach_norm(grads, 2, dtype=wide))
        total: Tensor = torch.linalg.vector_norm(torch.stack([n.to(norms[0]) for n in norms]))
        torch.nn.utils.clip_grads_with_norm_(params, max_norm, total)
        return total

    def state_dict(self) -> StateDict:
        """The state in `torch.optim.RMSprop`'s form, and `variance` for resuming exactly."""
        saved = super().state_dict()
        return {**saved, "state": {key: _exported(state) for key, state in saved["state"].items()}}

    def _check_options(self, group: Group) -> None:
        for name in ("lr", "eps", "weight_decay", "momentum"):
            check_number(name, group[name])
        check_number("alpha", group["alpha"], high=1)
        _check_torch_options(group)

    def _buffer_names(self, group: Group, dtype: torch.dtype) -> tuple[str, ...]:
        names = ["variance", "grad_avg"] if group["centered"] else ["square_avg"]
        if group["momentum"] > 0:
            names.append("momentum_buffer")
        if group["master_weights"] and dtype != compute_dtype(dtype):
            names.append("master_weight")
        return tuple(names)

    def _complete_state(self, param: Tensor, state: State, group: Group) -> None:
        state.setdefault("step", 0)
        # `centered` may be switched during training.
        if group["centered"] and "square_avg" in state:
            state["variance"] = state.pop("square_avg")
        elif not group["centered"] and "variance" in state:
            state["square_avg"] = _square_avg(state.pop("variance"), state.pop("grad_avg"))
        for name in self._buffer_names(group, param.dtype):
            if name not in state:
                is_master = name == "master_weight"
                state[name] = widen(param.detach()) if is_master else zeros_like_state(param)

    def _import_state(self, state: State) -> None:
        require_saved(state, "step", "square_avg")
        state["step"] = int(state["step"])
        if "grad_avg" in state:
            square_avg, mean = state.pop("square_avg"), state["grad_avg"]
            derived = (square_avg - mean * mean).clamp(min=0)
            # torch.optim carries `variance` along without updating it, so it may be out of date.
            saved = state.get("variance", derived)
            state["variance"] = saved.where(_square_avg(saved, mean) == square_avg, derived)

    def _update(self, batch: Batch, group: Group) -> None:
        if batch.kind.form != "portable":
            _fused_step(batch, group)
        else:
            for chunk in batch.chunks():
                _portable_step(chunk.tensors, group)
        for state in batch.states:
            state["step"] += 1


def _check_torch_options(group: Group) -> None:
    for name, reason in _REFUSED.items():
        if group.get(name):
            raise ValueError(f"FusedRMSprop cannot honour {name}=True: {reason}")


def _square_avg(variance: Tensor, mean: Tensor) -> Tensor:
    return variance + mean * mean


def _exported(state: State) -> State:
    exported = dict(state)
    if "step" in state:
        exported["step"] = torch.tensor(float(state["step"]), dtype=torch.float32, device="cpu")
    if "variance" in state:
        exported["square_avg"] = _square_avg(state["variance"], state["grad_avg"])
    return exported


def _fused_step(batch: Batch, group: Group) -> None:
    alpha, sign = group["alpha"], -1 if group["maximize"] else 1
    scalars = (
        float(group["lr"]), alpha, 1 - alpha, group["eps"],
        group["weight_decay"], group["momentum"], sign,
    )  # fmt: skip
    spread = "variance" if group["centered"] else "square_avg"
    run_kernel("rmsprop", batch, scalars, (spread, "grad_avg", "momentum_buffer", "master_weight"))


def _portable_step(buffers: dict[str, list[Tensor]], group: Group) -> None:
    lr, alpha, params = float(group["lr"]), group["alpha"], buffers[WEIGHT]
    spreads = buffers["variance" if group["centered"] else "square_avg"]
    weights = cast_as(params, spreads)
    if "master_weight" in buffers:
        _adopt_outside_changes(buffers["master_weight"], weights, params)
        weights = buffers["master_weight"]

    grads = cast_as(buffers[GRAD], spreads)
    if group["maximize"]:
        grads = each("neg", grads)
    if group["weight_decay"] != 0:
        grads = each("add", grads, weights, alpha=group["weight_decay"])

    if group["centered"]:
        deviations = each("sub", grads, buffers["grad_avg"])
        each("addcmul_", spreads, deviations, deviations, value=1 - alpha)
        each("mul_", spreads, alpha)
        each("add_", buffers["grad_avg"], deviations, alpha=1 - alpha)
        del deviations
    else:
        each("mul_", spreads, alpha)
        each("addcmul_", spreads, grads, grads, value=1 - alpha)

    denominators = each("sqrt", spreads)
    each("add_", denominators, group["eps"])
    if velocities := buffers.get("momentum_buffer"):
        each("mul_", velocities, group["momentum"])
        each("addcdiv_", velocities, grads, denominators)
        each("add_", weights, velocities, alpha=-lr)
    else:
        each("addcdiv_", weights, grads, denominators, value=-lr)

    if weights is not params:
        each("copy_", params, weights)


def _adopt_outside_changes(
    masters: list[Tensor], weights: list[Tensor], params: list[Tensor]
) -> None:
    """Reset each master element that no longer rounds to its weight. There is no foreach where."""
    changed = copy_as(copy_as(masters, params), masters)
    each("sub_", changed, weights)
    each("abs_", changed)
    each("sign_", changed)
    each("addcmul_", masters, masters, changed, value=-1)
    each("addcmul_", masters, weights, changed)
