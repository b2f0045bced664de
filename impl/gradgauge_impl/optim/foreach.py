"""Operations on tensor lists, whose number does not grow with the list."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def each(name: str, tensors: list[Tensor], *others: Any, **options: Any) -> list[Tensor]:
    """Apply the foreach form of a method of Tensor, or to a lone tensor the method itself."""
    if len(tensors) > 1:
        return list(getattr(torch, f"_foreach_{name}")(tensors, *others, **options) or tensors)
    own = (other[0] if isinstance(other, list) else other for other in others)
    return [getattr(tensors[0], name)(*own, **options)]


def copy_as(tensors: Sequence[Tensor], models: Sequence[Tensor]) -> list[Tensor]:
    """Copies of `tensors` with the dtypes of `models`."""
    # There is no foreach form of empty_like; any out-of-place operation allocates the same.
    copies = each("neg", list(models))
    each("copy_", copies, list(tensors))
    return copies


def cast_as(tensors: list[Tensor], models: list[Tensor]) -> list[Tensor]:
    """Like `copy_as`, but the list itself where it already has the dtype."""
    return tensors if tensors[0].dtype == models[0].dtype else copy_as(tensors, models)
