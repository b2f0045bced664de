"""A differentiable function of each row of scores, computed by a pair of CPU kernels."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradgauge_impl._compiling import opaque
from gradgauge_impl._loading import kernels
from gradgauge_impl._precision import compute_dtype
from gradgauge_impl._torch_internals import is_batched, is_zero_tensor

# An element costs a kernel about as much as streaming this many.
_WORK_PER_SCORE = 4


class RowKernels(NamedTuple):
    module: str  # In `kernels`, with `forward`, `backward` and `scratch_size`.
    value_shape: list[int]  # For each row.
    memo_size: int  # The float64 numbers that the forward pass leaves for each row.
    labels_name: str = ""


def fused_rows(
    pair: RowKernels,
    portable: Callable[[Tensor], Tensor],
    scores: Tensor,
    labels: Tensor | None = None,
    options: tuple[float, ...] = (),
) -> Tensor:
    """The values, in the compute dtype. Higher derivatives come from `portable(scores)`."""
    if not (scores.requires_grad and torch.is_grad_enabled()):
        return _rows_forward(scores.detach(), labels, list(options), *pair)[0]
    values: Tensor = _Rows.apply(scores, labels, options, pair, portable)  # type: ignore[no-untyped-call]
    return values


def dense(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous()


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, labels: Any, options: Any, pair: RowKernels, portable: Any
    ) -> Tensor:
        values, memo = _rows_forward(scores, labels, list(options), *pair)
        ctx.save_for_backward(scores, labels, memo)
        ctx.options, ctx.module, ctx.portable = options, pair.module, portable
        return values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None, None]:
        scores, labels, memo = ctx.saved_tensors
        again = torch.is_grad_enabled()
        if torch.compiler.is_compiling() or not (again or is_batched(upstream)):
            gradient = _rows_backward(scores, labels, list(ctx.options), ctx.module, memo, upstream)
        else:
            with torch.enable_grad():
                alias = scores.view_as(scores)  # Or the hooks on the scores would run twice.
                values = ctx.portable(alias)
            (gradient,) = torch.autograd.grad(values, alias, upstream, create_graph=again)
        return gradient, None, None, None, None


def _empty_results(
    scores: Tensor,
    _labels: Any,
    _options: Any,
    _module: str,
    shape: list[int],
    memo: int,
    _name: str,
) -> tuple[Tensor, Tensor]:
    rows = scores.shape[:-1]
    values = scores.new_empty((*rows, *shape), dtype=compute_dtype(scores.dtype))
    return values, scores.new_empty((*rows, memo), dtype=torch.float64)


@opaque(_empty_results)
def _rows_forward(
    scores: Tensor,
    labels: Tensor | None,
    options: list[float],
    module: str,
    value_shape: list[int],
    memo_size: int,
    labels_name: str,
) -> tuple[Tensor, Tensor]:
    values, memo = _empty_results(scores, labels, options, module, value_shape, memo_size, "")
    _launch(module, "forward", scores, labels, labels_name, options, memo, values)
    return values, memo


@opaque(lambda scores, *_: scores.new_empty(scores.shape))
def _rows_backward(
    scores: Tensor,
    labels: Tensor | None,
    options: list[float],
    module: str,
    memo: Tensor,
    upstream: Tensor,
) -> Tensor:
    weights = upstream.clone() if is_zero_tensor(upstream) else dense(upstream)
    gradient = scores.new_empty(scores.shape)
    _launch(module, "backward", scores, labels, "labels", options, dense(memo), weights, gradient)
    return gradient


def _launch(
    module: str,
    direction: str,
    scores: Tensor,
    labels: Tensor | None,
    labels_name: str,
    options: list[float],
    *others: Tensor,
) -> None:
    scores, rows, classes = dense(scores), math.prod(scores.shape[:-1]), scores.shape[-1]
    if labels is not None:
        labels = dense(labels.long())
        if not kernels("selection").all_within(labels.data_ptr(), rows, classes):
            raise ValueError(f"{labels_name} must lie in [0, {classes - 1}]")
    shares = kernels("threads").count_shares(_WORK_PER_SCORE * rows * classes)
    size = shares * kernels(module).scratch_size(options)
    scratch = scores.new_empty(size, dtype=torch.float64) if size else scores
    getattr(kernels(module), direction)(
        shares,
        kernels("elements").PROTOTYPES[scores.dtype],
        rows,
        classes,
        scores.data_ptr(),
        0 if labels is None else labels.data_ptr(),
        np.array(options, np.float64),
        scratch.data_ptr(),
        *map(Tensor.data_ptr, others),
    )
