"""Oracles for Ascend's own operators, and its conventions for torch's.

They follow the schemas and the documentation of torch-npu 2.13, and the source of op-plugin.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from gradgauge.devices.oracles.formula import Formula, Unsupported
from gradgauge.devices.oracles.shared import OF_CARDS
from gradgauge.numerics import attention

_aten = torch.ops.aten
_GIVEN_MASK, _WHOLE_MASK, _FROM_THE_START, _FROM_THE_END, _BAND = range(5)  # The sparse modes.


def _as_bnsd(x: Tensor, layout: str, heads: int) -> Tensor:
    """Return the tensor with the axes batch, head, sequence and depth."""
    if "H" in layout:
        x, layout = x.unflatten(-1, (heads, -1)), layout.replace("H", "ND")
    if layout == "TND":
        x, layout = x[None], "BSND"
    return x.permute(*map(layout.index, "BNSD"))


def _as_given(x: Tensor, layout: str) -> Tensor:
    axes = layout.replace("H", "ND").replace("T", "BS")
    x = x.permute(*map("BNSD".index, axes))
    return x.flatten(-2) if "H" in layout else x[0] if layout == "TND" else x


def _bias(query: Tensor, key: Tensor, scale: float, given: dict[str, Any]) -> Tensor | None:
    """Return what is added to the scores. In the causal modes, the mask is only a template."""
    mode, hidden, (rows, columns) = given["sparse_mode"], given["atten_mask"], _sizes(query, key)
    bias = None if given["pse"] is None else scale * given["pse"]
    if mode > _BAND or (bias is not None and bias.shape[-2] not in (1, rows)):
        raise Unsupported("it has a prefix or a compressed bias, for which there is no oracle")
    if hidden is None:
        return bias
    ahead = torch.arange(columns) - torch.arange(rows)[:, None]
    ahead -= (columns - rows) * (mode in (_FROM_THE_END, _BAND))
    outside = (ahead > given["next_tockens"]) | (-ahead > given["pre_tockens"])
    if mode in (_GIVEN_MASK, _WHOLE_MASK):
        hidden = hidden[..., :rows, :columns].bool()
    else:
        hidden = outside if mode == _BAND else ahead > 0
    masked = query.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)
    return masked if bias is None else bias + masked


def _sizes(query: Tensor, key: Tensor) -> tuple[int, int]:
    return query.shape[-2], key.shape[-2]


def _sequences(tensors: list[Tensor], given: dict[str, Any]) -> Iterator[list[Tensor]]:
    """Yield the query, key, value and upstream gradient of each sequence that is packed in them."""
    layout, heads = given["input_layout"].upper(), given["head_num"]
    if given.get("sink") is not None or layout not in ("BSH", "SBH", "BSND", "BNSD", "TND"):
        raise Unsupported("it has sinks or a layout for which there is no oracle")
    shared = heads * tensors[1].shape[-1] // tensors[0].shape[-1]
    counts = (heads, shared, shared, heads)
    parts = [_as_bnsd(x, layout, count) for x, count in zip(tensors, counts, strict=False)]
    if layout != "TND":
        yield parts
        return
    ends = (pairwise([0, *map(int, given[f"actual_seq_{n}len"])]) for n in ("q", "kv"))
    for rows, columns in zip(*ends, strict=True):
        spans = zip(parts, (rows, columns, columns, rows), strict=False)
        yield from [[x[..., slice(*span), :] for x, span in spans]] * (rows[1] > rows[0])


def fusion_attention(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> tuple[Tensor]:
    scale, results = given["scale"], []
    for q, k, v in _sequences([query, key, value], given):
        results.append(
            attention.attention(q, k, v, attn_mask=_bias(q, k, scale, given), scale=scale)
        )
    return (_as_given(torch.cat(results, -2), given["input_layout"].upper()),)


def fusion_attention_grad(
    query: Tensor, key: Tensor, value: Tensor, dy: Tensor, **given: Any
) -> tuple[Tensor, ...]:
    scale, results, unused = given["scale_value"], [], torch.empty(0)
    for q, k, v, upstream in _sequences([query, key, value, dy], given):
        options: dict[str, Any] = {"attn_mask": _bias(q, k, scale, given), "scale": scale}
        results.append(
            attention.attention_backward(upstream, q, k, v, unused, unused, 0.0, False, **options)
        )
    joined = (torch.cat(parts, -2) for parts in zip(*results, strict=True))
    return tuple(_as_given(x, given["input_layout"].upper()) for x in joined)


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    inverse = (x.square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return x * inverse * gamma, inverse


def rms_norm_backward(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    normal, weighted = x * rstd, dy * gamma
    along = (weighted * normal).mean(list(range(-gamma.dim(), 0)), keepdim=True)
    return (weighted - normal * along) * rstd, (dy * normal).sum_to_size(gamma.shape)


def swiglu(x: Tensor, dim: int) -> Tensor:
    gate, value = x.chunk(2, dim)
    return gate * gate.sigmoid() * value


def swiglu_backward(grad_output: Tensor, x: Tensor, dim: int) -> Tensor:
    gate, value = x.chunk(2, dim)
    opened = gate.sigmoid()
    slope = opened * (1 + gate * (1 - opened))
    return torch.cat([grad_output * value * slope, grad_output * gate * opened], dim)


def _quarter_turn(x: Tensor, mode: str) -> Tensor:
    if mode == "half":
        return torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1)
    if mode == "interleave":
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    raise Unsupported(f"there is no oracle for its mode {mode!r}")


def rotary_mul(
    x: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    return r1 * x + r2 * (_quarter_turn(x, rotary_mode) if rotate is None else x @ rotate)


def rotary_mul_backward(
    grad: Tensor, x: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half"
) -> tuple[Any, ...]:
    """The kernel fills the gradients of the angles only if they are wanted, which it cannot see."""
    return grad * r1 - _quarter_turn(grad * r2, rotary_mode), None, None


def max_pool_backward(
    axes: int, grad_output: Tensor, x: Tensor, indices: Tensor, **given: Any
) -> Any:
    """On a 910B, the indices are a bit mask in a private layout. So they are found anew."""
    name = f"max_pool{axes}d_with_indices"
    if indices.shape != grad_output.shape or indices.itemsize < 4:
        indices = getattr(_aten, name)(x, **given)[1]
    return getattr(_aten, f"{name}_backward")(grad_output, x, **given, indices=indices.long())


def batch_norm_with_the_variance(**given: Any) -> tuple[Tensor, ...]:
    x, (output, mean, inverse) = given["input"], _aten.native_batch_norm(**given)
    variance = x.var([0, *range(2, x.dim())], correction=0)
    return output, mean, variance if given["training"] else inverse


def batch_norm_backward_from_the_variance(**given: Any) -> Any:
    if given["train"]:
        given["save_invstd"] = (given["save_invstd"] + given["eps"]).rsqrt()
    return _aten.native_batch_norm_backward(**given)


def _in_the_tanh_form(name: str, x: Tensor, **given: Any) -> Any:
    upstream = [given["grad_output"]] if "grad_output" in given else []
    return getattr(_aten, name)(*upstream, x, approximate="tanh")


# The stand-in shares these, so that the card's operators can be imitated on it.
OF_THE_OPERATORS = OF_CARDS | {
    "npu.npu_fusion_attention": [Formula(fusion_attention)],
    "npu.npu_fusion_attention_v3": [Formula(fusion_attention)],
    "npu.npu_fusion_attention_grad": [Formula(fusion_attention_grad)],
    "npu.npu_fusion_attention_grad_v3": [Formula(fusion_attention_grad)],
    "npu.npu_rms_norm": [Formula(rms_norm)],
    "npu.npu_rms_norm_backward": [Formula(rms_norm_backward)],
    "npu.npu_swiglu": [Formula(swiglu)],
    "npu.npu_swiglu_backward": [Formula(swiglu_backward)],
    "npu.npu_rotary_mul": [Formula(rotary_mul)],
    "npu.npu_rotary_mul_backward": [Formula(rotary_mul_backward)],
    "npu._npu_dtype_cast": [Formula(lambda x, dtype: x.to(dtype, copy=True))],
    "npu._npu_dtype_cast_backward": [Formula(lambda grad, dtype: grad.to(dtype, copy=True))],
    "aten.max_pool2d_with_indices_backward": [Formula(partial(max_pool_backward, 2))],
    "aten.max_pool3d_with_indices_backward": [Formula(partial(max_pool_backward, 3))],
    "aten.native_batch_norm": [Formula(batch_norm_with_the_variance, convention=True)],
    "aten.native_batch_norm_backward": [
        Formula(batch_norm_backward_from_the_variance, convention=True)
    ],
}
_COMPATIBLE = "TORCH_NPU_USE_COMPATIBLE_IMPL"
_TANH = f"it computes GELU in its tanh form, which is up to 5e-4 off. Set {_COMPATIBLE}=1"
TABLE = OF_THE_OPERATORS | {
    f"aten.{name}": [Formula(partial(_in_the_tanh_form, name), True, _TANH, _COMPATIBLE)]
    for name in ("gelu", "gelu_backward")
}
