"""Finding the other settings of a function's options that its oracle accepts."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from gradgauge.core.tensors import identical
from gradgauge.subjects.function.example import Sizes
from gradgauge.subjects.function.options import NONSENSE, Option
from gradgauge.subjects.function.sizing import Attempt, Trial
from gradgauge.subjects.function.variations import Setting, Variation

_MOST_VALUES, _MOST_PAIRS = 6, 40


class Settings:
    """Tries each option's other values, alone and in pairs.

    Args:
        options: Those that both implementations take.
        words: The choices that an option which is a string may have.
        attempt: Runs the oracle.
        sizes: The usual sizes of the inputs.
    """

    def __init__(
        self, options: Sequence[Option], words: list[str], attempt: Attempt, sizes: Sizes
    ) -> None:
        self._words, self._attempt, self._sizes = words, attempt, sizes
        self._plain = self._trial([])
        self.values = [(option, self._accepted(option)) for option in options]

    def variations(self, odd_sizes: Sizes) -> Iterator[Variation]:
        """Yield each value alone and in pairs, and each flag or choice also at `odd_sizes`.

        Pairs with a flag or a choice come first, since those choose the code that runs.
        """
        alone = [
            [(each.place, each.name, each.stored(x)) for x in found] for each, found in self.values
        ]
        pairs = [
            (rank, pair)
            for first, second in itertools.combinations(alone, 2)
            for pair in itertools.product(first, second)
            for rank in [sum(map(_rank, pair, (first, second)))]
        ]
        chosen = [pair for _, pair in sorted(pairs, key=lambda each: each[0])[:_MOST_PAIRS]]
        singles = [[each] for own in alone for each in own]
        found = [self._variation(each) | {"slow": len(each) > 1} for each in (*singles, *chosen)]
        # The code that a flag chooses has a last block of its own.
        for each in (each for each in singles if odd_sizes and not _is_a_number(each[0])):
            variation = self._variation(each)
            found.append(variation | {"name": f"{variation['name']}_sizes_odd", "sizes": odd_sizes})
        for variation in found:
            if trial := self._attempt(variation):
                draws = trial.draws and not (self._plain and self._plain.draws)
                yield variation | {"calling": {"draws": draws}}

    def _accepted(self, option: Option) -> list[Any]:
        def trial(value: Any) -> Trial | None:
            return self._trial([(option.place, option.name, option.stored(value))])

        found = [value for value in option.safe_values() if trial(value)]
        if self._plain is None:
            return found
        # The trusted code may ignore an option, or treat every unknown word as its default.
        ignored = [self._plain, trial(NONSENSE) if isinstance(option.value, str) else None]
        ignored = [] if option.is_an_axis else ignored  # -1 and 1 may be the same axis.
        most_axes = max(map(len, self._plain.shapes.values()))
        for value in option.guesses(self._words, most_axes):
            if (new := trial(value)) and not any(
                old and identical(new.results, old.results) for old in ignored
            ):
                found.append(value)
        return found[:_MOST_VALUES]

    def _variation(self, settings: Sequence[Setting]) -> Variation:
        name = "_and_".join(map(_worded, settings))
        name = name if [place for place, *_ in settings] == ["mode"] else f"with_{name}"
        return {"name": name, "sizes": self._sizes, "options": settings}

    def _trial(self, settings: Sequence[Setting]) -> Trial | None:
        return self._attempt(self._variation(settings))


def _rank(setting: Setting, among: Sequence[Setting]) -> int:
    return _is_a_number(setting) * (1 + among.index(setting))


def _is_a_number(setting: Setting) -> bool:
    return type(setting[2]) in (int, float)


def _worded(setting: Setting) -> str:
    place, name, value = setting
    if place == "mode":
        return "train" if value else "eval"
    value = value["member"] if isinstance(value, dict) else value
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return f"{name}_{'minus_' * text.startswith('-')}{text.lstrip('-')}"
