"""Finding the axes of an example that can vary, and the sizes that are worth a case."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from gradgauge.subjects.function.example import Axes, Example, Sizes
from gradgauge.subjects.function.variations import Variation

# Sizes just past a power of two, at which a kernel's last block is nearly empty.
_LONG_SIZES = (259, 1031, 4099)
# Past what 16 bits hold with and without a sign. The second is also the limit of a card's grid.
_PAST_16_BITS = (32_771, 65_539)
_SHORT_SIZE = 16
_MANY_ROWS, _MANY_COLUMNS = (67, 259, 1021), 256  # The shorter ones show what the last will cost.
# The elements that an ordinary variation may have, those that a long one may, and those that one
# past 16 bits may if a module's weights fix its other axes.
_USUAL_ELEMENTS, _LONG_ELEMENTS, _MOST_ELEMENTS = 1 << 18, 1 << 20, 9 << 20
# What the oracle's forward pass may compute for a long one, counting 2,000 for each operation.
_MOST_WORK = 40_000_000
# A subject's work is measured at these sizes, and may then be expected to reach this much.
_TRIAL_SIZES, MOST_WORK_OF_A_SUBJECT = (128, 512), 400_000_000
_MOST_AXES_SPLIT = 8
OFFSET_LIMIT = 1 << 31
_FEWEST_COPIED_ROWS = 32


class Trial(NamedTuple):
    """What the oracle's forward pass did on one variation."""

    results: dict[str, Any]
    work: int
    draws: bool  # Whether it drew random numbers.
    shapes: dict[str, Sequence[int]]  # Of the inputs.


Attempt = Callable[[Variation], Trial | None]  # It gives None if the oracle refuses.


