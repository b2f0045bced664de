"""torch's functions and layers against themselves, and its decompositions against its kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, randn
from torch._decomp import decomposition_table
from torch.nn import functional

from studies.functions.pairs import Pair

aten = torch.ops.aten


def _shaped(*shapes: tuple[int, ...]) -> Callable[[], list[Any]]:
    return lambda: [randn(shape) for shape in shapes]


_MATRIX, _TWO = _shaped((32, 48)), _shaped((32, 48), (32, 48))
_IMAGES, _SEQUENCES = _shaped((4, 6, 9, 10)), _shaped((5, 3, 16))


def _labelled() -> list[Any]:
    return [randn(32, 48), torch.randint(48, (32,))]


def _with_targets() -> list[Any]:
    return [randn(32, 48, requires_grad=True), torch.rand(32, 48)]


def _probabilities() -> list[Any]:
    return [(0.05 + 0.9 * torch.rand(32, 48)).requires_grad_(), torch.rand(32, 48)]


def _normed(*shape: int, width: int) -> Callable[[], list[Any]]:
    return lambda: [randn(shape), torch.rand(width) + 0.5, randn(width)]


def themselves() -> dict[str, Pair]:
    torch.manual_seed(0)
    unary = "silu gelu relu softplus mish logsigmoid hardswish normalize glu dropout"
    functions: dict[str, tuple[Any, Any]] = {
        **{name: (getattr(functional, name), _MATRIX) for name in unary.split()},
        "softmax": (partial(functional.softmax, dim=-1), _MATRIX),
        "log_softmax": (partial(functional.log_softmax, dim=-1), _MATRIX),
        "logsumexp": (partial(torch.logsumexp, dim=-1), _MATRIX),
        "cumsum": (partial(torch.cumsum, dim=-1), _MATRIX),
        "topk": (partial(torch.topk, k=5), _MATRIX),
        "sort": (torch.sort, _MATRIX),
        "max": (partial(torch.max, dim=-1), _MATRIX),
        "var_mean": (partial(torch.var_mean, dim=-1), _MATRIX),
        "vector_norm": (partial(torch.linalg.vector_norm, dim=-1), _MATRIX),
        "gumbel_softmax": (functional.gumbel_softmax, _MATRIX),
        "cross_entropy": (functional.cross_entropy, _labelled),
        "mse_loss": (functional.mse_loss, _TWO),
        "cosine_similarity": (functional.cosine_similarity, _TWO),
        "binary_cross_entropy_with_logits": (
            functional.binary_cross_entropy_with_logits,
            _with_targets,
        ),
        "kl_div": (
            partial(functional.kl_div, reduction="batchmean"),
            lambda: [randn(32, 48).log_softmax(-1), randn(32, 48).softmax(-1)],
        ),
        "linear": (functional.linear, _shaped((32, 48), (24, 48), (24,))),
        "attention": (functional.scaled_dot_product_attention, _shaped(*[(2, 3, 10, 8)] * 3)),
        "max_pool2d": (partial(functional.max_pool2d, kernel_size=2), _IMAGES),
        "interpolate": (partial(functional.interpolate, scale_factor=2, mode="bilinear"), _IMAGES),
        "Linear": (nn.Linear(48, 24), _MATRIX),
        "LayerNorm": (nn.LayerNorm(48), _MATRIX),
        "RMSNorm": (nn.RMSNorm(48), _MATRIX),
        "BatchNorm1d": (nn.BatchNorm1d(48), _MATRIX),
        "GroupNorm": (nn.GroupNorm(2, 6), _IMAGES),
        "PReLU": (nn.PReLU(), _MATRIX),
        "Embedding": (nn.Embedding(50, 8), lambda: [torch.randint(50, (4, 12))]),
        "Conv2d": (nn.Conv2d(6, 5, 3), _IMAGES),
        "Conv2d, BatchNorm2d": (nn.Sequential(nn.Conv2d(6, 5, 3), nn.BatchNorm2d(5)), _IMAGES),
        "GRU": (nn.GRU(16, 8), _SEQUENCES),
        "LSTM": (nn.LSTM(16, 8), _SEQUENCES),
        "MultiheadAttention": (nn.MultiheadAttention(16, 2), _shaped(*[(5, 3, 16)] * 3)),
        "TransformerEncoderLayer": (nn.TransformerEncoderLayer(16, 2, 32), _SEQUENCES),
    }
    return {name: Pair(f, f, inputs) for name, (f, inputs) in functions.items()}


def _decomposed(operation: Any, inputs: Any, call: Callable[..., Any] | None = None) -> Pair:
    def through(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given: function(*given) if call is None else call(function, *given)

    return Pair(through(decomposition_table[operation]), through(operation), inputs)


def _first(results: tuple[Tensor, ...]) -> Tensor:
    return results[0]


def decompositions() -> dict[str, Pair]:
    unary = (
        "silu gelu mish softplus elu celu selu hardswish hardsigmoid hardtanh leaky_relu relu "
        "sigmoid tanh hardshrink softshrink sinc glu rad2deg frac nan_to_num tril"
    )
    found = {name: _decomposed(getattr(aten, name).default, _MATRIX) for name in unary.split()}
    for name in ("mse_loss", "smooth_l1_loss", "huber_loss", "logaddexp", "logaddexp2", "dist"):
        found[name] = _decomposed(getattr(aten, name).default, _TWO)
    calls: dict[Any, tuple[Any, Any]] = {
        aten._softmax.default: (_MATRIX, lambda f, x: f(x, -1, False)),
        aten._log_softmax.default: (_MATRIX, lambda f, x: f(x, -1, False)),
        aten.logsumexp.default: (_MATRIX, lambda f, x: f(x, [-1])),
        aten.log_sigmoid_forward.default: (_MATRIX, lambda f, x: _first(f(x))),
        aten.threshold.default: (_MATRIX, lambda f, x: f(x, 0.5, -1.0)),
        aten.linalg_vector_norm.default: (_MATRIX, lambda f, x: f(x, 2, [-1])),
        aten.renorm.default: (_MATRIX, lambda f, x: f(x, 2, 0, 1.0)),
        aten.roll.default: (_MATRIX, lambda f, x: f(x, [3], [1])),
        aten.logit.default: (lambda: _probabilities()[:1], None),
        aten.lerp.Scalar: (_TWO, lambda f, x, y: f(x, y, 0.3)),
        aten.addcmul.default: (_shaped(*[(32, 48)] * 3), None),
        aten.addmm.default: (_shaped((24,), (32, 48), (48, 24)), None),
        aten.mv.default: (_shaped((32, 48), (48,)), None),
        aten.linalg_cross.default: (_shaped((32, 3), (32, 3)), None),
        aten.soft_margin_loss.default: (lambda: [*_with_targets()[:1], randn(32, 48).sign()], None),
        aten.binary_cross_entropy.default: (_probabilities, None),
        aten.binary_cross_entropy_with_logits.default: (_with_targets, None),
        aten.nll_loss_forward.default: (_labelled, lambda f, x, y: _first(f(x, y, None, 1, -100))),
        aten.multi_margin_loss.default: (_labelled, None),
        aten.native_layer_norm.default: (
            _normed(32, 48, width=48),
            lambda f, x, w, b: _first(f(x, w.shape, w, b, 1e-5)),
        ),
        aten.native_batch_norm.default: (
            _normed(32, 48, width=48),
            lambda f, x, w, b: _first(f(x, w, b, None, None, True, 0.1, 1e-5)),
        ),
        aten.upsample_bilinear2d.default: (_IMAGES, lambda f, x: f(x, [13, 17], False)),
        aten.reflection_pad2d.default: (_IMAGES, lambda f, x: f(x, [1, 2, 2, 1])),
        aten._adaptive_avg_pool2d.default: (_IMAGES, lambda f, x: f(x, [4, 3])),
    }
    return found | {str(op).split(".")[1]: _decomposed(op, *how) for op, how in calls.items()}
