"""A routine's hard inputs, made from the stock of regimes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Inputs
from gradgauge.core.errors import unknown
from gradgauge.core.torch_internals import map_tensors
from gradgauge.declarations.regimes import STOCK, Shape
from gradgauge.declarations.workload import Workload

Maker = Callable[[torch.Generator], Inputs]
_MANY_ROWS = 1000  # As in an optimizer's long run, which `verify --quick` leaves out.


@dataclass(frozen=True)
class HardInputs:
    """Hard inputs for `verify`: one workload for each regime, in every dtype that can hold it.

    Args:
        sized: Takes rows and columns, and returns a function that makes ordinary inputs of that
            size from a generator.
        shape: The rows and columns to use, unless a regime changes them.
        vary: The inputs that the regimes change, and that `verify --search` chooses freely.
        regimes: Names from `gradgauge.regimes`.
        options: Keyword arguments for every variant and the oracle.
        suffix: Is added to the workloads' names, to tell several sets of hard inputs apart.
        fewest_columns: The fewest columns that the routine accepts.
        dtypes: The dtypes to run in. By default, all.
        draws: The least number of draws that a sampler is judged on.
        searched: Whether `verify --search` explores small inputs of this form.
        repair: Makes the other inputs fit again after the varied ones have changed.

    >>> def sized(rows, columns):
    ...     return lambda generator: {"x": torch.randn(rows, columns, generator=generator)}
    >>> [w.name for w in HardInputs(sized, (64, 100), ("x",), ["ordinary", "huge"]).workloads()]
    ['ordinary', 'huge']
    """

    sized: Callable[[int, int], Maker]
    shape: Shape
    vary: tuple[str, ...]
    regimes: Sequence[str]
    options: Mapping[str, Any] = field(default_factory=dict)
    suffix: str = ""
    fewest_columns: int = 1
    dtypes: tuple[str, ...] | None = None
    draws: int = 20_000
    searched: bool = True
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
                generated=True,
                tier="quick" if self.shape[0] < _MANY_ROWS else "standard",
                extreme=regime.extreme,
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
        inputs[name] = map_tensors(lambda x: change(x, generator), inputs[name])
    return repair(inputs)
