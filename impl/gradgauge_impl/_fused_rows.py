"""A differentiable function of each row of scores, computed by a pair of kernels."""

import math
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradgauge_impl import _triton_rows
from gradgauge_impl._boundary import check_storage, is_readable, operand, own_address
from gradgauge_impl._compiling import opaque
from gradgauge_impl._loading import kernels
from gradgauge_impl._precision import compute_dtype
from gradgauge_impl._rows import Labels
from gradgauge_impl._torch_internals import is_recording

# An element costs a kernel about as much as streaming this many.
_WORK_PER_SCORE = 4
TRITON = "triton"  # In place of a module, for the Triton kernels of entropy and -log p.


class RowKernels(NamedTuple):
    module: str  # In `kernels`, with `forward`, `backward` and `scratch_size`.
    value_shape: list[int]  # For each row.
    memo_size: int  # The numbers that the forward pass leaves for each row.
    labels_name: str = ""


def fused_rows(
    pair: RowKernels,
    portable: Callable[..., Tensor],
    scores: Tensor,
    labels: Labels | None = None,
    options: tuple[float, ...] = (),
) -> Tensor:
    """The values, in the compute dtype. `portable(scores[, labels])` gives higher derivatives."""
    indices, ignore_index = labels or (None, 0)
    task = _Task(ignore_index, list(options), *pair)
    if not (scores.requires_grad and torch.is_grad_enabled()):
        return _rows_forward(scores.detach(), indices, *task)[0]
    # Aliases of our own keep this pass's values, whatever is later assigned to the user's `.data`.
    scores, indices = scores.view_as(scores), None if indices is None else indices.detach()
    values: Tensor = _Rows.apply(scores, indices, task, portable)  # type: ignore[no-untyped-call]
    return values


class _Task(NamedTuple):
    """All but the tensors, in types that a custom operation accepts."""

    ignore_index: int
    options: list[float]
    module: str
    value_shape: list[int]
    memo_size: int
    labels_name: str


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, labels: Tensor | None, task: _Task, portable: Any
    ) -> Tensor:
        values, ctx.memo = _rows_forward(scores, labels, *task)
        ctx.save_for_backward(scores, labels)
        ctx.task, ctx.portable = task, portable
        if not torch.compiler.is_compiling():
            ctx.given = weakref.ref(scores), scores.shape, scores.dtype
        return values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (scores, labels), memo, task = ctx.saved_tensors, ctx.memo, ctx.task
        if not torch.compiler.is_compiling():
            original, shape, dtype = ctx.given
            unpacked = (
                scores is not original()
            )  # By a saved-tensor hook, which may have rounded it.
            usable = partial(is_readable, kind=memo.device.type)
            if unpacked or torch.is_grad_enabled() or not usable(upstream) or is_recording():
                saved = (scores,) if labels is None else (scores, labels)
                for tensor in saved:
                    check_storage("a tensor that was saved for the backward pass", tensor)
                if scores.shape != shape:
                    raise RuntimeError(f"scores of shape {shape} were unpacked as {scores.shape}")
                scores, readable = scores.to(dtype), all(map(usable, (*saved, upstream)))
                if torch.is_grad_enabled() or not readable or is_recording():
                    given = () if labels is None else (Labels(labels, task.ignore_index),)
                    return _differentiate(ctx.portable, scores, given, upstream), None, None, None
                _, memo = _rows_forward(scores, labels, *task)
        return _rows_backward(scores, labels, memo, upstream, *task), None, None, None


def _differentiate(
    portable: Callable[..., Tensor], scores: Tensor, others: tuple[Any, ...], upstream: Tensor
) -> Tensor:
    with torch.enable_grad():
        alias = scores.view_as(scores) if scores.requires_grad else scores.detach().requires_grad_()
        values = portable(alias, *others)
    return torch.autograd.grad(values, alias, upstream, create_graph=torch.is_grad_enabled())[0]


def _empty_results(scores: Tensor, task: _Task) -> tuple[Tensor, Tensor]:
    *rows, _ = scores.shape
    values = scores.new_empty((*rows, *task.value_shape), dtype=compute_dtype(scores.dtype))
    precise = values.dtype if task.module == TRITON else torch.float64
    return values, scores.new_empty((*rows, task.memo_size), dtype=precise)


@opaque(lambda scores, _labels, *task: _empty_results(scores, _Task(*task)))
def _rows_forward(
    scores: Tensor,
    labels: Tensor | None,
    ignore_index: int,
    options: list[float],
    module: str,
    value_shape: list[int],
    memo_size: int,
    labels_name: str,
) -> tuple[Tensor, Tensor]:
    task = _Task(ignore_index, options, module, value_shape, memo_size, labels_name)
    values, memo = _empty_results(scores, task)
    if module == TRITON:
        _triton_rows.forward(scores, labels, ignore_index, memo, values)
    else:
        _launch(kernels(module).forward, task, scores, labels, *map(own_address, (memo, values)))
    return values, memo


@opaque(lambda scores, *_: scores.new_empty(scores.shape))
def _rows_backward(
    scores: Tensor,
    labels: Tensor | None,
    memo: Tensor,
    upstream: Tensor,
    ignore_index: int,
    options: list[float],
    module: str,
    value_shape: list[int],
    memo_size: int,
    labels_name: str,
) -> Tensor:
    task = _Task(ignore_index, options, module, value_shape, memo_size, labels_name)
    gradient, rows = scores.new_empty(scores.shape), math.prod(scores.shape[:-1])
    if module == TRITON:
        _triton_rows.backward(scores, labels, ignore_index, memo, upstream, gradient)
        return gradient
    memo, kept = operand(
        memo, torch.float64, rows * memo_size
    )  # The compiler saves it as any other.
    upstream, weights = operand(
        upstream, compute_dtype(scores.dtype), rows * math.prod(value_shape)
    )
    _launch(kernels(module).backward, task, scores, labels, kept, weights, own_address(gradient))
    return gradient


@lru_cache(64)
def _as_array(*options: float) -> NDArray[np.float64]:
    return np.array(options, np.float64)


def _launch(
    kernel: Callable[..., None], task: _Task, scores: Tensor, labels: Tensor | None, *others: int
) -> None:
    scores, scores_address = operand(scores)
    *leading, classes = scores.shape
    rows, labels_address = math.prod(leading), 0
    if labels is not None:
        if labels.dtype != torch.int64 and not labels.is_floating_point():
            labels = operand(labels)[0].long()
        labels, labels_address = operand(labels, torch.int64, rows)
        if not kernels("selection").all_within(labels_address, rows, classes, task.ignore_index):
            raise ValueError(f"{task.labels_name} must lie in [0, {classes - 1}]")
    shares = kernels("threads").count_shares(_WORK_PER_SCORE * rows * classes)
    size = shares * kernels(task.module).scratch_size(task.options)
    scratch = scores.new_empty(size, dtype=torch.float64) if size else None
    kernel(
        shares,
        kernels("elements").PROTOTYPES[scores.dtype],
        rows,
        classes,
        scores_address,
        labels_address,
        task.ignore_index,
        _as_array(*task.options),
        0 if scratch is None else own_address(scratch),
        *others,
    )
