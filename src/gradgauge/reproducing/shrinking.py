"""The one shrinker, which makes a failing input small and plain.

A failure on a 4,096 x 4,096 tensor says little, and the same failure on `[[0, 91]]` often explains
itself. So the shrinker proposes a simpler input, runs it, and keeps it if the fault is still there.
It stops when no proposal is kept. It has three kinds of proposal.

1. Cuts remove a run of places from an axis. The boldest come first, and keep one or two places at
   either end. A kernel's tail shows only in a size's remainder after whole vectors, so that is
   tried too. Last, each place of a short axis is removed by itself, which clears away the rows on
   both sides of a faulty one.
2. Plainer values replace numbers by zero, by whole numbers or by eighths.
3. Another draw of the inputs that are not free, such as labels, may let a further cut succeed.

Tensors cannot be cut one by one, because their shapes must still fit each other. Only the input
knows how, so it describes itself as a `Shrinkable`: it names its axes, and carries out a cut. A
declared input has rows and columns, and a recorded call takes all axes of one size for the same.

A smaller input can fail for another reason, as when a zero leaves the function's domain. It can
also fail so narrowly that it passes on the next machine. `Fault` guards against both.

Hypothesis's own shrinker would not do, because it cannot start from a given input.
"""

import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from gradgauge.core.tensors import identical
from gradgauge.numerics.checks import WORST, Check
from gradgauge.results.records import Result

_SEVERITY_KEPT = 0.1
_VECTOR_WIDTH = 64  # No kernel's vectors are longer.
_MOST_ROUNDED = 256  # No one reads the values of a larger tensor.


class Axis(NamedTuple):
    name: Hashable
    size: int
    fewest: int = 1


Cut = Mapping[Axis, range]  # The places to remove from each axis.


class Shrinkable(Protocol):
    @property
    def values(self) -> Sequence[Tensor]:
        """The tensors whose elements may be replaced."""

    def with_values(self, values: Sequence[Tensor]) -> Self:
        """Return the same input with these in place of `values`."""

    def axes(self) -> Sequence[Axis]:
        """Return the axes that can be cut."""

    def cut(self, cut: Cut) -> Self | None:
        """Return the input without those places, or None if its parts would no longer fit."""

    def redrawn(self) -> Iterator[Self]:
        """Yield it with other draws of whatever is not among its `values`."""


Input = TypeVar("Input", bound=Shrinkable)


@dataclass(frozen=True)
class Fault:
    """What must remain of a failure while its input changes.

    Args:
        result: The failure.
        share_kept: The share of its distance from the limit that must remain.
    """

    result: Result
    share_kept: float = _SEVERITY_KEPT

    def shows_in(self, other: Result) -> bool:
        """Tell whether `other` raises the same exception, or fails the same check as plainly."""
        if (fault := self.result.decisive_check) is None:
            return _ending(other) == _ending(self.result)
        least = max(self.share_kept * fault.bound_used, 1)
        return any(_kind(each) == _kind(fault) and each.bound_used > least for each in other.checks)


def shrink(
    start: Input, still_fails: Callable[[Input], bool], done: Callable[[], bool] = bool
) -> Input:
    """Return the simplest input found for which `still_fails` holds.

    Args:
        start: An input that fails.
        still_fails: Runs a proposal. The shrinker keeps each one for which it returns True.
        done: Is asked before each proposal, and ends the search early.
    """
    return _Shrinker(start, still_fails, done).run()


def without(x: Tensor, axis: int, places: range) -> Tensor:
    before, _, after = x.tensor_split((places.start, places.stop), axis)
    return torch.cat((before, after), axis)


@dataclass
class _Shrinker(Generic[Input]):
    best: Input
    still_fails: Callable[[Input], bool]
    done: Callable[[], bool]

    def run(self) -> Input:
        while self._cut(self.best) or self._round() or any(map(self._cut, self.best.redrawn())):
            pass
        return self.best

    def _cut(self, whole: Input) -> bool:
        cuts = itertools.takewhile(lambda _: not self.done(), _cuts(whole.axes()))
        return any(self._keeps(whole.cut(cut)) for cut in cuts)

    def _round(self) -> bool:
        """Go through all the values once, first a whole tensor at a time."""
        before = self.best
        for which, x in enumerate(self.best.values):
            if x.is_floating_point() and x.numel() <= _MOST_ROUNDED:
                for places in (slice(None), *(slice(n, n + 1) for n in range(x.numel()))):
                    self._round_at(which, places)
        return self.best is not before

    def _round_at(self, which: int, places: slice) -> None:
        if self.done():
            return
        values = list(self.best.values)
        x = values[which].detach()
        for plain in (lambda n: 0.0, _nearest(1), _nearest(8)):
            numbers = x.flatten().tolist()
            numbers[places] = map(plain, numbers[places])
            values[which] = x.new_tensor(numbers).view(x.shape)
            proposal = self.best.with_values(values)
            if identical(proposal.values[which], x) or self._keeps(proposal):
                return

    def _keeps(self, proposal: Input | None) -> bool:
        if proposal is None or self.done() or not self.still_fails(proposal):
            return False
        self.best = proposal
        return True


def _cuts(axes: Sequence[Axis]) -> Iterator[Cut]:
    """Yield each cut once, the boldest first."""
    axes = sorted((a for a in axes if a.size > a.fewest), key=lambda a: a.size, reverse=True)
    cuts: list[Cut] = []
    for keep in (lambda n: 1, lambda n: 2, lambda n: n % _VECTOR_WIDTH, lambda n: 16, _half):
        for axis in axes:
            if (kept := max(keep(axis.size), axis.fewest)) < axis.size:
                cuts += [{axis: range(kept, axis.size)}, {axis: range(axis.size - kept)}]
    for pair in itertools.combinations(axes, 2):  # As for the input and output of a stride.
        cuts.append({a: range(max(_half(a.size), a.fewest), a.size) for a in pair})
    for axis in (axis for axis in axes if axis.size <= _VECTOR_WIDTH):
        cuts += [{axis: range(place, place + 1)} for place in reversed(range(axis.size))]
    return iter({tuple(cut.items()): cut for cut in cuts}.values())


def _half(size: int) -> int:
    return size - size // 2


def _nearest(steps: int) -> Callable[[float], float]:
    return lambda n: round(steps * n) / steps if math.isfinite(steps * n) else n


def _ending(result: Result) -> object:
    return result.status, result.stage, result.exception


def _kind(check: Check) -> object:
    """A quantity's name may hold an index or a number of steps, which a cut changes."""
    return re.sub(r"\[.*|\b\d+\b", "", check.quantity), check.bound_used < WORST
