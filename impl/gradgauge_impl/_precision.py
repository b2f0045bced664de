"""Half types compute in float32 and round once."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from gradgauge_impl._torch_internals import any_autocast_enabled

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(tensor: Tensor) -> Tensor:
    wide = compute_dtype(tensor.dtype)
    return tensor if tensor.dtype == wide else tensor.to(wide)


def as_loss(values: Tensor, dtype: torch.dtype) -> Tensor:
    """In the inputs' dtype, but under autocast no narrower than float32, as torch's losses are."""
    if any_autocast_enabled() and _autocasts(values.device.type):
        dtype = compute_dtype(dtype)
    return values if values.dtype == dtype else values.to(dtype)


def _autocasts(kind: str) -> bool:
    return kind != "meta" and torch.is_autocast_enabled(kind)


def without_autocast(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Autocast would round the operands of every matrix product to a half type."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if any_autocast_enabled():
            tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
            kind = next((tensor.device.type for tensor in tensors), "cpu")
            if _autocasts(kind):
                with torch.autocast(kind, enabled=False):
                    return function(*args, **kwargs)
        return function(*args, **kwargs)

    return call
