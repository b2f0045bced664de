"""Handing rows of scores to the Triton kernels, in whatever strides they have."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from gradgauge_impl import _triton
from gradgauge_impl._boundary import own_address, strided_operand
from gradgauge_impl._precision import compute_dtype


def forward(
    scores: Tensor, labels: Tensor | None, ignore_index: int, memo: Tensor, values: Tensor
) -> None:
    _launch("forward", scores, labels, ignore_index, _own(memo), _own(values))


def backward(
    scores: Tensor,
    labels: Tensor | None,
    ignore_index: int,
    memo: Tensor,
    upstream: Tensor,
    gradient: Tensor,
) -> None:
    rows, wide = math.prod(scores.shape[:-1]), compute_dtype(scores.dtype)
    memo = strided_operand(memo, scores.device, 3 * rows, wide).contiguous()
    upstream = strided_operand(upstream, scores.device, rows, wide).reshape(-1)
    _launch(
        "backward", scores, labels, ignore_index, memo, upstream, upstream.stride(0), _own(gradient)
    )


def _own(tensor: Tensor) -> Tensor:
    own_address(tensor)
    return tensor


def _launch(
    name: str, scores: Tensor, labels: Tensor | None, ignore_index: int, *others: Any
) -> None:
    module, device = _triton.kernels("information"), scores.device
    scores = _in_three_axes(strided_operand(scores, device, scores.numel()))
    outer, inner, classes = scores.shape
    if labels is not None:
        labels = strided_operand(labels, device, outer * inner).reshape(-1)
        labels = labels if labels.dtype in (torch.int64, torch.int32) else labels.long()
    columns = min(1 << (classes - 1).bit_length(), module.TILE)
    rows = module.TILE // columns
    turns = -(-outer * inner // rows) * (-(-classes // columns) if name == "backward" else 1)
    _triton.launch(
        getattr(module, name), device, turns, scores, outer * inner, classes, inner,
        *scores.stride(), labels, 0 if labels is None else labels.stride(0), ignore_index, *others,
        ROWS=rows, COLUMNS=columns,
    )  # fmt: skip


def _in_three_axes(scores: Tensor) -> Tensor:
    """A view, as of `logits[:, :-1]`. Only leading axes that fall into three groups need a copy."""
    shape, strides = scores.shape[:-1], scores.stride()[:-1]
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    gaps = (b for a, b in itertools.pairwise(axes) if strides[a] != strides[b] * shape[b])
    split = next(gaps, 0)
    return scores.reshape(math.prod(shape[:split]), math.prod(shape[split:]), scores.shape[-1])
