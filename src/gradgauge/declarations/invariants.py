"""Properties of a function that can be checked without an oracle."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gradgauge.declarations.workload import Inputs
from gradgauge.grading.bounds import Bound
from gradgauge.grading.checks import WORST, Check
from gradgauge.grading.tensors import grade

_SHIFT = 8.0


class Outputs(NamedTuple):
    value: Any
    gradients: dict[str, Tensor]


class Runner(Protocol):
    def __call__(self, inputs: Inputs, upstream: Tensor | None = None) -> Outputs: ...


@dataclass(frozen=True)
class Probe:
    """A variant to experiment on. Tensors go in and come out on the CPU, in the tested dtype."""

    inputs: Inputs
    options: Mapping[str, Any]
    dtype: torch.dtype
    run: Runner


Invariant = Callable[[Probe], Iterable[Check]]


def shift(name: str, bound: Bound) -> Invariant:
    """Adding a constant to all of the input leaves its gradient as it was."""

    def check(probe: Probe) -> Iterator[Check]:
        # Move each value to a neighbour whose shift is exact in the dtype.
        before = (probe.inputs[name] + _SHIFT) - _SHIFT
        after = before + _SHIFT
        exact = after.double() == before.double() + _SHIFT
        masked = before < -1e8
        if (exact | masked).all():
            first, second = (
                probe.run(probe.inputs | {name: x}).gradients[name] for x in (before, after)
            )
            yield _agreement("gradient after a shift", second, first, bound)

    return check


def permutation(name: str, bound: Bound, labels: str | None = None) -> Invariant:
    """Reordering the input's last axis, and the `labels` that index it, reorders its gradient."""

    def check(probe: Probe) -> Iterator[Check]:
        x = probe.inputs[name]
        order = torch.randperm(x.shape[-1], generator=torch.Generator().manual_seed(0))
        reordered = {name: x[..., order]}
        if labels is not None:
            reordered[labels] = order.argsort()[probe.inputs[labels]]
        first = probe.run(probe.inputs).gradients[name]
        second = probe.run(probe.inputs | reordered).gradients[name]
        yield _agreement("gradient after a permutation", second, first[..., order], bound)

    return check


def _agreement(quantity: str, second: Tensor, first: Tensor, bound: Bound) -> Check:
    check = grade(quantity, second, first.double(), bound)
    # Each of the two may be off by the bound.
    return Check(
        quantity, check.bound_used / 2 if check.bound_used < WORST else WORST, check.detail
    )
