"""Making a failing input small and plain.

Hypothesis's own shrinker cannot start from a given input, nor remove the rows and columns that
come before the faulty value.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradgauge.core.call import Inputs
from gradgauge.core.torch_internals import leaves, map_tensors
from gradgauge.declarations.hard import HardInputs

# A smaller size makes the other inputs anew, and a fault may need a certain label among them.
_SEEDS_TRIED = 8
_MASKED = -1e8


@dataclass(frozen=True)
class Candidate:
    """Inputs of a form, in which the varied tensors hold chosen values."""

    form: HardInputs
    rows: int
    columns: int
    seed: int
    values: tuple[Tensor, ...] = ()

    def ordinary(self) -> Inputs:
        make = self.form.sized(self.rows, self.columns)
        return dict(make(torch.Generator().manual_seed(self.seed)))

    def shapes(self) -> list[torch.Size]:
        """Those that `values` must have."""
        inputs = self.ordinary()
        varied = leaves([inputs[name] for name in self.form.vary])
        return [leaf.shape for leaf in varied if isinstance(leaf, Tensor)]

    def inputs(self) -> Inputs:
        inputs = self.ordinary()
        # A row with every class masked has no right answer to compare with.
        values = (x.where((x > _MASKED).any(-1, keepdim=True), 0) for x in self.values)
        for name in self.form.vary:
            inputs[name] = map_tensors(lambda _: next(values), inputs[name])
        return self.form.repair(inputs)


def shrink(candidate: Candidate, still_fails: Callable[[Candidate], bool]) -> Candidate:
    """Until no row or column can go, and no value can be zero or rounder."""
    while simpler := next(filter(still_fails, _simpler(candidate)), None):
        candidate = simpler
    return candidate


def _simpler(candidate: Candidate) -> Iterator[Candidate]:
    yield from _smaller(candidate)
    yield from _plainer(candidate)
    if set(candidate.ordinary()) != set(candidate.form.vary):
        for step in range(1, _SEEDS_TRIED):
            yield from _smaller(replace(candidate, seed=candidate.seed + step))


def _smaller(candidate: Candidate) -> Iterator[Candidate]:
    if candidate.rows > 1:
        yield from _cuts(replace(candidate, rows=candidate.rows - 1), candidate.rows)
    if candidate.columns > candidate.form.fewest_columns:
        yield from _cuts(replace(candidate, columns=candidate.columns - 1), candidate.columns)


def _cuts(resized: Candidate, places: int) -> Iterator[Candidate]:
    """Its values, which are still of the old size, cut to fit at each place in turn."""
    shapes = resized.shapes()
    if len(shapes) != len(resized.values):
        return
    pairs = list(zip(resized.values, shapes, strict=True))
    if all(_holds(x.shape, shape) for x, shape in pairs):
        for place in range(places):
            yield replace(resized, values=tuple(_cut(x, shape, place) for x, shape in pairs))


def _holds(outer: torch.Size, inner: torch.Size) -> bool:
    return len(outer) == len(inner) and all(a >= b for a, b in zip(outer, inner, strict=True))


def _cut(x: Tensor, shape: torch.Size, place: int) -> Tensor:
    for axis, size in enumerate(shape):
        excess = x.shape[axis] - size
        start = min(place * excess, size)
        before, _, after = x.tensor_split((start, start + excess), axis)
        x = torch.cat((before, after), axis)
    return x


def _plainer(candidate: Candidate) -> Iterator[Candidate]:
    for which, x in enumerate(candidate.values):
        for index, value in enumerate(x.flatten().tolist()):
            for plain in _plainer_numbers(value):
                values = [*candidate.values]
                values[which] = x.put(torch.tensor(index), x.new_tensor(plain))
                yield replace(candidate, values=tuple(values))


def _plainer_numbers(value: float) -> list[float]:
    """Zero, a whole number and eighths, as far as they come before the value itself."""
    rounded = [round(value), round(8 * value) / 8] if math.isfinite(value) else []
    ladder = list(dict.fromkeys([0.0, *rounded, value]))
    return ladder[: ladder.index(value)]
