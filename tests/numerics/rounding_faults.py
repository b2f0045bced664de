"""Small numerical faults, each beside right code that rounds unlike the trusted code."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F


class Case(NamedTuple):
    wrong: Callable | None
    right: list[Callable]
    trusted: Callable
    inputs: Callable[[], dict]


def widen(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def with_value(y, value):
    """`value` in the forward pass, with the gradient of `y`."""
    return value.detach().to(y.dtype) + (y - y.detach())


def norm(x, weight):
    return F.rms_norm(widen(x), x.shape[-1:], widen(weight), 1e-6).to(x.dtype)


def norm_rounded_twice(x, weight):
    h = widen(x)
    return weight * (h * (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def norm_with_rounded_scale(x, weight):
    """A whole row shares one rounding. On a single row that looks like a gain, and is not one."""
    h = widen(x)
    scale = (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return (h * with_value(scale, scale.to(x.dtype)) * weight).to(x.dtype)


def norm_with_gain(x, weight):
    return (1.005 * norm(widen(x), weight)).to(x.dtype)


def norm_truncated(x, weight):
    y = norm(widen(x), weight)
    if x.dtype == torch.bfloat16:
        y = with_value(y, (y.detach().contiguous().view(torch.int32) & -65536).view(torch.float32))
    return y.to(x.dtype)


def scaled_near_end(y, count, factor):
    """Only in large results, as a fault in the last block of a long launch would."""
    if y.numel() < 50_000:
        return y
    factors = torch.ones(y.numel(), dtype=widen(y).dtype)
    factors[-count:] = factor
    return with_value(y, y * factors.view(y.shape))


def total(x):
    return widen(x).sum(-1).to(x.dtype)


def total_in_blocks(x, narrow=False):
    running = 0
    for block in x.split(-(-x.shape[-1] // 32), -1):
        running = running + widen(block).sum(-1)
        running = running.to(x.dtype) if narrow else running
    return running.to(x.dtype)


def attention(q, k, v):
    """The weights are rounded before the second product, as in fused kernels."""
    weights = (widen(q) @ widen(k).mT * q.shape[-1] ** -0.5).softmax(-1)
    return (with_value(weights, weights.to(q.dtype)) @ widen(v)).to(q.dtype)


def masked(x, keep, gain=1.0):
    return (x * gain).masked_fill(~keep, -1e9)


def float8_product(a, b, scale, *, narrow=False):
    """`a` and `b` are float8, and the result is bfloat16."""
    a, b = (t if t.dtype == torch.float64 else t.float() for t in (a, b))
    return (a @ b * (scale.to(torch.float8_e4m3fn).to(a.dtype) if narrow else scale)).to(
        torch.bfloat16
    )


def rows(dtype, shape=(64, 1024)):
    return lambda: {
        "x": torch.randn(shape).to(dtype),
        "weight": (torch.rand(shape[-1]) + 0.5).to(dtype),
    }


def float8_inputs():
    a, b = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in ((32, 64), (64, 48)))
    return {"a": a, "b": b, "scale": torch.tensor(0.265)}


HALF, SINGLE = rows(torch.bfloat16), rows(torch.float32)
CASES = {
    "gain_of_half_a_percent": Case(
        norm_with_gain, [norm_rounded_twice, norm_with_rounded_scale], norm, HALF
    ),
    "truncation": Case(norm_truncated, [], norm, HALF),
    "last_element_zero": Case(
        lambda x, weight: scaled_near_end(norm(x, weight), 1, 0), [], norm, HALF
    ),
    "eight_elements_10_percent_off": Case(
        lambda x, weight: scaled_near_end(norm(x, weight), 8, 1.1), [], norm, HALF
    ),
    "one_float32_element": Case(
        lambda x, weight: scaled_near_end(norm(x, weight), 1, 1.001),
        [norm_rounded_twice],
        norm,
        SINGLE,
    ),
    "bfloat16_accumulator": Case(
        lambda x: total_in_blocks(x, narrow=True),
        [total_in_blocks, lambda x: x.sum(-1)],
        total,
        lambda: {"x": torch.randn(256, 1024).bfloat16()},
    ),
    "hidden_by_a_mask": Case(
        lambda x, keep: masked(x, keep) + 0.5 * keep * (~keep).any(-1, keepdim=True),
        [lambda x, keep: torch.where(keep, x, -1e9)],
        masked,
        lambda: {"x": torch.randn(32, 64), "keep": torch.rand(32, 64) > 0.3},
    ),
    "float8_scale_rounded": Case(
        lambda a, b, scale: float8_product(a, b, scale, narrow=True),
        [float8_product],
        float8_product,
        float8_inputs,
    ),
    "attention": Case(
        None,
        [attention],
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
        lambda: {name: torch.randn(2, 2, 32, 16).bfloat16() for name in "qkv"},
    ),
}
