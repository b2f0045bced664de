"""What an example's integers mean, and how to make others that fit data of another size.

Integers point into other inputs: a label at a class, an offset at a row, a length at the end of a
sequence. When that axis changes its size, they must follow it.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradgauge.subjects.function.structure import is_constant

Axis = tuple[str, int]
Tensors = dict[str, Tensor]  # By path.
_LENGTHS = re.compile(r"len(s|gths?)?(\b|_)|sizes|counts", re.IGNORECASE)
_UNLIKELY = 0.01


@dataclass(frozen=True)
class Integers:
    """One tensor of the example. Each subclass is one meaning that it may have."""

    like: Tensor
    into: Sequence[Axis] = ()  # The axes that they point into.
    extent: int = 0  # The size of those axes in the example.

    @property
    def words(self) -> str:
        raise NotImplementedError

    def fixed_sizes(self) -> set[int]:
        """Return the sizes of the axes that must not be resized."""
        return set()

    def redrawn(self, x: Tensor, tensors: Tensors, generator: torch.Generator) -> Tensor:
        """Return values in the shape of `x` that fit the other resized `tensors`."""
        return x

    def _extent_in(self, tensors: Tensors) -> int:
        return min(tensors[path].shape[dim] for path, dim in self.into)

    def _place(self) -> str:
        path, dim = self.into[0]
        return f"axis {dim} of {path}"


class Sorted(Integers):
    """Integers in order whose meaning is not known, such as the numbers of segments."""

    @property
    def words(self) -> str:
        return "is sorted, and keeps its values"

    def fixed_sizes(self) -> set[int]:
        return {self.like.shape[-1], self.like.shape[-1] - 1, self.extent}


class Positions(Integers):
    @property
    def words(self) -> str:
        return "counts up"

    def redrawn(self, x: Tensor, tensors: Tensors, generator: torch.Generator) -> Tensor:
        return (self.like.flatten()[0] + torch.arange(x.shape[-1])).expand_as(x).contiguous()


class Offsets(Integers):
    """The start of each segment of an axis, and perhaps the end of the last."""

    @property
    def words(self) -> str:
        return f"holds sorted offsets into {self._place()}"

    def redrawn(self, x: Tensor, tensors: Tensors, generator: torch.Generator) -> Tensor:
        extent, closed = self._extent_in(tensors), self.like[-1] == self.extent
        none_empty = bool(self.like.diff().all())
        ends = _cuts(extent, len(x) - int(closed), none_empty, generator)
        return ends[: len(x)]


class Splits(Integers):
    """The sizes of the segments of an axis."""

    @property
    def words(self) -> str:
        return f"holds sizes that add up to {self._place()}"

    def redrawn(self, x: Tensor, tensors: Tensors, generator: torch.Generator) -> Tensor:
        return _cuts(self._extent_in(tensors), len(x), bool(self.like.all()), generator).diff()


class Lengths(Integers):
    """How much of a padded axis each row uses."""

    @property
    def words(self) -> str:
        return f"holds lengths within {self._place()}"

    def redrawn(self, x: Tensor, tensors: Tensors, generator: torch.Generator) -> Tensor:
        """They keep their share of the axis, so that one set of lengths stays below another."""
        extent = self._extent_in(tensors)
        lengths = (x * (extent / self.extent)).round().long().clamp(int(self.like.all()), extent)
        if self.like.max() == self.extent:
            lengths[x.argmax()] = extent
        return lengths


class Labels(Integers):
    """Classes or indices. Negative ones mark what is ignored, and stay where they are."""

    @property
    def words(self) -> str:
        within = f"into {self._place()}" if self.into else f"below {self.extent}"
        return f"holds {'distinct ' * self._are_distinct()}indices {within}"

    def redrawn(self, x: Tensor, tensors: Tensors, generator: torch.Generator) -> Tensor:
        """The new labels include the first and the last class."""
        sizes = {tensors[path].shape[dim] for path, dim in self.into} - {self.extent}
        if self.extent in self.like.shape and x.shape != self.like.shape:
            sizes = sizes if self._are_distinct() else {min(n, self.extent) for n in sizes}
        classes = min(sizes, default=self.extent)
        if self._are_distinct():
            if x.shape[-1] > classes:
                raise ValueError("there are too few classes for distinct indices")
            lots = torch.rand(*x.shape[:-1], classes, generator=generator)
            return lots.argsort()[..., : x.shape[-1]]
        drawn = torch.randint(classes, (x.numel(),), generator=generator)
        drawn[0], drawn[-1] = 0, classes - 1
        return x.where(x < 0, drawn.view(x.shape).to(x.dtype))

    def _are_distinct(self) -> bool:
        """Tell whether no row repeats an index, where chance would have made one do so."""
        like = self.like
        if not (like.dim() and like.numel() and like.min() >= 0):
            return False
        pairs = like.numel() * (like.shape[-1] - 1) / 2
        return math.exp(-pairs / self.extent) < _UNLIKELY and bool(like.sort().values.diff().all())


def meaning_of(path: str, tensors: Mapping[str, Tensor], known_sizes: Collection[int]) -> Integers:
    """Guess what a tensor of integers means, from the example's other tensors.

    `known_sizes` are further sizes that it may index, such as those of a module's weights.

    >>> tensors = {"rows": torch.zeros(15, 8), "starts": torch.tensor([0, 4, 4, 9, 15])}
    >>> meaning_of("starts", tensors, ()).words
    'holds sorted offsets into axis 0 of rows'
    """
    x, top = tensors[path], int(tensors[path].max()) if tensors[path].numel() else 0
    others = {name: each for name, each in tensors.items() if name != path}
    axes = {(name, dim): n for name, each in others.items() for dim, n in enumerate(each.shape)}
    foreign = {axis: n for axis, n in axes.items() if n not in x.shape}

    def pointing(kind: type[Integers], candidates: Mapping[Axis, int], least: int) -> Integers:
        extent = min((n for n in candidates.values() if n >= least), default=0)
        return kind(x, [axis for axis, n in candidates.items() if n == extent], extent)

    if x.dim() == 1 and len(x) and x.min() >= 0:
        # The other axes of the tensors that have a row for each of these integers.
        padded = {axis: n for axis, n in foreign.items() if len(x) in others[axis[0]].shape[:2]}
        packed = {axis: n for axis, n in foreign.items() if axis[1] < 2 and axis not in padded}
        if int(x.sum()) in {*packed.values()} - {*padded.values()} and top != x.sum():
            return pointing(Splits, packed, int(x.sum()))
        if _LENGTHS.search(path) or (top in padded.values() and not _rises(x)):
            fitting = pointing(Lengths, padded, top)
            if fitting.extent == top:
                return fitting
            if fitting.extent:  # They must fit every axis that they may belong to.
                into = sorted(
                    (axis for axis, n in padded.items() if n >= top), key=padded.__getitem__
                )
                return Lengths(x, into, fitting.extent)
    if _rises(x):
        if (x.diff() == 1).all():
            return Positions(x)
        found = pointing(Offsets, foreign, top)
        if x.dim() == 1 and x[0] == 0 and found.extent:
            closed = found.extent == top
            # Where another input has a row for each segment, the two sizes are tied.
            if len(x) - closed not in axes.values() and x.diff().max() > 1:
                return found
        return Sorted(x, found.into, found.extent)
    sizes = {*(foreign or axes).values(), *known_sizes}
    extent = min((n for n in sizes if n > top), default=max(top, 0) + 1)
    if (x.dim() and len(x.unique()) == x.shape[-1] == top + 1) and top + 1 in axes.values():
        extent = top + 1  # A permutation.
    return Labels(x, [axis for axis, n in axes.items() if n == extent], extent)


def _rises(x: Tensor) -> bool:
    return x.dim() > 0 and x.shape[-1] > 2 and bool((x.diff() >= 0).all()) and not is_constant(x)


def _cuts(extent: int, parts: int, none_empty: bool, generator: torch.Generator) -> Tensor:
    """Return the bounds of so many segments, from 0 to `extent`."""
    if parts < 1 or (none_empty and parts > extent):
        raise ValueError("the segments do not fit")
    if none_empty:
        inner = 1 + torch.randperm(extent - 1, generator=generator)[: parts - 1]
    else:
        inner = torch.randint(extent, (parts - 1,), generator=generator)
    return torch.cat([torch.tensor([0]), inner.sort().values, torch.tensor([extent])])
