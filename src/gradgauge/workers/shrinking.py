"""Making a failing input small and plain.

Hypothesis's own shrinker cannot start from a given input, nor remove the rows and columns that
come before the faulty value.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gradgauge.declarations.hard import HardInputs
from gradgauge.declarations.workload import Inputs

# A smaller size makes the other inputs anew, and a fault may need a certain label among them.
_SEEDS_TRIED = 8
_MASKED = -1e8


@dataclass(frozen=True)
class Recipe:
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
        varied = tree_leaves([inputs[name] for name in self.form.vary])
        return [leaf.shape for leaf in varied if isinstance(leaf, Tensor)]

    def inputs(self) -> Inputs:
        inputs = self.ordinary()
        # A row with every class masked has no right answer to compare with.
        values = (x.where((x > _MASKED).any(-1, keepdim=True), 0) for x in self.values)
        for name in self.form.vary:
            inputs[name] = tree_map_only(Tensor, lambda _: next(values), inputs[name])
        return self.form.repair(inputs)


def shrink(recipe: Recipe, still_fails: Callable[[Recipe], bool]) -> Recipe:
    """Until no row or column can go, and no value can be zero or rounder."""
    while simpler := next(filter(still_fails, _simpler(recipe)), None):
        recipe = simpler
    return recipe


def _simpler(recipe: Recipe) -> Iterator[Recipe]:
    yield from _smaller(recipe)
    yield from _plainer(recipe)
    if set(recipe.ordinary()) != set(recipe.form.vary):
        for step in range(1, _SEEDS_TRIED):
            yield from _smaller(replace(recipe, seed=recipe.seed + step))


def _smaller(recipe: Recipe) -> Iterator[Recipe]:
    if recipe.rows > 1:
        yield from _cuts(replace(recipe, rows=recipe.rows - 1), recipe.rows)
    if recipe.columns > recipe.form.fewest_columns:
        yield from _cuts(replace(recipe, columns=recipe.columns - 1), recipe.columns)


def _cuts(resized: Recipe, places: int) -> Iterator[Recipe]:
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


def _plainer(recipe: Recipe) -> Iterator[Recipe]:
    for which, x in enumerate(recipe.values):
        for index, value in enumerate(x.flatten().tolist()):
            for plain in _plainer_numbers(value):
                values = [*recipe.values]
                values[which] = x.put(torch.tensor(index), x.new_tensor(plain))
                yield replace(recipe, values=tuple(values))


def _plainer_numbers(value: float) -> list[float]:
    """Zero, a whole number and eighths, as far as they come before the value itself."""
    rounded = [round(value), round(8 * value) / 8] if math.isfinite(value) else []
    ladder = list(dict.fromkeys([0.0, *rounded, value]))
    return ladder[: ladder.index(value)]
