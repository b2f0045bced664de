"""Properties of a function that can be checked without an oracle."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gradgauge.core.call import Inputs
from gradgauge.numerics.bounds import Bound
from gradgauge.numerics.checks import WORST, Check
from gradgauge.numerics.comparison import grade

_SHIFT = 8.0


class Outputs(NamedTuple):
    value: Any
    gradients: dict[str, Tensor]


class Runner(Protocol):
    def __call__(self, inputs: Inputs, upstream: Tensor | None = None) -> Outputs: ...


@dataclass(frozen=True)
class Probe:
    """What an invariant gets: a variant to experiment on.

    Tensors go in and come out on the CPU, in the tested dtype.

    Args:
        inputs: The workload's inputs.
        options: The workload's options.
        dtype: The tested dtype.
        run: Takes inputs, and optionally an upstream gradient. It returns the variant's `value`
            and its `gradients` by name.

    >>> def is_odd(probe):
    ...     plus, minus = (probe.run({"x": sign * probe.inputs["x"]}).value for sign in (1, -1))
    ...     yield Check.that("oddness", torch.equal(plus, -minus), "does not hold")
    """

    inputs: Inputs
    options: Mapping[str, Any]
    dtype: torch.dtype
    run: Runner


Invariant = Callable[[Probe], Iterable[Check]]


def shift(name: str, bound: Bound) -> Invariant:
    """The invariant that adding a constant to an input leaves its gradient as it was.

    Args:
        name: The input.
        bound: The error that each of the two gradients may have.

    >>> invariants = [shift("logits", Bound(absolute=1e-5))]
    """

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
    """The invariant that reordering an input's last axis reorders its gradient alike.

    Args:
        name: The input.
        bound: The error that each of the two gradients may have.
        labels: Another input that holds indices into that axis.

    >>> invariants = [permutation("logits", Bound(absolute=1e-5), labels="target")]
    """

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
    check = grade(quantity, second, first.double(), bound).without_errors()
    if check.bound_used == WORST or check.limit is None:
        return check
    limit = replace(check.limit, value=2 * check.limit.value, origin=f"twice {check.limit.origin}")
    wrong = check.wrong_answer_used and check.wrong_answer_used / 2
    return replace(check, bound_used=check.bound_used / 2, limit=limit, wrong_answer_used=wrong)
