"""Casts of tensor lists, in a number of operations that does not grow with the list."""

from collections.abc import Sequence

import torch
from torch import Tensor


def copy_as(tensors: Sequence[Tensor], models: Sequence[Tensor]) -> list[Tensor]:
    """Copies of `tensors` with the dtypes of `models`."""
    # There is no foreach form of empty_like; any out-of-place operation allocates the same.
    copies = list(torch._foreach_neg(list(models)))
    torch._foreach_copy_(copies, list(tensors))
    return copies


def cast_as(tensors: list[Tensor], models: list[Tensor]) -> list[Tensor]:
    """Like `copy_as`, but the list itself where it already has the dtype."""
    return tensors if tensors[0].dtype == models[0].dtype else copy_as(tensors, models)
