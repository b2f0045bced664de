"""Gradient routines with one fault each, of kinds that people have reported in real kernels.

A case's inputs are ordinary and mostly do not show its fault. `wrong` must fail, `right` must pass.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable


class Case(NamedTuple):
    wrong: Callable
    right: Callable
    trusted: Callable | None
    inputs: Callable[[], dict]


def pair(function, fault, trusted, inputs):
    return Case(partial(function, fault=fault), function, trusted, inputs)


def widen(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def as_if_dense(x):
    """What a kernel reads if it takes the data pointer and assumes dense rows."""
    memory = x.new_empty(0).set_(x.untyped_storage())[x.storage_offset() :]
    return F.pad(memory, (0, max(0, x.numel() - len(memory))))[: x.numel()].view(x.shape)


def activations():
    return {"x": torch.randn(64, 128)}


def batch(dtype=torch.float32):
    return {"logits": torch.randn(64, 128).to(dtype), "target": torch.randint(128, (64,))}


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place, fault):
        ctx.fault = fault
        ctx.save_for_backward(x.clone() if in_place and fault != "saves_output" else x)
        if in_place:
            ctx.mark_dirty(x)
        return F.silu(x, inplace=in_place)

    @staticmethod
    @once_differentiable
    def backward(ctx, upstream):
        (x,) = ctx.saved_tensors
        x = widen(as_if_dense(x) if ctx.fault == "strided_input" else x)
        upstream = as_if_dense(upstream) if ctx.fault == "strided_upstream" else upstream
        slope = x.sigmoid() * (1 + x * (-x).sigmoid())
        if ctx.fault == "overwrites_upstream" and upstream.is_contiguous():
            return upstream.mul_(slope), None, None
        return (upstream * slope).to(upstream.dtype), None, None


def silu(x, *, fault=None):
    return Silu.apply(x, False, fault)


def silu_(x, *, fault=None):
    return Silu.apply(x, True, fault)


def silu_whose_backward_raises(x):
    y = x.sigmoid()
    y *= x
    return y


class CrossEntropy(torch.autograd.Function):
    """Works its gradient out in the forward pass, and gives a float32 loss for half logits."""

    @staticmethod
    def forward(ctx, logits, target, fault):
        kept = (target != -100)[:, None]
        index = target[:, None] * kept
        count = len(target) if fault == "counts_ignored" else kept.sum()
        log_p = widen(logits).log_softmax(-1)
        ctx.slope = log_p.exp().scatter(1, index, log_p.gather(1, index).expm1()) * kept / count
        ctx.fault, ctx.dtype = fault, logits.dtype
        return -log_p.gather(1, index).where(kept, 0).sum() / count

    @staticmethod
    @once_differentiable
    def backward(ctx, upstream):
        if ctx.fault == "backward_twice":
            return ctx.slope.mul_(upstream).to(ctx.dtype, copy=True), None, None
        scale = 1 if ctx.fault == "ignores_upstream" else upstream
        return (ctx.slope * scale).to(ctx.dtype), None, None


def cross_entropy(logits, target, *, fault=None):
    return CrossEntropy.apply(logits, target, fault)


def trusted_cross_entropy(logits, target):
    return F.cross_entropy(widen(logits), target)


def layer_norm(x, *, fault=None):
    width = x.shape[-1]
    padding = (1 << (width - 1).bit_length()) - width if fault == "padded_lanes" else 0
    centred = F.pad(widen(x), (0, padding)) - widen(x).mean(-1, keepdim=True)
    variance = centred.square().sum(-1, keepdim=True) / width
    return (centred * (variance + 1e-5).rsqrt())[..., :width].to(x.dtype)


def length(x):
    return torch.linalg.vector_norm(x, dim=-1)


def safe_length(x):
    scale = x.detach().abs().amax(-1).clamp_min(torch.finfo(x.dtype).tiny)
    squares = (x / scale[..., None]).square().sum(-1)
    return squares.masked_fill(squares == 0, 1).sqrt().masked_fill(squares == 0, 0) * scale


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, fault):
        scale = (widen(x).square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        ctx.fault = fault
        return (x * scale * weight).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, upstream):
        x, weight, scale = ctx.saved_tensors
        unit, weighted = x * scale, widen(upstream) * weight
        of_x = scale * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
        of_weight = (upstream * unit).flatten(0, -2).sum(0)
        if ctx.fault == "narrow_weight_gradient":
            of_weight = of_weight.to(x.dtype)
        return of_x.to(x.dtype), of_weight.to(weight.dtype), None


def rms_norm(x, weight, *, fault=None):
    return RmsNorm.apply(x, weight, fault)


def trusted_rms_norm(x, weight):
    return (F.rms_norm(widen(x), x.shape[-1:], eps=1e-6) * weight).to(x.dtype)


class NormLayer(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.weight = norm, nn.Parameter(torch.linspace(0.5, 1.5, 128))

    def forward(self, x):
        return self.norm(x, self.weight)


def quarter_turn(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def trusted_rotary(q, k, cos, sin):
    return q * cos + quarter_turn(q) * sin, k * cos + quarter_turn(k) * sin


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, cos, sin, fault):
        ctx.save_for_backward(cos, sin)
        ctx.fault = fault
        return trusted_rotary(q, k, cos, sin)

    @staticmethod
    def backward(ctx, of_q, of_k):
        cos, sin = ctx.saved_tensors
        sign = 1 if ctx.fault else -1
        of_q, of_k = (
            of_q * cos - quarter_turn(of_q * sin),
            of_k * cos + sign * quarter_turn(of_k * sin),
        )
        return of_q, of_k, None, None, None


def rotary(q, k, cos, sin, *, fault=None):
    return Rotary.apply(q, k, cos, sin, fault)


def rotary_inputs():
    """Only q and k are marked as needing a gradient."""
    angle = torch.randn(16, 16).repeat(1, 2)
    q, k = (torch.randn(2, 4, 16, 32, requires_grad=True) for _ in range(2))
    return {"q": q, "k": k, "cos": angle.cos(), "sin": angle.sin()}


def loss_and_metrics(x, mask, beta=0.1, *, fault=None):
    entropy = (x.softmax(-1) * -x.log_softmax(-1)).sum(-1)
    mean = (entropy * mask).sum() / mask.sum()
    return beta * mean, {"entropy": (entropy.mean() if fault else mean).detach()}


class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        ctx.kept, ctx.fault = F.dropout(torch.ones_like(x), 0.1) != 0, fault
        return x * ctx.kept / 0.9

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.kept / (1 if ctx.fault else 0.9), None


def dropout(x, *, fault=None):
    return Dropout.apply(x, fault)


CASES = {
    **{
        fault: pair(silu, fault, lambda x: F.silu(x), activations)
        for fault in ("strided_upstream", "strided_input", "overwrites_upstream")
    },
    **{
        fault: pair(cross_entropy, fault, trusted_cross_entropy, batch)
        for fault in ("backward_twice", "counts_ignored")
    },
    "float32_loss_of_half_logits": pair(
        cross_entropy, "ignores_upstream", trusted_cross_entropy, partial(batch, torch.bfloat16)
    ),
    "padded_lanes": pair(
        layer_norm, "padded_lanes", lambda x: F.layer_norm(x, x.shape[-1:]), activations
    ),
    "nan_gradient_at_zero": Case(
        lambda x: x.square().sum(-1).sqrt(), safe_length, length, activations
    ),
    "overflow": Case(
        lambda x: x.exp().log1p(), lambda x: -F.logsigmoid(-x), lambda x: F.softplus(x), activations
    ),
    "mixed_precision": pair(
        rms_norm,
        "narrow_weight_gradient",
        trusted_rms_norm,
        lambda: {"x": torch.randn(64, 128).bfloat16(), "weight": torch.rand(128) + 0.5},
    ),
    "module": Case(
        NormLayer(lambda x, weight: rms_norm(x, weight.detach() + 0 * weight)),
        NormLayer(rms_norm),
        NormLayer(trusted_rms_norm),
        activations,
    ),
    "two_results": pair(rotary, "sign", trusted_rotary, rotary_inputs),
    "dict_of_metrics": pair(
        loss_and_metrics,
        "unmasked_metric",
        loss_and_metrics,
        lambda: {**activations(), "mask": torch.arange(64) % 3 > 0, "beta": 0.05},
    ),
    "in_place": pair(silu_, "saves_output", lambda x: F.silu(x, inplace=True), activations),
    "random": pair(dropout, "unscaled_gradient", lambda x: F.dropout(x, 0.1), activations),
    "backward_raises": Case(silu_whose_backward_raises, silu, None, activations),
}
