"""Making further inputs that are like the user's one example: its ranges, labels and structure."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gradgauge.core.call import Call
from gradgauge.core.tensors import computable
from gradgauge.subjects.function import structure
from gradgauge.subjects.function.integers import Integers, Labels, Tensors, meaning_of
from gradgauge.subjects.function.structure import Levels, Rule, is_constant, repeats_halves

Axes = Sequence[Sequence[str | int]]  # The (path, dimension) pairs that share one size.
Sizes = Sequence[tuple[Axes, int]]
_MOST_QUANTILES = 1 << 16


@dataclass(frozen=True)
class Example:
    """The user's inputs, and what they show of all valid ones.

    Args:
        call: Its differentiated tensors are marked.
        ignore_index: The label that a loss ignores.
        counts: The integers among the options, any of which may be a number of classes.
        redraws: Whether values may be drawn anew. Otherwise the example's own are repeated.
    """

    call: Call
    ignore_index: int = -100
    counts: Collection[int] = ()
    redraws: bool = True

    @cached_property
    def inputs(self) -> Tensors:
        """The tensors among the arguments."""
        return {p: computable(x.detach()) for p, x in Call(self.call.inputs).tensors().items()}

    @cached_property
    def masks(self) -> dict[str, Levels]:
        return {p: levels for p, x in self.inputs.items() if (levels := structure.levels_of(x))}

    @cached_property
    def floats(self) -> list[str]:
        return [p for p, x in self.inputs.items() if x.is_floating_point() and p not in self.masks]

    @cached_property
    def varied(self) -> list[str]:
        """The inputs whose values are drawn anew. The others may obey rules, as a cosine does."""
        tensors = self.call.tensors()
        free = [path for path in self.floats if tensors[path].requires_grad]
        free = free or [path for path in self.floats if not repeats_halves(self.inputs[path])][:1]
        return [path for path in free if self.inputs[path].dim()] or free

    @cached_property
    def rules(self) -> dict[str, Rule]:
        found = {path: structure.rule_of(self.inputs[path]) for path in self.floats}
        for path, levels in self.masks.items():
            found[path] = structure.rule_of_mask(levels.flags(self.inputs[path]))
        return {path: rule for path, rule in found.items() if rule}

    @cached_property
    def bounded(self) -> list[str]:
        """The inputs that are taken to lie within [0, 1]."""
        free = (p for p in self.floats if p not in self.rules or self.rules[p].keeps_range)
        return [path for path in free if structure.lies_in_the_unit_range(self.inputs[path])]

    @cached_property
    def of_one_sign(self) -> list[str]:
        """The inputs that have one sign, although no rule asks for it."""
        free = {p: self.inputs[p] for p in self.floats if p not in self.rules}
        free = {path: x for path, x in free.items() if not repeats_halves(x)}
        return [path for path, x in free.items() if (x > 0).any() != (x < 0).any()]

    @cached_property
    def integers(self) -> dict[str, Integers]:
        weights = Call(state=self.call.state).tensors().values()
        sizes = {*self.counts, *(size for x in weights for size in x.shape)}
        paths = (p for p, x in self.inputs.items() if x.dtype in (torch.int64, torch.int32))
        return {p: meaning_of(p, self.inputs, sizes) for p in paths if p not in self.masks}

    @cached_property
    def labels(self) -> list[str]:
        return [path for path, meaning in self.integers.items() if isinstance(meaning, Labels)]

    def assumptions(self) -> Iterator[str]:
        """Yield a clause for each input of which something is taken to hold."""
        for path in self.inputs:
            words = ["is a mask"] * (path in self.masks)
            words += ["lies within [0, 1]"] * (path in self.bounded)
            words += [each[path].words for each in (self.rules, self.integers) if path in each]
            if words:
                yield f"{path} {' and '.join(words)}"

    def never_varied(self, axes: Sequence[Axes]) -> Iterator[str]:
        """Yield the values and the sizes that are the same in all variations."""
        changing = {*self.varied, *self.masks, *self.integers}
        yield from (f"the scale of {path}" for path in self.inputs if path not in changing)
        resized = {tuple(axis) for each in axes for axis in each}
        for path, x in self.inputs.items():
            fixed = [str(dim) for dim in range(x.dim()) if (path, dim) not in resized]
            yield from [f"the size of {path} on axis {' and '.join(fixed)}"] * bool(fixed)

    def axes_by_size(self) -> list[list[tuple[str, int]]]:
        """Group the axes that have one size, and so may have to agree.

        Axes along which the values obey a rule are left out, since they cannot be resized.
        """
        found: dict[int, list[tuple[str, int]]] = {}
        ruled = {size for meaning in self.integers.values() for size in meaning.fixed_sizes()}
        for path, x in self.inputs.items():
            for dim, size in enumerate(x.shape):
                if size != 1 or (dim == 0 and x.dim() > 1):  # Elsewhere, 1 is for broadcasting.
                    found.setdefault(size, []).append((path, dim))
            if repeats_halves(x) or (path in self.rules and self.rules[path].fixed_last_axis):
                ruled.add(x.shape[-1])
        return [axes for size, axes in found.items() if size not in ruled]

    def name(self, axes: Axes) -> str:
        return f"{axes[0][0]}_dim{axes[0][1]}"

    def size(self, axes: Axes) -> int:
        return self.inputs[str(axes[0][0])].shape[int(axes[0][1])]

    def elements(self, sizes: Sizes) -> int:
        """Return how many elements the inputs would have at these sizes, without making them."""
        new = {tuple(axis): size for axes, size in sizes for axis in axes}
        return sum(
            math.prod(new.get((path, dim), size) for dim, size in enumerate(x.shape))
            for path, x in self.inputs.items()
        )

    def resized(self, sizes: Sizes, generator: torch.Generator) -> Tensors:
        """Return inputs with these sizes. The varied ones and the integers are drawn anew."""
        tensors = dict(self.inputs)
        for axes, size in sizes:
            for path, dim in ((str(path), int(dim)) for path, dim in axes):
                tensors[path] = _stretched(tensors[path], dim, size)
        for path, x in tensors.items():
            if path in self.varied and self.redraws:
                tensors[path] = _drawn_like(self._sorted[path], x.shape, generator)
            elif path in self.integers and x.numel() and (self.redraws or path not in self.labels):
                tensors[path] = self.integers[path].redrawn(x, tensors, generator)
        return tensors

    def repaired(self, tensors: Mapping[str, Tensor], unbounded: Collection[str] = ()) -> Tensors:
        """Restore what held in the example, except for the range of the `unbounded` inputs."""
        result = dict(tensors)
        for path in set(self.bounded) - set(unbounded):
            result[path] = structure.into_the_unit_range(computable(result[path]))
        for path, rule in self.rules.items():
            x = result[path]
            if levels := self.masks.get(path):
                result[path] = levels.values(rule.restore(levels.flags(x)), x.dtype)
            elif x.numel():
                result[path] = rule.restore(x.double())
        return result

    def broken_rule(self, call: Call) -> str:
        """Say which rule these inputs break although they were repaired, if any."""
        tensors = call.tensors()
        for path, rule in self.rules.items():
            if path in tensors and not rule.is_valid(tensors[path].detach().double()):
                return f"it does not hold that {path} {rule.words}"
        return ""

    def rebuilt(self, tensors: Mapping[str, Tensor]) -> Call:
        """Return the example with these tensors in place of its own, in the same dtypes."""
        return with_replaced(self.call, tensors)

    @cached_property
    def _sorted(self) -> Tensors:
        return {path: _sorted(self.inputs[path]) for path in self.varied}


def with_replaced(call: Call, tensors: Mapping[str, Tensor]) -> Call:
    """Return the call with these tensors in place of its own, in the same dtypes."""
    return call.with_tensors(
        tensors[path].detach().to(x.dtype).requires_grad_(x.requires_grad) if path in tensors else x
        for path, x in call.tensors().items()
    )


def with_moved_state(call: Call, generator: torch.Generator) -> Call:
    """Redraw a module's constant parameters and statistics, since ones and zeros hide faults."""
    moved = {}
    for name, x in call.state.items():
        if isinstance(x, Tensor) and x.is_floating_point() and is_constant(computable(x)):
            values = _drawn_like(_sorted(computable(x.detach())), x.shape, generator)
            moved[name] = values if x.requires_grad else values.abs()  # It may be a variance.
    return with_replaced(call, moved)


