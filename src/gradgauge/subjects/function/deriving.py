"""Finding the variations of an example that its oracle accepts."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.layouts import FEWEST_AXES, LAYOUTS
from gradgauge.core.tensors import identical
from gradgauge.subjects.function.example import Example, Sizes
from gradgauge.subjects.function.integers import Lengths
from gradgauge.subjects.function.recipes import SizedExample
from gradgauge.subjects.function.sizing import Attempt, Sizer
from gradgauge.subjects.function.variations import IGNORED, MASKING, VALUES, Variation

_MOST_TRIED_ALONE, _MOST_PAIRS = 4, 12
_LOSS_SCALE = 1024.0
_TOGETHER = (
    *("tiny", "small", "large", "huge", "zeros", "sparse", "heavy_tails", "very_large", "offset"),
    *("small_offset", "negative_offset", "zero_rows", "constant_rows", "ties"),
)
# Among several inputs, these are tried on each one alone too.
_ALONE = ("small", "large", "zeros", "zero_rows")
_WITHIN_THE_UNIT_RANGE = ("tiny", "small", "zeros", "sparse", "zero_rows", "constant_rows", "ties")


class Deriver:
    """Proposes hard values, sizes, layouts and ways of calling, and lets the oracle choose."""

    def __init__(self, example: Example, attempt: Attempt) -> None:
        self._example, self._attempt, self.sizer = example, attempt, Sizer(example, attempt)
        self._has_a_recipe = isinstance(example, SizedExample)
        self._plain = attempt(self._called(""))

    def variations(self, *, random: bool, in_place: Sequence[str]) -> list[Variation]:
        values = [*self._of_normal_draws()] if self._has_a_recipe else [*self._of_inputs()]
        # Random numbers fill a tensor in the order of its memory, so their places would differ.
        calls = [*(() if random else self._of_layouts(in_place)), *self._of_calling()]
        return [
            *filter(self._attempt, [self._called("ordinary"), *values]),
            *self.sizer.shapes(),
            *filter(self._attempt, calls),
        ]

    def _varied(self, name: str, values: str, of: Sequence[str], sizes: Sizes = ()) -> Variation:
        return self._called(name, sizes) | {"values": values, "of": of}

    def _called(self, name: str, sizes: Sizes = (), **calling: Any) -> Variation:
        """Only the long variations come with sizes of their own."""
        usual = self.sizer.usual
        return {"name": name, "sizes": sizes or usual, "calling": calling, "slow": bool(sizes)}

    def _of_normal_draws(self) -> Iterator[Variation]:
        for name in _TOGETHER:
            variation = self._varied(name, name, self._example.floats)
            trial = self._attempt(variation)
            if trial and not (self._plain and identical(trial.results, self._plain.results)):
                yield variation

    def _of_inputs(self) -> Iterator[Variation]:
        example = self._example
        yield from self._of_values()
        yield from self._of_signs()
        yield from self._of_labels()
        for name in (name for name in VALUES if name.startswith("mask_") and example.masks):
            yield self._varied(name, name, list(example.masks))
        for path in (p for p, meaning in example.integers.items() if isinstance(meaning, Lengths)):
            yield self._varied(f"short_{path}", "short", [path])

    def _of_values(self) -> Iterator[Variation]:
        example, varied = self._example, self._example.varied

        def able(name: str, paths: Sequence[str]) -> list[str]:
            return [p for p in paths if p not in example.bounded or name in _WITHIN_THE_UNIT_RANGE]

        yield from (
            self._varied(name, name, of) for name in _TOGETHER if (of := able(name, varied))
        )
        if bounded := [path for path in example.bounded if path in varied]:
            yield self._varied("ones_and_zeros", "ones_and_zeros", bounded)
        for path in varied[:_MOST_TRIED_ALONE]:
            suffix = f"_{path}" * (len(varied) > 1)
            for name in (name for name in _ALONE if suffix and able(name, [path])):
                yield self._varied(name + suffix, name, [path])
            if path not in example.bounded and self._can_be_masked(path):
                yield from (self._varied(name + suffix, name, [path]) for name in MASKING)
                for sizes in self._long_last_axis(path):
                    yield self._varied(f"masked_long_run{suffix}", "masked_run", [path], sizes)
        # An input that may change takes the values of another, as where a distance is zero.
        pairs = itertools.combinations(dict.fromkeys([*varied, *example.floats]), 2)
        for first, second in itertools.islice(pairs, _MOST_PAIRS):
            if example.inputs[first].shape == example.inputs[second].shape and first in varied:
                yield self._varied(f"{first}_equals_{second}", "equal", [second, first])

    def _of_signs(self) -> Iterator[Variation]:
        """Try the other sign, unless the trusted code needs an input to stay within [0, 1]."""
        for path in self._example.of_one_sign[: 2 * _MOST_TRIED_ALONE]:
            above_one = self._varied("", "above_one", [path])
            if path not in self._example.bounded:
                yield self._varied(f"mixed_signs_{path}", "mixed_signs", [path])
            elif self._attempt(above_one):
                variation = self._varied(f"mixed_signs_{path}", "mixed_signs", [path])
                yield variation | {"control": above_one}

    def _can_be_masked(self, path: str) -> bool:
        """Tell whether minus infinity works as a mask in this input.

        It does not if the function refuses it, or is elementwise.
        """
        plain = self._plain
        masked = self._attempt(self._varied("", "masked_run", [path]))
        if not (plain and masked):
            return bool(self._attempt(self._varied("", "masked_inf", [path])))
        nearly = self._attempt(self._varied("", "masked_run_1e9", [path]))
        if nearly and not _agree(
            masked.results, nearly.results
        ):  # As for the queries of attention.
            return False
        if len(self._example.varied) > 1:  # As in logaddexp, it may leave the others to decide.
            return True
        pairs = (
            (x, masked.results.get(name, x))
            for name, x in plain.results.items()
            if isinstance(x, Tensor)
        )
        last = self._example.inputs[path].shape[-1:]
        return not all(
            x.shape[-1:] == last and x.dim() and identical(x[..., -1], y[..., -1]) for x, y in pairs
        )

    def _of_labels(self) -> Iterator[Variation]:
        for path in filter(self._can_be_ignored, self._example.labels):
            suffix = f"_{path}" * (len(self._example.labels) > 1)
            yield from (self._varied(name + suffix, name, [path]) for name in IGNORED)
            for sizes in self._long_last_axis(path):
                yield self._varied(f"ignored_long_run{suffix}", "ignored_run", [path], sizes)

    def _can_be_ignored(self, path: str) -> bool:
        """Tell whether the oracle ignores such labels.

        Plain indexing would count -100 from the end. Indices that are not one for each row of
        another input are not even tried, since a kernel such as CTC's would write out of bounds.
        """
        labels, inputs = self._example.inputs[path], self._example.inputs
        others = (x for name, x in inputs.items() if name != path)
        rows = {x.numel() // (size or 1) for x in others for size in (*x.shape, 1)}
        if labels.numel() not in rows and labels.min() >= 0:
            return False
        variation = self._varied("", "ignored_all", [path])
        label = self._example.integers[path].extent + self._example.ignore_index
        if label < 0 or self._example.ignore_index >= 0:
            return True
        ignored, wrapped = self._attempt(variation), self._attempt(variation | {"label": label})
        return not (ignored and wrapped and identical(ignored.results, wrapped.results))

    def _of_layouts(self, in_place: Sequence[str]) -> Iterator[Variation]:
        inputs = self._example.inputs
        most_axes = max((x.dim() for x in inputs.values()), default=0)
        for layout in (name for name in LAYOUTS if most_axes >= FEWEST_AXES.get(name, 1)):
            variation = self._called(layout, layout=layout)
            if layout != "expanded":
                yield variation
            elif most_axes > 1 and not in_place and not self._has_a_recipe:
                yield variation | {"values": layout, "of": self._example.varied}
        # A kernel that uses one input's strides for another is right if all have the same.
        for path in list(inputs)[:_MOST_TRIED_ALONE] if len(inputs) > 1 else ():
            layout = "transposed" if inputs[path].dim() > 1 else "strided"
            yield self._called(f"{layout}_{path}", layout=layout, laid_out=[path])

    def _of_calling(self) -> Iterator[Variation]:
        calling = self._called
        yield from (calling(order, order=order) for order in ("two_forwards", "refilled"))
        marked = [path for path, x in self._example.call.tensors().items() if x.requires_grad]
        results = self._plain.results if self._plain else {}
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
        for sizes in self.sizer.longest(0) if self.sizer.axes else ():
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

    def _long_last_axis(self, path: str) -> list[Sizes]:
        return self.sizer.long_along(path, self._example.inputs[path].dim() - 1)


def named(variations: Sequence[Variation]) -> list[Variation]:
    """Give each variation a name that a workload can have, and keep one of each name."""
    names = (re.sub(r"\W+", "_", each["name"]).strip("_") for each in variations)
    pairs = zip(names, variations, strict=True)
    return list({name: each | {"name": name} for name, each in pairs}.values())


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
