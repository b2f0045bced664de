"""Hard inputs and ways of calling, derived from one example.

A variation is plain data. A worker finds those that the oracle accepts, and any process can then
make their inputs.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from gradgauge.core.call import ALL_DTYPES, DTYPES, Call
from gradgauge.core.layouts import FEWEST_AXES, LAYOUTS
from gradgauge.core.tensors import identical
from gradgauge.declarations.regimes import STOCK, Regime
from gradgauge.subjects.function.example import Axes, Example, Sizes, Tensors

_HALVES, _WIDER = ("float16", "bfloat16"), ("float32", "float64")
# Sizes just past a power of two, at which a kernel's last block is nearly empty.
_LONG_SIZES = (259, 1031, 4099)
_SHORT_SIZE = 16
# The elements that an ordinary variation may have, and those that a long one may.
_USUAL_ELEMENTS, _MOST_ELEMENTS = 1 << 18, 1 << 20
# What the oracle's forward pass may compute for a long one, counting 2,000 for each operation.
_MOST_WORK = 40_000_000
_MOST_TRIED_ALONE, _MOST_PAIRS, _MOST_AXES_SPLIT = 4, 12, 8
_LOSS_SCALE = 1024.0


class Variation(TypedDict):
    name: str
    sizes: Sizes
    values: NotRequired[str]  # A key of `VALUES`.
    of: NotRequired[Sequence[str]]  # The inputs whose values change.
    label: NotRequired[int]  # In place of the index that is ignored.
    calling: NotRequired[dict[str, Any]]  # The arguments of a `Calling`.


# Runs the oracle's forward pass, and gives its results and its work, or None if it refuses.
Attempt = Callable[[Variation], tuple[dict[str, Any], int] | None]


def _step(x: Tensor) -> float:
    """Return a power of two near the spread, so that its multiples are exact in every dtype."""
    spread = float(x.nan_to_num(0, 0, 0).std(correction=0)) if x.numel() else 0.0
    return float(2 ** round(math.log2(spread))) if spread else 1.0


def _rows(x: Tensor) -> Tensor:
    """Return a mask of every third row, or of every third element of a vector."""
    shape = x.shape[:-1] if x.dim() > 1 else x.shape
    chosen = (torch.arange(shape.numel()) % 3 == 0).view(shape)
    return chosen.unsqueeze(-1) if x.dim() > 1 else chosen


def _leading(x: Tensor) -> Tensor:
    """Return a mask of the first three quarters of the last axis."""
    return torch.arange(x.shape[-1]) < 3 * x.shape[-1] // 4


def _scattered(x: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(x.shape, generator=generator) < 0.3


VALUES = {
    **{name: STOCK[name] for name in ("tiny", "small", "large", "huge", "zeros", "sparse")},
    **{name: STOCK[name] for name in ("heavy_tails", "masked_inf", "masked_1e9", "one_unmasked")},
    "very_large": Regime(lambda x, _: 1e3 * x, dtypes=("float16",)),
    "offset": Regime(STOCK["offset"].change, dtypes=_WIDER),
    # A half type has no digits left after an offset of 1e4.
    "small_offset": Regime(lambda x, _: x + 8 * _step(x), dtypes=_HALVES),
    "negative_offset": Regime(lambda x, _: x - 1e4),
    "zero_rows": Regime(lambda x, _: x.masked_fill(_rows(x), 0)),
    "constant_rows": Regime(lambda x, _: x.where(~_rows(x), x[..., :1])),
    "ties": Regime(lambda x, _: (x / _step(x)).round() * _step(x)),
    "masked_run": Regime(lambda x, _: x.masked_fill(_leading(x), -math.inf)),
    "masked_run_1e9": Regime(lambda x, _: x.masked_fill(_leading(x), -1e9)),
    "expanded": Regime(lambda x, _: x[:1].expand_as(x) if x.dim() > 1 else x),
    "mask_scattered": Regime(lambda x, generator: ~_scattered(x, generator)),
    "mask_rows_off": Regime(lambda x, _: x.masked_fill(_rows(x), 0)),
    "mask_rows_on": Regime(lambda x, _: x.masked_fill(_rows(x), 1)),
    "mask_run_off": Regime(lambda x, _: x.masked_fill(_leading(x), 0)),
}
_IGNORED: dict[str, Callable[[Tensor, torch.Generator], Tensor]] = {
    "ignored_scattered": _scattered,
    "ignored_run": lambda x, _: _leading(x.flatten()).view(x.shape),
    "ignored_tail": lambda x, _: _leading(x).flip(0).expand_as(x),
    "ignored_all": lambda x, _: torch.ones_like(x, dtype=torch.bool),
}
_MASKS = ("masked_inf", "masked_1e9", "one_unmasked", "masked_run")
# Among several inputs, these are tried on each one alone too.
_ALONE = ("small", "large", "zeros", "zero_rows")
_TOGETHER = [
    name for name in VALUES if not name.startswith("mask") and name not in (*_MASKS, "expanded")
]


def make(example: Example, variation: Variation, generator: torch.Generator) -> Call:
    tensors, name = example.resized(variation["sizes"], generator), variation.get("values", "")
    for path in variation.get("of", ()):
        x = tensors[path]
        if name in _IGNORED:
            label = variation.get("label", example.ignore_index)
            tensors[path] = x.masked_fill(_IGNORED[name](x, generator), label)
        elif name == "equal":
            tensors[path] = tensors[variation["of"][0]]
        elif x.numel():
            new = VALUES[name].change(x.reshape(x.shape or (1,)), generator).reshape(x.shape)
            tensors[path] = _unmask_labels(new, x, example, tensors) if name in _MASKS else new
    return example.rebuilt(example.repaired(tensors) | example.moved_parameters(generator))


def dtypes_of(variation: Variation, captured: str) -> tuple[str, ...]:
    """Return the dtypes in which a variation can run.

    Its inputs are made in the captured dtype, so there are none if that cannot hold them.
    """
    name = variation.get("values", "")
    dtypes = VALUES[name].dtypes if name in VALUES else tuple(DTYPES)
    if name == "negative_offset" and len(variation["of"]) > 1:
        dtypes = _WIDER  # In a half type, products of such inputs are nothing but rounding.
    dtypes = tuple(ALL_DTYPES) if dtypes == tuple(DTYPES) else dtypes
    return dtypes if captured in dtypes or captured in _WIDER else ()


def _unmask_labels(masked: Tensor, plain: Tensor, example: Example, tensors: Tensors) -> Tensor:
    """Unmask the logit of each row's label, since a masked label has no agreed loss or gradient."""
    for labels in (tensors[path] for path in example.labels):
        if labels.shape == plain.shape[:-1]:
            masked = masked.where(torch.arange(plain.shape[-1]) != labels.unsqueeze(-1), plain)
    return masked