def _sorted(x: Tensor) -> Tensor:
    """Return the values in order. Of a large tensor, it takes the extremes and a sample."""
    if (values := x.flatten()).numel() > _MOST_QUANTILES:
        lots = torch.Generator().manual_seed(0)
        sample = values[torch.randint(len(values), (_MOST_QUANTILES,), generator=lots)]
        values = torch.cat([sample, torch.stack(values.aminmax())])
    return values.double().sort().values


def _drawn_like(values: Tensor, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Draw at random quantiles of the sorted `values`, so as to stay within their range."""
    if is_constant(values):
        if values.numel() and values[0]:
            return values[0] * (0.5 + torch.rand(shape, generator=generator).double())
        return torch.randn(shape, generator=generator).double() / 2
    places = torch.rand(shape, generator=generator, dtype=torch.float64) * (len(values) - 1)
    below, above = values[:-1].take(index := places.long()), values[1:].take(index)
    between = below.lerp(above, places.frac())
    # Nothing lies between an additive mask and an ordinary value.
    return between.where(between.isfinite() & (above - below < 1e4), below)


def _stretched(x: Tensor, dim: int, size: int) -> Tensor:
    """Resize an axis by repeating or dropping slices in order, so a causal mask stays causal."""
    if not x.shape[dim]:
        return x.new_zeros((*x.shape[:dim], size, *x.shape[dim + 1 :]))
    return x.index_select(dim, torch.arange(size) * x.shape[dim] // size)
