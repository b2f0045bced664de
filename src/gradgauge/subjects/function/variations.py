"""Making the inputs of one variation of an example.

A variation is plain data. A worker finds those that the oracle accepts, and any process can then
make their inputs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from gradgauge.core.call import ALL_DTYPES, DTYPES, Call
from gradgauge.declarations.regimes import STOCK, Regime
from gradgauge.subjects.function.example import Example, Sizes
from gradgauge.subjects.function.integers import Tensors
from gradgauge.subjects.function.options import Place
from gradgauge.subjects.function.recipes import SizedExample

_HALVES, _WIDER = ("float16", "bfloat16"), ("float32", "float64")
Setting = tuple[Place, str, Any]  # An option, and its value as plain data.


class Variation(TypedDict):
    name: str
    sizes: Sizes
    values: NotRequired[str]  # A key of `VALUES`.
    of: NotRequired[Sequence[str]]  # The inputs whose values change.
    label: NotRequired[int]  # In place of the index that is ignored.
    options: NotRequired[Sequence[Setting]]
    calling: NotRequired[dict[str, Any]]  # The arguments of a `Calling`.
    control: NotRequired["Variation"]  # It counts only for code that passes this other one.
    slow: NotRequired[bool]  # Whether `--quick` leaves it out.


def _step(x: Tensor) -> float:
    """Return a power of two near the spread, so that its multiples are exact in every dtype."""
    spread = float(x.nan_to_num(0, 0, 0).std(correction=0)) if x.numel() else 0.0
    return float(2 ** round(math.log2(spread))) if spread else 1.0


def _rows(x: Tensor) -> Tensor:
    """Return a mask of every third row, or of every third element of a vector."""
    shape = x.shape[:-1] if x.dim() > 1 else x.shape
    chosen = (torch.arange(shape.numel()) % 3 == 0).view(shape)
    return chosen.unsqueeze(-1) if x.dim() > 1 else chosen


def _leading(x: Tensor) -> Tensor:
    """Return a mask of the first three quarters of the last axis."""
    return torch.arange(x.shape[-1]) < 3 * x.shape[-1] // 4


def _scattered(x: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(x.shape, generator=generator) < 0.3


def _later(x: Tensor) -> Tensor:
    return torch.arange(x.numel()).view(x.shape) > 0


def _shortened(lengths: Tensor, generator: torch.Generator) -> Tensor:
    """Shorten all lengths but the longest, and the last one to 1."""
    shorter = (lengths * torch.rand(lengths.shape, generator=generator)).ceil().to(lengths.dtype)
    shorter[-1] = lengths[-1].clamp_max(1)
    shorter[lengths.argmax()] = lengths.max()
    return shorter


VALUES = {
    **{name: STOCK[name] for name in ("tiny", "small", "large", "huge", "zeros", "sparse")},
    **{name: STOCK[name] for name in ("heavy_tails", "masked_inf", "masked_1e9", "one_unmasked")},
    "very_large": Regime(lambda x, _: 1e3 * x, dtypes=("float16",), extreme=True),
    "offset": Regime(STOCK["offset"].change, dtypes=_WIDER, extreme=True),
    # A half type has no digits left after an offset of 1e4.
    "small_offset": Regime(lambda x, _: x + 8 * _step(x), dtypes=_HALVES),
    "negative_offset": Regime(lambda x, _: x - 1e4, extreme=True),
    "zero_rows": Regime(lambda x, _: x.masked_fill(_rows(x), 0)),
    "constant_rows": Regime(lambda x, _: x.where(~_rows(x), x[..., :1])),
    "ties": Regime(lambda x, _: (x / _step(x)).round() * _step(x)),
    "masked_run": Regime(lambda x, _: x.masked_fill(_leading(x), -math.inf)),
    "masked_run_1e9": Regime(lambda x, _: x.masked_fill(_leading(x), -1e9)),
    "expanded": Regime(lambda x, _: x[:1].expand_as(x) if x.dim() > 1 else x),
    "ones_and_zeros": Regime(lambda x, _: x.round()),
    "mixed_signs": Regime(lambda x, generator: x.where(~_scattered(x, generator) & _later(x), -x)),
    "above_one": Regime(lambda x, _: 3 * x),
    "short": Regime(_shortened),
    "mask_scattered": Regime(lambda x, generator: (~_scattered(x, generator)).double()),
    "mask_rows_off": Regime(lambda x, _: x.masked_fill(_rows(x), 0)),
    "mask_rows_on": Regime(lambda x, _: x.masked_fill(_rows(x), 1)),
    "mask_run_off": Regime(lambda x, _: x.masked_fill(_leading(x), 0)),
}
IGNORED: dict[str, Callable[[Tensor, torch.Generator], Tensor]] = {
    "ignored_scattered": _scattered,
    "ignored_run": lambda x, _: _leading(x.flatten()).view(x.shape),
    "ignored_tail": lambda x, _: _leading(x).flip(0).expand_as(x),
    "ignored_all": lambda x, _: torch.ones_like(x, dtype=torch.bool),
}
MASKING = ("masked_inf", "masked_1e9", "one_unmasked", "masked_run")
_UNBOUNDED = ("mixed_signs", "above_one")


def make(example: Example, variation: Variation, generator: torch.Generator) -> Call:
    """Return the example's call with the variation's sizes and values."""
    name, paths = variation.get("values", ""), variation.get("of", ())
    if isinstance(example, SizedExample):
        change = (lambda x: VALUES[name].change(x, generator)) if name else None
        return example.call.replacing(example.made(variation["sizes"], generator, change))
    tensors = example.resized(variation["sizes"], generator)
    for path in (path for path in paths if tensors[path].numel()):
        x = tensors[path]
        if name in IGNORED:
            label = variation.get("label", example.ignore_index)
            tensors[path] = x.masked_fill(IGNORED[name](x, generator), label)
        elif name == "equal":
            tensors[path] = tensors[paths[0]]
        elif levels := example.masks.get(path):
            tensors[path] = levels.values(VALUES[name].change(levels.flags(x), generator), x.dtype)
        else:
            new = VALUES[name].change(x.reshape(x.shape or (1,)), generator).reshape(x.shape)
            tensors[path] = _unmask_labels(new, x, example, tensors) if name in MASKING else new
    return example.rebuilt(example.repaired(tensors, paths if name in _UNBOUNDED else ()))


def is_extreme(variation: Variation) -> bool:
    return VALUES.get(variation.get("values", ""), Regime()).extreme


def dtypes_of(variation: Variation, captured: str) -> tuple[str, ...]:
    """Return the dtypes in which a variation can run.

    Its inputs are made in the captured dtype, so there are none if that cannot hold them.
    """
    name = variation.get("values", "")
    dtypes = VALUES[name].dtypes if name in VALUES else tuple(DTYPES)
    if name == "negative_offset" and len(variation["of"]) > 1:
        dtypes = _WIDER  # In a half type, products of such inputs are nothing but rounding.
    dtypes = tuple(ALL_DTYPES) if dtypes == tuple(DTYPES) else dtypes
    return dtypes if captured in dtypes or captured in _WIDER else ()


def _unmask_labels(masked: Tensor, plain: Tensor, example: Example, tensors: Tensors) -> Tensor:
    """Unmask the logit of each row's label, since a masked label has no agreed loss or gradient."""
    for labels in (tensors[path] for path in example.labels):
        if labels.shape == plain.shape[:-1]:
            masked = masked.where(torch.arange(plain.shape[-1]) != labels.unsqueeze(-1), plain)
    return masked
