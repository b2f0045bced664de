"""The smallest fault in an RMSNorm that gradgauge finds, beside `torch.testing.assert_close`."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from gradgauge import assert_accurate, function_routine
from gradgauge.numerics.formats import last_place, name_of

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# A whole verification has these cases and many more, so it finds at least what they do.
_CASES = ("captured", "ordinary", "many_rows")
_SMALLEST, _LARGEST, _RESOLUTION = 1e-8, 1e3, 1.05


def _last(y: Tensor, count: int) -> Tensor:
    return y * (torch.arange(y.numel()) >= y.numel() - count).view(y.shape)


# Each gives the error of size 1 for a right result and the dtype that it is stored in.
FAULTS: dict[str, Callable[[Tensor, torch.dtype], Tensor]] = {
    "one element": lambda y, _: _last(y, 1),
    "one row": lambda y, _: _last(y, y.shape[-1]),
    "gain": lambda y, _: y,
    "drift": lambda y, dtype: -y.sign() * last_place(y, dtype),
}


def _wide_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return functional.rms_norm(x.to(wide), weight.shape, weight.to(wide), 1e-6)


def trusted(x: Tensor, weight: Tensor) -> Tensor:
    return _wide_norm(x, weight).to(x.dtype)


@dataclass
class Faulty:
    """The fault comes in before the last rounding, and leaves the gradients alone."""

    kind: str
    size: float = 0.0

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        y = _wide_norm(x, weight).double()
        return (y + self.size * FAULTS[self.kind](y.detach(), x.dtype)).to(x.dtype)


def example(dtype: torch.dtype) -> list[Tensor]:
    torch.manual_seed(0)
    return [torch.randn(64, 1024).to(dtype), (torch.rand(1024) + 0.5).to(dtype)]


def _smallest(subject: Faulty, test: Callable[[], object]) -> float:
    passing, failing = _SMALLEST, _LARGEST
    while failing / passing > _RESOLUTION:
        subject.size = math.sqrt(passing * failing)
        try:
            test()
            passing = subject.size
        except AssertionError:
            failing = subject.size
    return failing


def _assert_close(subject: Faulty, inputs: list[Tensor]) -> None:
    torch.testing.assert_close(subject(*inputs), trusted(*inputs))


def print_table() -> bool:
    """Return whether gradgauge was at least as sharp in every cell."""
    warnings.filterwarnings("ignore", "unchecked")
    sharper = True
    for dtype in DTYPES:
        for kind in FAULTS:
            subject, inputs = Faulty(kind), example(dtype)
            routine = function_routine(subject, inputs, against=trusted, skip="second derivative")
            theirs = _smallest(subject, partial(_assert_close, subject, inputs))
            ours = _smallest(subject, partial(assert_accurate, routine, workload=_CASES))
            scale, unit = (1, " last places") if kind == "drift" else (100, "%")
            sizes = f"{scale * ours:.2g}{unit} | {scale * theirs:.2g}{unit}"
            print(f"| {name_of(dtype)} | {kind} | {sizes} | {theirs / ours:.2g}x |", flush=True)
            sharper &= ours <= theirs
    return sharper
