"""Named, seeded inputs and options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch

from gradgauge.declarations.names import DTYPES, check_name
from gradgauge.errors import unknown

# Each value is a tensor or a list of tensors.
Inputs = dict[str, Any]
Tier = Literal["quick", "standard", "large"]


@dataclass(frozen=True)
class Workload:
    name: str
    # Makes the inputs on the CPU. An optimizer's are the lists "weights" and "grads"; or, in place
    # of "grads", a "history" with a row for each step, and optionally "lr_factors" (step) and
    # "skipped" (step, tensor).
    make: Callable[[torch.Generator], Inputs]
    # Keyword arguments for every variant and the oracle.
    options: Mapping[str, Any] = field(default_factory=dict)
    # Each runs on one thread. If `threaded`, the first also runs on all.
    dtypes: tuple[str, ...] = ("float32",)
    threaded: bool = False
    # `run --quick` takes "quick" alone, and asv leaves out "large".
    tier: Tier = "quick"
    # The least number of draws that a sampler is judged on.
    draws: int = 20_000

    def __post_init__(self) -> None:
        check_name("workload", self.name)
        if self.tier not in get_args(Tier):
            raise unknown("tier", self.tier, get_args(Tier))
        if isinstance(self.dtypes, str) or not self.dtypes:
            raise ValueError(f"dtypes must be a tuple of names, got {self.dtypes!r}")
        for dtype in self.dtypes:
            if dtype not in DTYPES:
                raise unknown("dtype", dtype, DTYPES)
