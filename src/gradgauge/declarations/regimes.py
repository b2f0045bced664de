"""The stock of hard inputs. A regime turns a routine's ordinary inputs into hard ones.

Matrices have a row for each sample and classes or features on the last axis. An optimizer's
gradient history has a row for each step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gradgauge.core.call import DTYPES

Shape = tuple[int, int]
_BEYOND_FLOAT16 = ("float32", "bfloat16", "float64")


@dataclass(frozen=True)
class Regime:
    change: Callable[[Tensor, torch.Generator], Tensor] = lambda x, _: x
    # Takes the ordinary shape, and the fewest columns that the routine accepts.
    resize: Callable[[Shape, int], Shape] = lambda shape, _: shape
    dtypes: tuple[str, ...] = tuple(DTYPES)
    # A value that `verify --search` may then plant anywhere.
    special: float | None = None
    extreme: bool = False  # Whether few real inputs have such values.


def _scaled(factor: float, dtypes: tuple[str, ...] = tuple(DTYPES)) -> Regime:
    return Regime(lambda x, _: factor * x, dtypes=dtypes, extreme=dtypes == _BEYOND_FLOAT16)


def _masked(value: float, share: float) -> Regime:
    def change(x: Tensor, generator: torch.Generator) -> Tensor:
        lots = torch.rand(x.shape, generator=generator)
        survivor = lots == lots.amax(-1, keepdim=True)
        return x.masked_fill((lots < share) & ~survivor, value)

    return Regime(change, special=value)


def _one_row_masked(x: Tensor, _: torch.Generator) -> Tensor:
    return x.index_fill(0, torch.tensor([0]), -math.inf)


def _peaked(x: Tensor, _: torch.Generator) -> Tensor:
    """One large value ahead of many equal ones, which a running sum loses."""
    peaks = torch.linspace(4, 20, len(x)).unsqueeze(1)
    return torch.cat([peaks, torch.zeros_like(x[:, 1:])], 1)


def _heavy_tails(x: Tensor, generator: torch.Generator) -> Tensor:
    return x * torch.empty(x.shape).cauchy_(generator=generator).clamp(-1e3, 1e3)


def _conditioned(condition: float) -> Regime:
    """Spread the singular values, so that X^T X has about this condition number."""

    def change(x: Tensor, _: torch.Generator) -> Tensor:
        left, values, right = torch.linalg.svd(x, full_matrices=False)
        spread: Tensor = left * torch.logspace(0, math.log10(condition) / 2, len(values)) @ right
        return spread

    return Regime(change)


def _strided(x: Tensor, _: torch.Generator) -> Tensor:
    """The same values, with the axes reversed in memory and gaps between them."""
    strides = [2 * math.prod(x.shape[:axis]) for axis in range(x.dim())]
    return torch.empty_strided(x.shape, strides, dtype=x.dtype).copy_(x)


def _vanishing(x: Tensor, _: torch.Generator) -> Tensor:
    return x * torch.logspace(0, -30, len(x)).unsqueeze(1)


STOCK: dict[str, Regime] = {
    "ordinary": Regime(),
    "tiny": _scaled(1e-20, _BEYOND_FLOAT16),
    "small": _scaled(1e-4),
    "large": _scaled(50),
    "huge": _scaled(1e7, _BEYOND_FLOAT16),
    "offset": Regime(lambda x, _: x + 1e4, extreme=True),
    "log_probabilities": Regime(lambda x, _: (10 * x / x.std()).log_softmax(-1)),
    "masked_inf": _masked(-math.inf, share=0.3),
    "masked_1e9": _masked(-1e9, share=0.3),
    "one_unmasked": _masked(-math.inf, share=1),
    "one_unmasked_1e9": _masked(-1e9, share=1),
    "one_row_masked": Regime(_one_row_masked),
    "ties": Regime(lambda x, _: (x / x.std()).round() * x.std()),
    "zeros": Regime(lambda x, _: torch.zeros_like(x), special=0.0),
    "sparse": Regime(lambda x, generator: x * (torch.rand(x.shape, generator=generator) < 0.1)),
    "peaked": Regime(_peaked),
    "heavy_tails": Regime(_heavy_tails),
    "condition_1e2": _conditioned(0.9e2),
    "condition_1e4": _conditioned(1e4),
    "condition_1e6": _conditioned(1e6),
    "steady": Regime(lambda x, _: x[:1].repeat(len(x), 1)),
    "vanishing": Regime(_vanishing, extreme=True),
    "strided": Regime(_strided),
    "no_rows": Regime(resize=lambda shape, _: (0, shape[1])),
    "one_row": Regime(resize=lambda shape, _: (1, shape[1])),
    "fewest_columns": Regime(resize=lambda shape, fewest: (shape[0], fewest)),
    # Past a power of two, where vectorised loops have a remainder.
    "odd_size": Regime(resize=lambda shape, fewest: (7, max(257, fewest))),
}

SCALES = ("tiny", "small", "large", "huge")
VALUES = ("ties", "zeros", "sparse", "heavy_tails")
LOGITS = (
    "offset",
    "log_probabilities",
    "peaked",
    "masked_inf",
    "masked_1e9",
    "one_unmasked",
    "one_unmasked_1e9",
)
CONDITIONING = ("condition_1e2", "condition_1e4", "condition_1e6")
LAYOUTS = ("strided", "no_rows", "one_row", "fewest_columns", "odd_size")
