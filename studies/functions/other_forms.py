"""Right code in the forms that people write by hand, against torch's own functions.

Each rounds differently from the trusted function, so every one that fails is a false alarm.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, randn
from torch.nn import functional

from studies.functions.pairs import Pair


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _widened(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(x: Tensor, *others: Tensor) -> Tensor:
        rest = (_wide(each) if each.is_floating_point() else each for each in others)
        return function(_wide(x), *rest).to(x.dtype)

    return call


def _tanh_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _softmax(x: Tensor) -> Tensor:
    powers = (x - x.detach().amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centred = _wide(x) - _wide(x).mean(-1, keepdim=True)
    unit = centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    return unit.to(x.dtype) * weight + bias


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.matmul((q @ k.mT * q.shape[-1] ** -0.5).softmax(-1), v)


def _split_product(a: Tensor, b: Tensor) -> Tensor:
    """Each half of the sum is rounded, as where two devices share a product."""
    half = a.shape[-1] // 2
    return a[:, :half] @ b[:half] + a[:, half:] @ b[half:]


def _running_sum(x: Tensor) -> Tensor:
    total = _wide(x).new_zeros(x.shape[:-1])
    for block in _wide(x).split(max(x.shape[-1] // 32, 1), -1):
        total = total + block.sum(-1)
    return total.to(x.dtype)


def _mlp(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return (x @ first).relu() @ second


def _cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return functional.nll_loss(logits.log_softmax(-1), target)


def _rotary(x: Tensor, angle: Tensor) -> Tensor:
    return x * angle.cos() + x.roll(1, -1) * angle.sin()


def _shaped(*shapes: tuple[int, ...]) -> Callable[[], list[Any]]:
    return lambda: [randn(shape) for shape in shapes]


def other_forms() -> dict[str, Pair]:
    matrix, two = _shaped((32, 48)), _shaped((32, 48), (32, 48))
    normed = _shaped((32, 48), (48,), (48,))
    forms: dict[str, tuple[Any, Any, Any]] = {
        "silu": (lambda x: x * x.sigmoid(), functional.silu, matrix),
        "gelu": (lambda x: x * 0.5 * (1 + (x / math.sqrt(2)).erf()), functional.gelu, matrix),
        "tanh gelu": (_tanh_gelu, partial(functional.gelu, approximate="tanh"), matrix),
        "mish": (lambda x: x * functional.softplus(x).tanh(), functional.mish, matrix),
        "selu": (
            lambda x: 1.0507009873554805 * functional.elu(x, 1.6732632423543772),
            functional.selu,
            matrix,
        ),
        "hardswish": (lambda x: x * functional.relu6(x + 3) / 6, functional.hardswish, matrix),
        "softplus": (
            lambda x: -functional.logsigmoid(-x),
            lambda x: x.logaddexp(0 * x.detach()),
            matrix,
        ),
        "swiglu": (
            lambda x, y: functional.silu(x) * y,
            _widened(lambda x, y: x * x.sigmoid() * y),
            two,
        ),
        "softmax": (_softmax, lambda x: x.softmax(-1), matrix),
        "layer norm": (
            _layer_norm,
            lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
            normed,
        ),
        "rms norm": (
            _rms_norm,
            _widened(lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6)),
            _shaped((32, 48), (48,)),
        ),
        "normalize": (
            lambda x: x * x.norm(dim=-1, keepdim=True).clamp_min(1e-12).reciprocal(),
            lambda x: functional.normalize(x, dim=-1),
            matrix,
        ),
        "mean squared error": (lambda x, y: (x - y).square().mean(), functional.mse_loss, two),
        "cross entropy": (
            _cross_entropy,
            _widened(functional.cross_entropy),
            lambda: [randn(32, 48), torch.randint(48, (32,))],
        ),
        "attention": (
            _attention,
            functional.scaled_dot_product_attention,
            _shaped(*[(2, 3, 10, 8)] * 3),
        ),
        "split product": (_split_product, torch.matmul, _shaped((32, 48), (48, 24))),
        "dot": (lambda x, y: (x * y).sum(-1), lambda x, y: torch.einsum("ij,ij->i", x, y), two),
        "running sum": (_running_sum, lambda x: x.sum(-1), matrix),
        "relu network": (_mlp, _widened(_mlp), _shaped((32, 48), (48, 40), (40, 24))),
        "rotary": (_rotary, _widened(_rotary), two),
        "channels last": (
            lambda x, w: functional.conv2d(x.contiguous(memory_format=torch.channels_last), w),
            functional.conv2d,
            _shaped((2, 16, 9, 10), (5, 16, 3, 3)),
        ),
    }
    return {name: Pair(*form) for name, form in forms.items()}
