"""Gradient bugs from public trackers, each written anew from its report, with and without it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, randn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from studies.functions.pairs import Pair


class Bug(NamedTuple):
    report: str
    function: Callable[..., Any]  # It has the bug if `faulty` is set.
    trusted: Callable[..., Any]
    inputs: Callable[[], dict[str, Any]]

    def pair(self, *, faulty: bool) -> Pair:
        return Pair(partial(self.function, faulty=faulty), self.trusted, self.inputs)


def kernel(value: Tensor, backward: Callable[[Tensor], Any], *inputs: Tensor) -> Tensor:
    """`value`, with a hand-written backward pass."""
    apply: Callable[..., Tensor] = _Kernel.apply
    return apply(lambda: value.detach().clone(), backward, *inputs)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Callable[[], Tensor], backward: Any, *_: Tensor) -> Tensor:
        ctx.formula = backward
        return value()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        gradients = ctx.formula(upstream)
        return None, None, *(gradients if isinstance(gradients, tuple) else [gradients])


def wide(x: Tensor) -> Tensor:
    return x.detach().to(torch.promote_types(x.dtype, torch.float32))


def token_losses(logits: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(logits, target, reduction="none")


def _slope(logits: Tensor, target: Tensor) -> Tensor:
    kept = target >= 0
    chosen = functional.one_hot(target * kept, logits.shape[-1])
    return (wide(logits).softmax(-1) - chosen) * kept[:, None]


def first_upstream_for_all(logits: Tensor, target: Tensor, *, faulty: bool) -> Tensor:
    slope = _slope(logits, target)

    def backward(upstream: Tensor) -> Tensor:
        return (slope * (upstream[:1] if faulty else upstream)[:, None]).to(logits.dtype)

    return kernel(token_losses(logits, target), backward, logits)


def gradient_stored_in_logits(logits: Tensor, target: Tensor, *, faulty: bool) -> Tensor:
    losses, slope = token_losses(logits.detach(), target), _slope(logits, target)
    if faulty:
        logits.data.copy_(slope)
    return kernel(losses, lambda upstream: (slope * upstream[:, None]).to(logits.dtype), logits)


def upstream_read_with_input_strides(x: Tensor, *, faulty: bool) -> Tensor:
    x_dense = x.detach().contiguous()

    def backward(upstream: Tensor) -> Tensor:
        dense_rows = upstream.stride(-1) == 1 and upstream.stride(0) > 0
        if faulty and dense_rows:
            upstream = upstream.as_strided(x.shape, x_dense.stride())
        return upstream * x_dense.cos()

    return kernel(x_dense.sin(), backward, x)


def product_divides_by_its_input(x: Tensor, *, faulty: bool) -> Tensor:
    values = x.detach()
    product = values.prod(-1)
    before, after = (
        functional.pad(each[..., :-1], (1, 0), value=1).cumprod(-1)
        for each in (values, values.flip(-1))
    )
    others = product[..., None] / values if faulty else before * after.flip(-1)
    return kernel(product, lambda upstream: upstream[..., None] * others, x)


def power_of_zero(x: Tensor, n: int, *, faulty: bool) -> Tensor:
    slope = n * x.detach() ** (n - 1) if faulty or n else torch.zeros_like(x)
    return kernel(x.detach() ** n, lambda upstream: upstream * slope, x)


def _rms_norm(x: Tensor, weight: Tensor, recomputes: bool, narrow_sum: bool) -> Tensor:
    scale = (wide(x).square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    result = wide(x) * scale * wide(weight)

    def backward(upstream: Tensor) -> tuple[Tensor, Tensor]:
        unit = result / wide(weight) if recomputes else wide(x) * scale
        weighted, terms = wide(upstream) * wide(weight), wide(upstream) * unit
        of_x = scale * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
        of_weight = terms.sum(0)
        if narrow_sum:  # Each block of rows adds its part to the result, in the result's dtype.
            of_weight = torch.zeros_like(weight)
            for block in terms.split(32):
                of_weight += block.sum(0).to(weight.dtype)
        return of_x.to(x.dtype), of_weight.to(weight.dtype)

    return kernel(result.to(x.dtype), backward, x, weight)


def input_recovered_from_output(x: Tensor, weight: Tensor, *, faulty: bool) -> Tensor:
    return _rms_norm(x, weight, faulty, False)


def weight_gradient_summed_in_bfloat16(x: Tensor, weight: Tensor, *, faulty: bool) -> Tensor:
    return _rms_norm(x, weight, False, faulty)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x.float(), weight.shape, weight.float(), 1e-6).to(x.dtype)


def no_backward_when_contiguous(x: Tensor, weight: Tensor, *, faulty: bool) -> Tensor:
    return rms_norm(x.detach() if faulty and x.is_contiguous() else x, weight)


def smoothing_counts_ignored_rows(logits: Tensor, target: Tensor, *, faulty: bool) -> Tensor:
    uniform, kept = -logits.log_softmax(-1).mean(-1), target >= 0
    uniform = uniform if faulty else uniform.where(kept, 0)
    return (0.9 * token_losses(logits, target) + 0.1 * uniform).sum() / kept.sum()


def smoothing_summed_in_float16(logits: Tensor, target: Tensor, *, faulty: bool) -> Tensor:
    logs = logits.float().log_softmax(-1)
    total = -logs.sum(-1).to(logits.dtype if faulty else logs.dtype).float()
    uniform, kept = total / logits.shape[-1], target >= 0
    losses = 0.9 * functional.nll_loss(logs, target, reduction="none") + 0.1 * uniform.where(
        kept, 0
    )
    return losses.sum() / kept.sum()


def smoothed_loss(logits: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), target, label_smoothing=0.1)


def every_tie_gets_the_gradient(x: Tensor, *, faulty: bool) -> Tensor:
    top = x.detach().amax(-1)
    share = (x.detach() == top[..., None]).to(x.dtype)
    share = share if faulty else share / share.sum(-1, keepdim=True)
    return kernel(top, lambda upstream: upstream[..., None] * share, x)


def fully_masked_row(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *, faulty: bool) -> Tensor:
    empty = ~mask.any(-1, keepdim=True) & (not faulty)
    scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~(mask | empty), -torch.inf)
    return torch.matmul(scores.softmax(-1).masked_fill(empty, 0), v)


def _batch(dtype: torch.dtype = torch.float32) -> dict[str, Any]:
    return {"logits": randn(16, 40).to(dtype), "target": torch.randint(40, (16,))}


def _normed(dtype: torch.dtype = torch.float32) -> dict[str, Any]:
    return {"x": randn(16, 40).to(dtype), "weight": (torch.rand(40) + 0.5).to(dtype)}


def _attention() -> dict[str, Any]:
    causal = torch.ones(6, 6, dtype=torch.bool).tril()
    return {name: randn(2, 3, 6, 8) for name in "qkv"} | {"mask": causal}


def _matrix() -> dict[str, Any]:
    return {"x": randn(16, 12)}


BUGS = [
    Bug("linkedin/Liger-Kernel#1298", first_upstream_for_all, token_losses, _batch),
    Bug("linkedin/Liger-Kernel#272", gradient_stored_in_logits, token_losses, _batch),
    Bug("pytorch/pytorch#194719", upstream_read_with_input_strides, torch.sin, _matrix),
    Bug("pytorch/pytorch#773", product_divides_by_its_input, lambda x: x.prod(-1), _matrix),
    Bug("pytorch/pytorch#8940", power_of_zero, torch.pow, lambda: _matrix() | {"n": 0}),
    Bug("pytorch/pytorch#73205", smoothing_counts_ignored_rows, smoothed_loss, _batch),
    Bug("ServiceNow/Fast-LLM#220", input_recovered_from_output, rms_norm, _normed),
    Bug(
        "karpathy/llm.c#476",
        weight_gradient_summed_in_bfloat16,
        rms_norm,
        partial(_normed, torch.bfloat16),
    ),
    Bug("huggingface/candle#2168", no_backward_when_contiguous, rms_norm, _normed),
    Bug(
        "huggingface/transformers#10674",
        smoothing_summed_in_float16,
        smoothed_loss,
        partial(_batch, torch.float16),
    ),
    Bug("apache/mxnet#18563", every_tie_gets_the_gradient, lambda x: x.amax(-1), _matrix),
    Bug(
        "tracel-ai/burn#4697", fully_masked_row, functional.scaled_dot_product_attention, _attention
    ),
]
