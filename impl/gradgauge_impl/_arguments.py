"""Checks on arguments. None reads a tensor's values, so none waits for a device."""

import math
from numbers import Integral

import torch
from torch import Tensor

from gradgauge_impl._boundary import check_storage
from gradgauge_impl._rows import Labels

FLOAT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_floating(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"{name} must be float64, float32, float16 or bfloat16, got {tensor.dtype}"
        )
    check_storage(name, tensor)


def check_class_scores(name: str, tensor: Tensor) -> None:
    check_floating(name, tensor)
    if tensor.dim() == 0 or tensor.shape[-1] == 0:
        raise ValueError(
            f"{name} needs at least one class on its last axis, got shape {tuple(tensor.shape)}"
        )


def check_class_indices(name: str, indices: Tensor, scores: Tensor) -> None:
    if not isinstance(indices, Tensor) or indices.dtype not in _INDEX_DTYPES:
        found = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
        raise ValueError(f"{name} must be a tensor of integer class indices, got {found}")
    if indices.shape != scores.shape[:-1]:
        raise ValueError(
            f"{name} must have shape {tuple(scores.shape[:-1])}, one class for each row, "
            f"got {tuple(indices.shape)}"
        )
    if indices.device != scores.device:
        raise ValueError(f"{name} must be on {scores.device}, got {indices.device}")
    check_storage(name, indices)


def checked_labels(name: str, indices: Tensor, scores: Tensor, ignore_index: int) -> Labels:
    check_class_indices(name, indices, scores)
    check_count("ignore_index", ignore_index, -(2**63), 2**63 - 1)
    return Labels(indices, int(ignore_index))


def check_number(name: str, value: float, low: float = 0, high: float = math.inf) -> None:
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(f"{name} is an option, and gets no gradient; pass a plain number")
    try:
        valid = low <= value <= high and value < math.inf
    except TypeError:
        valid = False
    if not valid:
        raise ValueError(f"{name} must be a finite number in [{low}, {high}], got {value!r}")


def check_count(name: str, value: int, low: int = 0, high: float = math.inf) -> None:
    whole = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
    if not whole or not low <= value <= high:
        raise ValueError(f"{name} must be an integer in [{low}, {high}], got {value!r}")
