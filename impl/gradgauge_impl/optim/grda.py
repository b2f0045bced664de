"""gRDA: Chao, Wang, Xing and Cheng, "Directional Pruning of Deep Neural Networks" (2020)."""

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradgauge_impl._arguments import check_number
from gradgauge_impl._backend import Backend
from gradgauge_impl._boundary import check_storage
from gradgauge_impl._precision import widen
from gradgauge_impl._torch_internals import disable_compiler
from gradgauge_impl.optim.base import BatchedOptimizer, Group, require_saved, zeros_like_state
from gradgauge_impl.optim.batch import Batch, State
from gradgauge_impl.optim.chunks import GRAD, WEIGHT
from gradgauge_impl.optim.foreach import cast_as, each
from gradgauge_impl.optim.fused import run_kernel
from gradgauge_impl.optim.shards import distributed_like, gathered, may_be_replicated


class GRDA(BatchedOptimizer):
    """Generalised regularised dual averaging: SGD that prunes as it trains.

        A_0 = w + Uniform(-init_noise, init_noise)       A_t = A_{t-1} - lr * g
        T_t = T_{t-1} + c * lr^(0.5 + mu) * (t^mu - (t - 1)^mu)
        w = sign(A_t) * max(|A_t| - T_t, 0)

    A weight is read once, at its first step; after that it follows from A. To go on from other
    weights, clear `optimizer.state`. With c = 0 this is SGD.

    Without a `generator`, the noise follows from `torch.manual_seed` but does not advance the
    global stream. In a group of several processes it follows from the weights instead, so that
    replicas stay equal. A DTensor gets the first process's noise.

    >>> weight = torch.tensor([1.0, 0.01], requires_grad=True)
    >>> optimizer = GRDA([weight], lr=0.01, c=5.0, mu=0.5)
    >>> weight.grad = torch.zeros(2)
    >>> optimizer.step()
    >>> weight.detach(), optimizer.sparsity()
    (tensor([0.9500, 0.0000]), 0.5)
    """

    _routine = "GRDA"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.01,
        c: float = 0.0,
        mu: float = 0.7,
        *,
        init_noise: float = 0.0,
        generator: torch.Generator | None = None,
        backend: Backend = "auto",
    ) -> None:
        self._generator = generator
        super().__init__(params, {"lr": lr, "c": c, "mu": mu, "init_noise": init_noise}, backend)

    def sparsity(self) -> float:
        """The share of all weights that are exactly zero."""
        params = self._parameters()
        total = sum(param.numel() for param in params)
        zeros = total - sum(map(_count_nonzero, params))
        return zeros / total if total else 0.0

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_generator": self._generator}

    def _check_options(self, group: Group) -> None:
        for name in ("lr", "c", "mu", "init_noise"):
            check_number(name, group[name])

    def _buffer_names(self, group: Group, dtype: torch.dtype) -> tuple[str, ...]:
        return ("accumulator",)

    @disable_compiler
    def _update_groups(self) -> None:
        if not self._is_dry_run():
            super()._update_groups()
            return
        for param in self._parameters():
            if param.grad is not None:
                self.state[param].update(step=0, threshold=0.0, accumulator=zeros_like_state(param))
        self._plans.clear()

    def _is_dry_run(self) -> bool:
        """torch.distributed.checkpoint takes such a step to see the state, before it loads."""
        if self.state or any(group["lr"] != 0 for group in self.param_groups):
            return False
        grads = [param.grad for param in self._parameters() if param.grad is not None]
        return not any(grad.layout != torch.strided or _count_nonzero(grad) for grad in grads)

    def _complete_state(self, param: Tensor, state: State, group: Group) -> None:
        if "accumulator" in state and state["step"] > 0:
            return
        accumulator = zeros_like_state(param).copy_(param)
        if reach := group["init_noise"]:
            generator = self._generator or self._private_generator(param)
            noise = torch.empty(param.shape, dtype=accumulator.dtype, device=generator.device)
            noise.uniform_(-reach, reach, generator=generator)
            accumulator += distributed_like(noise.to(param.device), param)
        state.update(step=0, threshold=0.0, accumulator=accumulator)

    def _private_generator(self, param: Tensor) -> torch.Generator:
        # The global seed itself would repeat the very numbers that initialised the weights.
        position = list(map(id, self._parameters())).index(id(param))
        source = torch.initial_seed()
        if may_be_replicated(param):  # Replicas share their weights, and seldom their seeds.
            source = zlib.crc32(widen(param).contiguous().numpy(force=True).data)
        seed = np.random.SeedSequence([source, position]).generate_state(1)
        return torch.Generator().manual_seed(int(seed[0]))

    def _import_state(self, state: State) -> None:
        require_saved(state, "step", "threshold", "accumulator")
        state["step"] = int(state["step"])

    def _update(self, batch: Batch, group: Group) -> None:
        lr = float(group["lr"])
        thresholds = _advance_thresholds(batch.states, lr, float(group["c"]), float(group["mu"]))
        if batch.kind.form != "portable":
            run_kernel("grda", batch, [lr, *thresholds], ("accumulator",))
        else:
            as_one = min(thresholds) == max(thresholds)
            for tensors, owners in batch.chunks(reads_weights=False, as_one=as_one):
                _portable_step(tensors, lr, [thresholds[owner] for owner in owners])


def _count_nonzero(tensor: Tensor) -> int:
    check_storage("a weight or a gradient", tensor)
    return int(gathered((tensor != 0).sum()))


def _advance_thresholds(states: list[State], lr: float, c: float, mu: float) -> list[float]:
    scale = c * lr ** (0.5 + mu)
    growth = {t: scale * ((t + 1) ** mu - t**mu) for t in {state["step"] for state in states}}
    for state in states:
        state["threshold"] += growth[state["step"]]
        state["step"] += 1
    return [state["threshold"] for state in states]


def _portable_step(tensors: dict[str, list[Tensor]], lr: float, thresholds: list[float]) -> None:
    params, accumulators = tensors[WEIGHT], tensors["accumulator"]
    each("add_", accumulators, cast_as(tensors[GRAD], accumulators), alpha=-lr)
    # The soft threshold is A - clamp(A, -T, T). At full precision the weights are the scratch.
    weights = cast_as(params, accumulators)
    each("copy_", weights, accumulators)
    each("neg_", weights)
    each("clamp_max_", weights, thresholds)
    each("clamp_min_", weights, [-threshold for threshold in thresholds])
    each("add_", weights, accumulators)
    if weights is not params:
        each("copy_", params, weights)
