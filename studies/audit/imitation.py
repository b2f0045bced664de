"""Makes the stand-in dispatch as an Ascend 910B does, and gives the CPU CUDA's attention operators.

Only the operators and their conventions are a card's. The arithmetic is the CPU's, in float32, and
the backward passes come from autograd, so none of it shares code with the oracles.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_aten = torch.ops.aten
_ATTENTION = (
    "int head_num, str input_layout, {star}Tensor? pse=None, Tensor? atten_mask=None, "
    "float {scale}=1., float keep_prob=1., int pre_tockens=2147483647, "
    "int next_tockens=2147483647, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, "
    "int sparse_mode=0"
)
_SCHEMAS = (
    "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
    "npu_swiglu(Tensor self, int dim=-1) -> Tensor",
    "npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
    "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half') -> Tensor",
    "npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2, "
    "str rotary_mode='half') -> (Tensor, Tensor, Tensor)",
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, "
    f"{_ATTENTION.format(star='', scale='scale')}) -> (Tensor, Tensor)",
    "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, "
    f"{_ATTENTION.format(star='*, ', scale='scale_value')}) -> (Tensor, Tensor, Tensor)",
)
# `gains` multiplies the first result of an operator, by its name, to plant a fault.
card = SimpleNamespace(gains={}, libraries=[], generator=torch.Generator().manual_seed(7))
# Autograd does not record within a kernel, but does on this thread, which an audit ignores.
_thread = ThreadPoolExecutor(1, "gradgauge")


def _kernel(name: str, compute: Callable[..., Any]) -> Callable[..., Any]:
    def widened(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        return x.cpu().float() if x.is_floating_point() else x.cpu()

    def run(*args: Any, **kwargs: Any) -> Any:
        like, wide = args[0], list(map(widened, args))
        keywords = {key: widened(x) for key, x in kwargs.items()}
        found = _thread.submit(lambda: compute(*wide, **keywords)).result()
        first, *others = found if isinstance(found, tuple) else [found]
        results = [first if first is None else first * card.gains.get(name, 1), *others]
        results = [x.detach().to(like.device) if isinstance(x, Tensor) else x for x in results]
        narrow = len(results) if "backward" in name or "grad" in name else 1
        results[:narrow] = [x if x is None else x.to(like.dtype) for x in results[:narrow]]
        return tuple(results) if isinstance(found, tuple) else results[0]

    return run


def _gradients(forward: Callable[..., Any], upstream: Tensor, *inputs: Tensor) -> tuple[Any, ...]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(forward(*leaves), leaves, upstream)


def _rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    rstd = 1 / (x.pow(2).mean(-1, keepdim=True) + epsilon).sqrt()
    return functional.rms_norm(x, gamma.shape, gamma, epsilon), rstd


def _rms_norm_backward(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Any, ...]:
    epsilon = rstd.double() ** -2 - x.double().pow(2).mean(-1, keepdim=True)

    def forward(x: Tensor, gamma: Tensor) -> Tensor:
        return x / (x.pow(2).mean(-1, keepdim=True) + epsilon.float()).sqrt() * gamma

    return _gradients(forward, dy, x, gamma)


def _swiglu(x: Tensor, dim: int = -1) -> Tensor:
    return functional.silu(x.chunk(2, dim)[0]) * x.chunk(2, dim)[1]


def _rotary(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    pairs = x.unflatten(-1, (2, -1) if mode == "half" else (-1, 2))
    first, second = pairs.unbind(axis := -2 if mode == "half" else -1)
    return x * cos + torch.stack([-second, first], axis).flatten(-2) * sin


def _attention(
    q: Tensor, k: Tensor, v: Tensor, heads: int, layout: str, *args: Any, **named: Any
) -> Tensor:
    names = ["pse", "atten_mask", "scale", "keep_prob", "pre", "next", "actual_seq_qlen"]
    given = dict(zip([*names, "actual_seq_kvlen", "sparse_mode"], args, strict=False)) | named
    if layout == "BSH":
        parts = (x.unflatten(-1, (-1, q.shape[-1] // heads)) for x in (q, k, v))
        return _attention(*parts, heads, "BSND", **given).flatten(-2)
    if layout == "BSND":
        parts = (x.transpose(1, 2) for x in (q, k, v))
        return _attention(*parts, heads, "BNSD", **given).transpose(1, 2)
    if layout == "TND":
        pieces = zip(
            *(x.tensor_split(given["actual_seq_qlen"][:-1]) for x in (q, k, v)), strict=True
        )
        return torch.cat(
            [_attention(a[None], b[None], c[None], heads, "BSND", **given)[0] for a, b, c in pieces]
        )
    mask, causal = given.get("atten_mask"), given.get("sparse_mode") == 2
    mask = None if causal or mask is None else ~mask
    scale = given.get("scale", given.get("scale_value", 1.0))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return functional.scaled_dot_product_attention(
            q, k, v, mask, 0, causal, scale=scale, enable_gqa=True
        )


def _batch_norm(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    output, mean, _ = _aten.native_batch_norm(x, *args)
    return output, mean, x.var([0, *range(2, x.dim())], correction=0)


def _on_views(name: str, compute: Callable[..., Any]) -> Callable[..., Any]:
    """Return a kernel that may write to its arguments."""
    from gradgauge.devices.standin_backend import _each, _on_device, _on_host

    def run(*args: Any, **kwargs: Any) -> Any:
        def host(x: Any) -> Any:
            return _on_host(x) if isinstance(x, Tensor) and not x.is_cpu else x

        found = compute(*_each(host, args), **{key: _each(host, x) for key, x in kwargs.items()})
        if isinstance(found, tuple):
            found = (found[0] * card.gains.get(name, 1), *found[1:])
        return _each(lambda x: _on_device(x) if isinstance(x, Tensor) else x, found)

    return run


def fused_adamw(
    weights: Any, grads: Any, means: Any, squares: Any, _: Any, steps: Any, **given: Any
) -> None:
    """Every number is held in float32, as in CUDA's kernel and Ascend's."""
    if given.get("found_inf") is not None and given["found_inf"].item():
        return
    rate, first, second, decay, eps = (
        torch.tensor(given[name]) for name in ("lr", "beta1", "beta2", "weight_decay", "eps")
    )
    for weight, gradient, mean, square, step in zip(
        weights, grads, means, squares, steps, strict=True
    ):
        if given.get("grad_scale") is not None:
            gradient.div_(given["grad_scale"])
        wide = gradient.float()
        mean.copy_(new_mean := first * mean.float() + (1 - first) * wide)
        square.copy_(new_square := second * square.float() + (1 - second) * wide * wide)
        size = new_square.sqrt() / (1 - second**step).sqrt() + eps
        update = rate * decay * weight.float() + rate / (1 - first**step) * new_mean / size
        weight.copy_(weight.float() - update * card.gains.get("_fused_adamw_", 1))


def _max_pool(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    values, indices = _aten.max_pool2d_with_indices(x, *args)
    return values, indices.int().contiguous().view(torch.int8)


def _max_pool_backward(upstream: Tensor, x: Tensor, *args: Any) -> Any:
    indices = args[-1].view(torch.int32).long()
    return _aten.max_pool2d_with_indices_backward(upstream, x, *args[:-1], indices)


def _matmul_backward(upstream: Tensor, x: Tensor, other: Tensor, mask: Any) -> tuple[Any, ...]:
    """It leaves the sum over a broadcast batch to autograd."""
    if x.dim() > 2 and other.dim() > 2:
        found = upstream @ other.mT, x.mT @ upstream
    else:
        found = _gradients(torch.matmul, upstream, x, other)
    return tuple(each if wanted else None for each, wanted in zip(found, mask, strict=True))


def _dropout(x: Tensor, p: float) -> Tensor:
    return torch.empty_like(x).bernoulli_(p, generator=card.generator)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    return tuple(each if ordered else each.flip(dim) for each in x.topk(k, dim, largest))


def _sdpa(
    q: Any, k: Any, v: Any, mask: Any = None, p: float = 0, causal: bool = False, **given: Any
) -> Any:
    hidden = torch.ones(64, 64, dtype=torch.bool, device=q.device).triu(1) if causal else None
    hidden = hidden if mask is None else mask.logical_not()
    scale = given.get("scale") or 1 / math.sqrt(q.shape[-1])
    options = {"atten_mask": hidden, "scale": scale, "keep_prob": 1 - p, "sparse_mode": 2 * causal}
    return torch.ops.npu.npu_fusion_attention(q, k, v, q.shape[1], "BNSD", **options)[0]


def imitate_ascend() -> None:
    """Install the operators on the stand-in, which must be open. They stay in this process."""
    own, aten = torch.library.Library("npu", "DEF"), torch.library.Library("aten", "IMPL")
    card.libraries += [own, aten]
    for schema in _SCHEMAS:
        own.define(schema)
    kernels: dict[str, Callable[..., Any]] = {
        "npu_rms_norm": _rms_norm,
        "npu_rms_norm_backward": _rms_norm_backward,
        "npu_swiglu": _swiglu,
        "npu_swiglu_backward": lambda g, x, dim=-1: _gradients(lambda x: _swiglu(x, dim), g, x)[0],
        "npu_rotary_mul": _rotary,
        "npu_rotary_mul_backward": lambda g, x, cos, sin, *mode: _gradients(
            lambda *inputs: _rotary(*inputs, *mode), g, x, cos, sin
        ),
        "npu_fusion_attention": lambda *args: (_attention(*args), torch.zeros(8)),
        "npu_fusion_attention_grad": lambda q, k, v, g, *args, **named: _gradients(
            lambda *inputs: _attention(*inputs, *args, **named), g, q, k, v
        ),
    }
    for name, compute in kernels.items():
        own.impl(name, _kernel(name, compute), "PrivateUse1")
    _register_derivatives(own)
    of_torch: dict[str, Callable[..., Any]] = {
        "matmul": torch.matmul,
        "matmul_backward": _matmul_backward,
        "max_pool2d_with_indices": _max_pool,
        "max_pool2d_with_indices_backward": _max_pool_backward,
    }
    for name, compute in of_torch.items():
        aten.impl(name, _kernel(name, compute), "PrivateUse1", allow_override=True)
    of_torch = {
        "native_batch_norm": _batch_norm,
        "native_batch_norm_backward": lambda *args: _aten.native_batch_norm_backward(
            *args[:6], (args[6] + args[8]).rsqrt(), *args[7:]
        ),
        "native_layer_norm": _aten.native_layer_norm,  # Or torch would use the batch norm.
        "_fused_adamw_": fused_adamw,
        "topk": _topk,
    }
    for name, compute in of_torch.items():
        aten.impl(name, _on_views(name, compute), "PrivateUse1", allow_override=True)
    aten.impl("bernoulli_.float", lambda x, p=0.5: x.copy_(_dropout(x.cpu(), p)), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl("scaled_dot_product_attention", _sdpa, key)
        aten.impl("linear", lambda x, w, b=None: x @ w.T if b is None else x @ w.T + b, key)


def _register_derivatives(library: torch.library.Library) -> None:
    """A card's are in C++. These hide from the audit's check of Functions in the same way."""
    npu = torch.ops.npu

    def of_attention(g: Tensor, _: Any, q: Any, k: Any, v: Any, *args: Any) -> Any:
        names = "pse atten_mask scale_value keep_prob pre_tockens next_tockens actual_seq_qlen"
        named = dict(
            zip([*names.split(), "actual_seq_kvlen", "sparse_mode"], args[2:], strict=False)
        )
        return npu.npu_fusion_attention_grad(q, k, v, g, *args[:2], **named)

    backwards: dict[str, Callable[..., Any]] = {
        "npu_rms_norm": lambda g, out, x, gamma, *_: npu.npu_rms_norm_backward(g, x, gamma, out[1]),
        "npu_swiglu": lambda g, _, *args: [npu.npu_swiglu_backward(g, *args)],
        "npu_rotary_mul": lambda g, _, *args: npu.npu_rotary_mul_backward(g, *args),
        "npu_fusion_attention": of_attention,
    }
    for name, backward in backwards.items():
        library.impl(name, _differentiable(getattr(npu, name), backward), "AutogradPrivateUse1")


def _differentiable(operator: Any, of_inputs: Callable[..., Any]) -> Callable[..., Any]:
    class Native(torch.autograd.Function):
        __module__ = "torch.ops"

        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                found = operator(*args)
            ctx.args, ctx.found = args, [x.detach() for x in found] * isinstance(found, tuple)
            return found

        @staticmethod
        def backward(ctx: Any, *upstream: Any) -> Any:
            found = of_inputs(upstream[0], ctx.found, *ctx.args)
            return *found, *[None] * (len(ctx.args) - len(found))

    return Native.apply


@contextmanager
def cuda_attention() -> Iterator[None]:
    """Give the CPU kernels for the flash, efficient and cuDNN operators, within the block."""
    spare, library = torch.zeros(0), torch.library.Library("aten", "IMPL")

    def attend(*given: Any, scale: Any = None) -> Any:
        q, k, v, bias, causal = given
        return _aten._scaled_dot_product_attention_math(q, k, v, bias, 0, causal, scale=scale)[0]

    def back(g: Tensor, q: Tensor, k: Tensor, v: Tensor, *args: Any, **named: Any) -> Any:
        return _gradients(lambda *inputs: attend(*inputs, *args, **named), g, q, k, v)

    rest = (spare, spare, spare, 0, 0, spare, spare, spare)
    kernels: dict[str, Callable[..., Any]] = {
        "flash_attention": lambda *x, **s: (attend(*x[:3], None, True in x[4:5], **s), *rest),
        "efficient_attention": lambda *x, **s: (attend(*x[:4], True in x[6:7], **s), *rest[:3]),
        "cudnn_attention": lambda *x, **s: (attend(*x[:4], True in x[6:7], **s), *rest),
        "flash_attention_backward": lambda *x, **s: back(*x[:4], None, x[11], **s),
        "efficient_attention_backward": lambda *x, **s: (*back(*x[:5], True in x[11:], **s), None),
        "cudnn_attention_backward": lambda *x, **s: back(*x[:4], x[8], x[14], **s),
    }
    for name, compute in kernels.items():
        library.impl(f"_scaled_dot_product_{name}", _kernel(name, compute), "CPU")
    try:
        yield
    finally:
        library._destroy()