class Sizer:
    """Knows which sizes the oracle accepts and can afford.

    Attributes:
        axes: The groups of axes that vary together.
        usual: The sizes of the variations that do not vary a size.
        odd: Small odd sizes of which no two are alike, if the oracle accepts them.
    """

    def __init__(self, example: Example, attempt: Attempt) -> None:
        self._example, self._attempt = example, attempt
        self.longest = cache(self._longest)
        self.axes = [axes for alike in example.axes_by_size() for axes in self._independent(alike)]
        self.usual: list[tuple[Axes, int]] = []
        for axes in self.axes:  # From a large example, a few rows are enough for most purposes.
            own, excess = example.size(axes), example.elements(self.usual) / _USUAL_ELEMENTS
            size = max(own // max(math.ceil(excess), 1), _SHORT_SIZE)
            if (size < own or not own) and self._accepts([*self.usual, (axes, size)]):
                self.usual.append((axes, size))
        odd = [(axes, 5 + 2 * index) for index, axes in enumerate(self.axes)]
        self.odd: Sizes = odd if len(odd) > 1 and self._accepts(odd) else ()
        self.too_slow: list[str] = []  # The axes that did not get past 16 bits.

    def shapes(self) -> Iterator[Variation]:
        """Yield the variations of size, all of which the oracle has accepted."""
        for index, axes in enumerate(self.axes):
            name = self._example.name(axes)
            own = dict(self.usual).get(axes) or self._example.size(axes)
            power = 1 << max(own - 1, 1).bit_length()
            # Where the oracle wants an even size, the second of each pair may do. Code that needs
            # whole blocks can take only the multiple.
            near = (power - 1, power - 2), (power + 1, power + 2)
            for choices in ((1, 2), (7, 6), *near, (3 * own,)):
                fitting = (n for n in choices if n > 0 and self._accepts(self._with(axes, n)))
                for size in itertools.islice(fitting, 1):
                    yield {"name": f"{name}_size{size}", "sizes": self._with(axes, size)}
            for sizes in self.longest(index) + self._past_16_bits(axes):
                yield {"name": f"{name}_size{sizes[-1][1]}", "sizes": sizes, "slow": True}
        if self.odd:
            yield {"name": "all_sizes_odd", "sizes": self.odd}
        yield from self._many_rows()

    def long_along(self, path: str, dim: int) -> list[Sizes]:
        """Return a list with the sizes at which this axis is long, or an empty one."""
        indices = (index for index, axes in enumerate(self.axes) if (path, dim) in axes)
        return [sizes for index in indices for sizes in self.longest(index)]

    def past_32_bits(self) -> Variation | None:
        """Return a few rows, and how many copies of them make an input of over 2^31 elements."""
        if not self.axes:
            return None
        trials = [self._trial(self._with(self.axes[0], rows)) for rows in (3, 6)]
        if trials[0] is None or trials[1] is None:
            return None
        few, more = (each.shapes for each in trials if each)
        growth = {
            p: [b // a for a, b in zip(few[p], more[p], strict=True)] for p in few if all(few[p])
        }
        copied = {path: f.index(2) for path, f in growth.items() if math.prod(f) == 2}
        if not copied:
            return None
        width = max(math.prod(few[path]) // 3 for path in copied)
        # A mean over a power of two of copies is exact, and odd rows do not line up with 2^31.
        copies = 1 << max((OFFSET_LIMIT // (width * _FEWEST_COPIED_ROWS)).bit_length() - 1, 1)
        rows = (OFFSET_LIMIT // (width * copies) + 1) | 1
        calling = {"copies": copies, "copied": copied}
        return {"name": "over_2_31", "sizes": self._with(self.axes[0], rows), "calling": calling}

    def _many_rows(self) -> Iterator[Variation]:
        """Yield a case with many rows and many columns, if the oracle accepts one.

        Errors that a row or a column shares average out then, so a small bias shows best here.
        """
        if len(self.axes) < 2:
            return
        first, *middle, last = self.axes
        others = self._shortened(middle, 2)
        for columns in ([(last, _MANY_COLUMNS)], []):
            found = self._climb(first, [*others, *columns], _MANY_ROWS, _LONG_ELEMENTS)
            if len(found) == len(_MANY_ROWS):
                yield {"name": "many_rows", "sizes": found[-1], "slow": True}
                return

    def _shortened(self, groups: Sequence[Axes], short: int) -> Sizes:
        """Give each of these axes this size or twice as much, as far as the oracle allows."""
        found: Sizes = []
        for axes in groups:
            smaller = (size for size in (short, 2 * short) if size < self._example.size(axes))
            found = next(filter(self._accepts, ([*found, (axes, n)] for n in smaller)), found)
        return found

    def _independent(self, alike: list[tuple[str, int]]) -> list[Axes]:
        """Split axes of one size into the groups that must vary together."""
        size = self._example.size(alike)

        def can_vary(axes: Axes) -> bool:
            others = [(axes, other) for other in (size + 2, 2 * size + 8, 2 * size)]
            if self._example.elements(others[:1]) > _LONG_ELEMENTS:  # The rest is cut down later.
                others = [(axes, min(size // 2, n) or 2) for n in (_SHORT_SIZE, _MANY_COLUMNS)]
            return any(self._accepts([each]) for each in others)

        twice = len({path for path, _ in alike}) < len(alike)
        if not twice and can_vary(tuple(alike)):
            return [tuple(alike)]
        found: list[Axes] = []
        counts = range(1, len(alike)) if len(alike) <= _MOST_AXES_SPLIT else ()
        for axes in (axes for count in counts for axes in itertools.combinations(alike, count)):
            if not any(set(axes) & set(map(tuple, taken)) for taken in found) and can_vary(axes):
                found.append(axes)
        return found or ([tuple(alike)] if twice and can_vary(tuple(alike)) else [])

    def _longest(self, index: int) -> list[Sizes]:
        """Return a list with the largest long size that is affordable, or an empty one."""
        axes = self.axes[index]
        others = [each for each in self.usual if each[0] != axes]
        return self._climb(axes, others, _LONG_SIZES, _LONG_ELEMENTS)[-1:]

    def _past_16_bits(self, axes: Axes) -> list[Sizes]:
        """Lengthen one axis while the others are as short as they must be, and can be."""
        for short in (4, 2, 1):
            others = self._shortened([each for each in self.axes if each != axes], short)
            # An axis of 1 may mean something else, as a single class does, so it is a last resort.
            most = _LONG_ELEMENTS if short > 2 else _MOST_ELEMENTS // 2
            if self._example.elements([*others, (axes, _PAST_16_BITS[-1])]) <= most:
                break
        ladder = (*_LONG_SIZES, 16_387, *_PAST_16_BITS)
        found = self._climb(axes, others, ladder, _MOST_ELEMENTS)
        found = [sizes for sizes in found if sizes[-1][1] >= _PAST_16_BITS[0] - 1]
        self.too_slow += [self._example.name(axes)] * (len(found) < len(_PAST_16_BITS))
        return found

    def _climb(self, axes: Axes, others: Sizes, ladder: Sequence[int], most: int) -> list[Sizes]:
        """Return the sizes that the oracle accepts, up to where the next would take too long."""
        found: list[Sizes] = []
        works: list[tuple[int, int]] = []
        for size in ladder:
            if self._example.elements([*others, (axes, size)]) > most:
                break
            if expected_work(works, size) > _MOST_WORK * max(most // _LONG_ELEMENTS // 2, 1):
                break
            for tried in (size, size - 1, size + -size % max(self._example.size(axes), 1)):
                if trial := self._trial(sizes := [*others, (axes, tried)]):
                    found.append(sizes)
                    works.append((tried, trial.work))
                    break
            else:
                break
        return found

    def _with(self, axes: Axes, size: int) -> Sizes:
        return [*(each for each in self.usual if each[0] != axes), (axes, size)]

    def _trial(self, sizes: Sizes) -> Trial | None:
        return self._attempt({"name": "", "sizes": sizes})

    def _accepts(self, sizes: Sizes) -> bool:
        return self._trial(sizes) is not None


def shorter(variation: Variation) -> Iterator[tuple[float, Variation]]:
    """For a variation with a long axis, yield two shorter ones with their shares of its length."""
    if variation.get("slow") and variation["sizes"]:
        *others, (axes, length) = variation["sizes"]
        for size in _TRIAL_SIZES if length > 2 * _TRIAL_SIZES[-1] else ():
            yield size / length, {"name": "", "sizes": [*others, (axes, size)]}


def expected_work(works: Sequence[tuple[float, int]], size: float) -> float:
    """Extend the growth between the last two sizes, which is taken to be at least linear."""
    if not works:
        return 0.0
    (small, less), (large, more) = works[max(len(works) - 2, 0)], works[-1]
    power = math.log(max(more, 1) / max(less, 1)) / math.log(large / small) if large > small else 1
    return float(more * (size / large) ** max(power, 1))
