"""A routine's hard inputs, made from the stock of regimes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gradgauge.declarations.regimes import STOCK, Shape
from gradgauge.declarations.workload import Inputs, Workload
from gradgauge.errors import unknown

Maker = Callable[[torch.Generator], Inputs]


@dataclass(frozen=True)
class HardInputs:
    """One workload for each regime, in every dtype that can hold it."""

    # Given rows and columns, makes ordinary inputs of that size.
    sized: Callable[[int, int], Maker]
    shape: Shape
    # The inputs that regimes change, and that `verify --search` chooses freely.
    vary: tuple[str, ...]
    regimes: Sequence[str]
    options: Mapping[str, Any] = field(default_factory=dict)
    # Added to the workloads' names, where a routine has several sets of hard inputs.
    suffix: str = ""
    fewest_columns: int = 1
    dtypes: tuple[str, ...] | None = None
    draws: int = 20_000
    # Whether `verify --search` explores small inputs of this form too.
    searched: bool = True
    # Makes the other inputs fit again after the varied ones have changed.
    repair: Callable[[Inputs], Inputs] = dict

    def __post_init__(self) -> None:
        for name in self.regimes:
            if name not in STOCK:
                raise unknown("regime", name, STOCK)

    def workloads(self) -> Iterator[Workload]:
        for name in self.regimes:
            regime = STOCK[name]
            ordinary = self.sized(*regime.resize(self.shape, self.fewest_columns))
            yield Workload(
                f"{name}_{self.suffix}" if self.suffix else name,
                partial(_make, ordinary, self.vary, regime.change, self.repair),
                self.options,
                tuple(dtype for dtype in self.dtypes or regime.dtypes if dtype in regime.dtypes),
                draws=self.draws,
            )


def _make(
    ordinary: Maker,
    vary: tuple[str, ...],
    change: Callable[[Tensor, torch.Generator], Tensor],
    repair: Callable[[Inputs], Inputs],
    generator: torch.Generator,
) -> Inputs:
    inputs = dict(ordinary(generator))
    for name in vary:
        inputs[name] = tree_map_only(Tensor, lambda x: change(x, generator), inputs[name])
    return repair(inputs)