def _agree(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Tell whether two sets of results are close wherever the first is finite."""
    return all(
        torch.allclose(x[x.isfinite()], y[x.isfinite()], rtol=1e-3, atol=1e-6)
        for x, y in ((x, second.get(name)) for name, x in first.items())
        if isinstance(x, Tensor)
        and isinstance(y, Tensor)
        and x.shape == y.shape
        and x.is_floating_point()
    )


class Deriver:
    """Finds the variations of an example that its oracle accepts."""

    def __init__(self, example: Example, attempt: Attempt) -> None:
        self._example, self._attempt = example, attempt
        self.axes = [axes for alike in example.axes_by_size() for axes in self._independent(alike)]
        self._usual: list[tuple[Axes, int]] = []
        for axes in self.axes:  # From a large example, a few rows are enough for most purposes.
            excess = math.ceil(self._elements(self._usual) / _USUAL_ELEMENTS)
            size = max(self._size(axes) // max(excess, 1), 16)
            if (size < self._size(axes) or not self._size(axes)) and self._accepts(
                [*self._usual, (axes, size)]
            ):
                self._usual.append((axes, size))
        self._longest = [self._long_size(axes) for axes in self.axes]

    def variations(self, *, random: bool, in_place: Sequence[str]) -> list[Variation]:
        found = [*self._of_values(), *self._of_labels(), *self._of_shapes()]
        # Random numbers fill a tensor in the order of its memory, so their places would differ.
        found += [] if random else self._of_layouts(in_place)
        found += self._of_calling()
        for variation in found:
            variation["name"] = re.sub(r"\W+", "_", variation["name"]).strip("_")
        return list({each["name"]: each for each in found if self._attempt(each)}.values())

    def many_rows(self) -> Variation | None:
        """Return a case with a long first axis and short others, if the oracle accepts one.

        Errors that a row shares average out over many rows, so a small bias shows best here.
        """
        if len(self.axes) < 2:
            return None
        others = [(axes, min(self._size(axes), _SHORT_SIZE)) for axes in self.axes[1:]]
        for size in _LONG_SIZES[1:][::-1]:
            sizes = [(self.axes[0], size), *others]
            # The first axis must be cheap to lengthen, as a batch is and a sequence may not be.
            if (
                self._elements(sizes) <= _USUAL_ELEMENTS
                and self._longest[0]
                and self._accepts(sizes)
            ):
                return self._called("many_rows", sizes)
        return None

    def _varied(self, name: str, values: str, of: Sequence[str], sizes: Sizes = ()) -> Variation:
        return {"name": name, "sizes": sizes or self._usual, "values": values, "of": of}

    def _called(self, name: str, sizes: Sizes = (), **calling: Any) -> Variation:
        return {"name": name, "sizes": sizes or self._usual, "calling": calling}

    def _of_values(self) -> Iterator[Variation]:
        example, varied = self._example, self._example.varied
        yield self._called("ordinary")
        yield from (self._varied(name, name, varied) for name in _TOGETHER if varied)
        for path in varied[:_MOST_TRIED_ALONE]:
            suffix = f"_{path}" * (len(varied) > 1)
            for name in _ALONE if suffix else ():
                yield self._varied(name + suffix, name, [path])
            if self._can_be_masked(path):
                yield from (self._varied(name + suffix, name, [path]) for name in _MASKS)
                for sizes in self._long_last_axis(path):
                    yield self._varied(f"masked_long_run{suffix}", "masked_run", [path], sizes)
        # An input that may change takes the values of another, as where a distance is zero.
        floats = [p for p, x in example.inputs.items() if x.is_floating_point()]
        pairs = itertools.combinations([*varied, *(p for p in floats if p not in varied)], 2)
        for first, second in itertools.islice(pairs, _MOST_PAIRS):
            alike = example.inputs[first].shape == example.inputs[second].shape
            if alike and first in varied and second not in example.masks:
                yield self._varied(f"{first}_equals_{second}", "equal", [second, first])
        for name in (name for name in VALUES if name.startswith("mask_") and example.masks):
            yield self._varied(name, name, example.masks)

    def _can_be_masked(self, path: str) -> bool:
        """Tell whether minus infinity works as a mask in this input.

        It does not if the function refuses it, or is elementwise.
        """
        plain = self._attempt(self._called(""))
        masked = self._attempt(self._varied("", "masked_run", [path]))
        if not (plain and masked):
            return bool(self._attempt(self._varied("", "masked_inf", [path])))
        nearly = self._attempt(self._varied("", "masked_run_1e9", [path]))
        if nearly and not _agree(masked[0], nearly[0]):  # As for the queries of attention.
            return False
        if len(self._example.varied) > 1:  # As in logaddexp, it may leave the others to decide.
            return True
        pairs = (
            (x, masked[0].get(name, x)) for name, x in plain[0].items() if isinstance(x, Tensor)
        )
        last = self._example.inputs[path].shape[-1:]
        return not all(
            x.shape[-1:] == last and x.dim() and identical(x[..., -1], y[..., -1]) for x, y in pairs
        )

    def _of_labels(self) -> Iterator[Variation]:
        for path in filter(self._can_be_ignored, self._example.labels):
            suffix = f"_{path}" * (len(self._example.labels) > 1)
            yield from (self._varied(name + suffix, name, [path]) for name in _IGNORED)
            for sizes in self._long_last_axis(path):
                yield self._varied(f"ignored_long_run{suffix}", "ignored_run", [path], sizes)

    def _can_be_ignored(self, path: str) -> bool:
        """Tell whether the oracle ignores such labels.

        Plain indexing would count -100 from the end.
        """
        variation = self._varied("", "ignored_all", [path])
        label = (self._example.classes(path) or 0) + self._example.ignore_index
        if label < 0 or self._example.ignore_index >= 0:
            return True
        ignored, wrapped = self._attempt(variation), self._attempt(variation | {"label": label})
        return not (ignored and wrapped and identical(ignored[0], wrapped[0]))

    def _of_shapes(self) -> Iterator[Variation]:
        for axes, longest in zip(self.axes, self._longest, strict=True):
            path, dim = axes[0]
            power = 1 << max(self._size(axes, self._usual) - 1, 1).bit_length()
            # Where the oracle wants an even size, the second of each pair may do.
            around = (power - 1, power - 2), (power + 1, power + 2)
            for choices in ((1, 2), (7, 6), *around, longest):
                for size in (size for size in choices if size > 0):
                    if self._accepts(sizes := self._with(axes, size)):
                        yield self._called(f"{path}_dim{dim}_size{size}", sizes)
                        break
        odd = [(axes, 5 + 2 * index) for index, axes in enumerate(self.axes)]
        if len(odd) > 1:
            yield self._called("all_sizes_odd", odd)

    def _of_layouts(self, in_place: Sequence[str]) -> Iterator[Variation]:
        inputs = self._example.inputs
        most_axes = max((x.dim() for x in inputs.values()), default=0)
        for layout in (name for name in LAYOUTS if most_axes >= FEWEST_AXES.get(name, 1)):
            variation = self._called(layout, layout=layout)
            if layout != "expanded":
                yield variation
            elif most_axes > 1 and not in_place:
                yield variation | {"values": layout, "of": self._example.varied}
        # A kernel that uses one input's strides for another is right if all have the same.
        for path in list(inputs)[:_MOST_TRIED_ALONE] if len(inputs) > 1 else ():
            layout = "transposed" if inputs[path].dim() > 1 else "strided"
            yield self._called(f"{layout}_{path}", layout=layout, laid_out=[path])

    def _of_calling(self) -> Iterator[Variation]:
        calling = self._called
        yield from (calling(order, order=order) for order in ("two_forwards", "refilled"))
        marked = [path for path, x in self._example.call.tensors().items() if x.requires_grad]
        results, _ = self._attempt({"name": "", "sizes": self._usual}) or ({}, 0)
        outputs = {name: x for name, x in results.items() if getattr(x, "requires_grad", False)}
        if not (marked and outputs):
            return
        most_axes = max(x.dim() for x in outputs.values())
        for layout in (name for name in LAYOUTS if most_axes >= FEWEST_AXES.get(name, 1)):
            upstream = "rows" if layout == "expanded" else "random"
            yield calling(f"upstream_{layout}", upstream=upstream, upstream_layout=layout)
        yield calling("upstream_of_sum", upstream="ones", upstream_layout="expanded")
        yield calling("upstream_sparse", upstream="sparse")
        yield calling("backward_twice", order="backward_twice")
        yield calling("no_grad", differentiated=[])
        yield calling("loss_scale", loss_scale=_LOSS_SCALE)
        for sizes in self._long(self.axes[0][0]) if self.axes else ():
            yield calling("loss_scale_long", sizes, loss_scale=_LOSS_SCALE)
            # Terms of one sign make a sum grow until a low precision no longer feels them.
            yield calling("upstream_of_sum_long", sizes, upstream="ones")
        for name in list(outputs)[:_MOST_TRIED_ALONE] if len(outputs) > 1 else ():
            yield calling(f"only_{name}_used", used=name)
        for path in marked[:_MOST_TRIED_ALONE] if len(marked) > 1 else ():
            yield calling(f"only_{path}_needs_grad", differentiated=[path])
            if len(marked) > 2:
                others = [each for each in marked if each != path]
                yield calling(f"{path}_frozen", differentiated=others)

    def _independent(self, alike: list[tuple[str, int]]) -> list[Axes]:
        """Split axes of one size into the groups that must vary together."""
        size = self._size(alike)

        def can_vary(axes: Axes) -> bool:
            return any(self._accepts([(axes, other)]) for other in (size + 2, 2 * size + 8))

        twice = len({path for path, _ in alike}) < len(alike)
        if not twice and can_vary(alike):
            return [alike]
        found: list[Axes] = []
        counts = range(1, len(alike)) if len(alike) <= _MOST_AXES_SPLIT else ()
        for axes in (axes for count in counts for axes in itertools.combinations(alike, count)):
            if not any(set(axes) & set(map(tuple, taken)) for taken in found) and can_vary(axes):
                found.append(axes)
        return found or ([alike] if twice and can_vary(alike) else [])

    def _long_size(self, axes: Axes) -> list[int]:
        """Return a list with the largest long size that is affordable, or an empty one."""
        found: list[int] = []
        work = before = 0
        for size in _LONG_SIZES:
            expected = work * work // before if before else 4 * work
            if self._elements(self._with(axes, size)) > _MOST_ELEMENTS or expected > _MOST_WORK:
                break
            for tried in (size, size - 1):
                if outcome := self._attempt({"name": "", "sizes": self._with(axes, tried)}):
                    found, before, work = [tried], work, outcome[1]
                    break
        return found

    def _long(self, axis: Sequence[str | int]) -> list[Sizes]:
        pairs = zip(self.axes, self._longest, strict=True)
        return [self._with(axes, size) for axes, sizes in pairs if axis in axes for size in sizes]

    def _long_last_axis(self, path: str) -> list[Sizes]:
        return self._long((path, self._example.inputs[path].dim() - 1))

    def _with(self, axes: Axes, size: int) -> Sizes:
        return [*(each for each in self._usual if each[0] != axes), (axes, size)]

    def _accepts(self, sizes: Sizes) -> bool:
        return self._attempt({"name": "", "sizes": sizes}) is not None

    def _size(self, axes: Axes, sizes: Sizes = ()) -> int:
        own = self._example.inputs[str(axes[0][0])].shape[int(axes[0][1])]
        return next((size for each, size in sizes if each == axes), own)

    def _elements(self, sizes: Sizes) -> int:
        new = {tuple(axis): size for axes, size in sizes for axis in axes}
        return sum(
            math.prod(new.get((path, dim), size) for dim, size in enumerate(x.shape))
            for path, x in self._example.inputs.items()
        )
