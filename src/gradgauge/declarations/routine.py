"""The three kinds of routine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradgauge.declarations.hard import HardInputs
from gradgauge.declarations.invariants import Invariant
from gradgauge.declarations.names import DTYPES, check_name, check_unique
from gradgauge.declarations.variant import Variant
from gradgauge.declarations.workload import Inputs, Workload
from gradgauge.grading.bounds import Bound
from gradgauge.grading.checks import Check


@dataclass(frozen=True, kw_only=True)
class Routine:
    """One job with one right answer."""

    name: str
    # Gives the right answer in float64 on the CPU, and shares no code with any variant.
    oracle: Callable[..., Any]
    variants: Sequence[Variant]
    workloads: Sequence[Workload]
    # What `verify` runs on. Without any, it takes the quick workloads in every dtype.
    hard: Sequence[HardInputs] = ()
    # The bytes that one call must read and write, given the inputs and options by name.
    traffic: Callable[..., int] | None = None
    # A peer whose own error, four times over, widens the bound. Its NaN excuses nothing.
    bound_from: str | None = None
    # The dtypes that `verify` takes unless others are asked for. By default, all.
    usual_dtypes: tuple[str, ...] = ()
    note: str = ""  # A caveat that goes with every report.

    def __post_init__(self) -> None:
        check_name("routine", self.name)
        if not self.variants or not self.workloads:
            raise ValueError(f"routine {self.name!r} needs a variant and a workload")
        check_unique(f"variant of {self.name}", (variant.name for variant in self.variants))
        check_unique(f"workload of {self.name}", (w.name for w in self._every_workload))

    @cached_property
    def hard_workloads(self) -> list[Workload]:
        if not self.hard:
            return [replace(w, dtypes=tuple(DTYPES)) for w in self.workloads if w.tier == "quick"]
        return [workload for inputs in self.hard for workload in inputs.workloads()]

    @property
    def _every_workload(self) -> list[Workload]:
        return [*self.workloads, *(self.hard_workloads if self.hard else ())]

    def searched_inputs(self, variant: str, dtype: str) -> list[HardInputs]:
        return [
            inputs
            for inputs in self.hard
            if inputs.searched
            and self.variant(variant).takes(inputs.options)
            and dtype in (inputs.dtypes or DTYPES)
        ]

    def variant(self, name: str) -> Variant:
        return {variant.name: variant for variant in self.variants}[name]

    def workload(self, name: str) -> Workload:
        return {workload.name: workload for workload in self._every_workload}[name]


@dataclass(frozen=True)
class Evaluation:
    """What a variant returned, for a routine's own checks. Tensors are on the CPU."""

    inputs: Inputs  # As the oracle got them: rounded to `dtype`, then widened to float64.
    options: Mapping[str, Any]
    dtype: torch.dtype
    value: Any
    expected: Any  # What the oracle returned.


@dataclass(frozen=True, kw_only=True)
class FunctionRoutine(Routine):
    """Variants and the oracle are called as `f(**inputs, **options)`.

    The oracle is written in torch, and autograd supplies its gradients.
    """

    # For a result that is one tensor. Otherwise None, and `judge` gives the verdict.
    bound: Bound | None
    # The inputs to differentiate by. One call is then the forward and the backward pass.
    gradients: tuple[str, ...] = ()
    gradient_bound: Bound | None = None  # By default, `bound`.
    second_derivative_bound: Bound | None = None  # By default, the gradients'.
    judge: Callable[[Evaluation], Iterable[Check]] | None = None
    invariants: Sequence[Invariant] = ()
    # Inputs for the oracle's eyes alone, such as where the outliers were planted.
    hidden: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bound is None and self.judge is None:
            raise ValueError(f"routine {self.name!r} needs a bound or a judge")
        if self.gradients and self.bound is None and self.gradient_bound is None:
            raise ValueError(f"routine {self.name!r} needs a bound for its gradients")


@dataclass(frozen=True, kw_only=True)
class OptimizerRoutine(Routine):
    """Variants and the oracle are called as `f(params, **options)` and return an optimizer."""

    # For float32: the share of the update's norm that its error may take, beyond the rounding
    # of the weights.
    tolerance: float
    # The oracle's state entry, if any, that holds the running weights in place of the parameter.
    # Variants keep it in float32 or wider, so its rounding is the one that adds up.
    carrier: str | None = None
    # The variant whose drift, twice over, limits every variant's from 1,000 steps on.
    yardstick: str | None = None
    # For state that is kept in the tested dtype. The limit is then at least this many of its
    # roundings, and at least what roundings of the gradients do to the oracle's own path.
    roundings: float = 0
    weight_roundings: int = 1  # In each step.
    # Whether the oracle can load a variant's state, to check one step from it.
    shares_state: bool = True
    # Further checks of one step. It gets the new weights, and the oracle's with their states.
    judge: Callable[[Evaluation], Iterable[Check]] | None = None


@dataclass(frozen=True, kw_only=True)
class SamplerRoutine(Routine):
    """Variants are called as `f(**inputs, **options)` and draw one class index for each row.

    They use torch's global generator. The oracle returns each row's probabilities.
    """

    oracle: Callable[..., Tensor]
