"""A function, the trusted one to hold it against, and what gradgauge makes of them."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradgauge import UsageError, assert_accurate, function_routine
from gradgauge.core.torch_internals import map_tensors


class Pair(NamedTuple):
    subject: Callable[..., Any]
    trusted: Callable[..., Any] | None
    inputs: Callable[[], Any]


def inputs_of(pair: Pair, dtype: torch.dtype | None = None) -> Any:
    torch.manual_seed(0)

    def cast(x: torch.Tensor) -> torch.Tensor:
        narrow = dtype is not None and x.is_floating_point()
        return x.detach().to(dtype).requires_grad_(x.requires_grad) if narrow else x

    return map_tensors(cast, pair.inputs())


def verdict(pair: Pair, dtype: str = "", *, quick: bool = False, **hints: Any) -> tuple[str, str]:
    """Gives "pass", "fail" or "refused", and the message."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            routine = function_routine(pair.subject, inputs_of(pair), against=pair.trusted, **hints)
            assert_accurate(routine, dtype=dtype or (), quick=quick)
        except AssertionError as failure:
            return "fail", str(failure)
        except UsageError as refusal:
            return "refused", str(refusal)
    return "pass", ""
