"""Hunting for a variant's worst small input with Hypothesis, and shrinking it."""

import contextlib
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import hypothesis
import torch
from hypothesis import Phase
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase

from gradgauge.cases import Group
from gradgauge.core.call import DTYPES, Call
from gradgauge.declarations.hard import HardInputs
from gradgauge.declarations.regimes import STOCK
from gradgauge.declarations.routine import Routine
from gradgauge.engine import evaluate
from gradgauge.metrics.definitions import ACCURACY
from gradgauge.numerics.checks import WORST
from gradgauge.reproducing.recorded import WORKLOAD
from gradgauge.reproducing.saved_case import SavedCase, write_case
from gradgauge.reproducing.shrinkable import DeclaredInput
from gradgauge.reproducing.shrinking import Fault, shrink
from gradgauge.results.records import Result

_MOST_ROWS, _EXTRA_COLUMNS = 4, 12
_MOST_DRAWN = 127  # For each tensor. A module may fix a width that needs more, which repeat.
_LARGEST_VALUE = 100.0
_EXAMPLES_IN_A_ROUND = 300
# Once there is a failure, the rest of the time is kept for shrinking it.
_SHARE_FOR_HUNTING = 0.6


@dataclass(frozen=True)
class Catch:
    candidate: DeclaredInput
    case: SavedCase
    result: Result

    @property
    def severity(self) -> float:
        """An input that could not be checked ranks below every other."""
        if self.result.status == "error" and not self.result.blames_the_setup:
            return WORST
        return self.result.metrics["bound_used"].value if self.result.checked else -0.5


class _Stop(BaseException):
    """Ends a round. Hypothesis would take an ordinary exception for a failing example."""


def search(
    routine: Routine,
    group: Group,
    seconds: float,
    folder: Path,
    announce: Callable[[str | None], None] = lambda variant: None,
) -> Result:
    """Save the worst input found for the group's one variant in `folder`, and return its result."""
    hunt = _Hunt(routine, group, announce)
    catch = hunt.run(seconds)
    result = replace(catch.result, setting=group.setting, seed=group.seed)
    if result.status != "unavailable":
        result.record("inputs_tried", hunt.tried)
        closest = max(result.checks, key=lambda check: check.bound_used, default="")
        finding = result.reason or str(closest)
        result.saved_case = str(write_case(replace(catch.case, finding=finding), folder))
    return result


class _Hunt:
    def __init__(self, routine: Routine, group: Group, announce: Any) -> None:
        self._routine, self._announce, self._seed = routine, announce, group.seed
        # As `verify --case` will replay it.
        self._group = Group(replace(group.setting, workload=WORKLOAD), group.variants)
        self._forms = routine.searched_inputs(group.variants[0], group.setting.dtype)
        # Carries each round's best inputs into the next.
        self._database = InMemoryExampleDatabase()
        self._seeds = random.Random(group.seed)
        self._catch: Catch | None = None
        self.tried = 0

    def run(self, seconds: float) -> Catch:
        self._round(1, lambda: False)  # Compiles, which must not use up the time.
        start = time.monotonic()

        def spent() -> float:
            return (time.monotonic() - start) / seconds

        def hunted_enough() -> bool:
            severity = self._worst.severity
            over = severity == WORST or self._worst.result.status == "unavailable"
            return over or spent() > (_SHARE_FOR_HUNTING if severity > 1 else 1)

        # In rounds, because Hypothesis begins to climb only halfway through its examples.
        while not hunted_enough():
            self._round(_EXAMPLES_IN_A_ROUND, hunted_enough)
        if self._worst.severity > 1:
            self._shrink(lambda: spent() > 1)
        return self._worst

    @property
    def _worst(self) -> Catch:
        assert self._catch is not None
        return self._catch

    def _round(self, examples: int, over: Callable[[], bool]) -> None:
        @hypothesis.settings(
            database=self._database,
            max_examples=examples,
            deadline=None,
            derandomize=False,
            phases=(Phase.reuse, Phase.generate, Phase.target),
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        # Outside the settings, a seed would switch the database off.
        @hypothesis.seed(self._seeds.getrandbits(64))
        @hypothesis.given(st.composite(self._draw)())
        def attempt(candidate: DeclaredInput) -> None:
            if over():
                raise _Stop
            catch = self._check(candidate)
            hypothesis.target(math.log1p(catch.severity))
            if self._catch is None or catch.severity > self._catch.severity:
                self._catch = catch

        with contextlib.suppress(_Stop):
            attempt()

    def _shrink(self, over: Callable[[], bool]) -> None:
        fault = Fault(self._worst.result)

        def still_fails(candidate: DeclaredInput) -> bool:
            if fault.shows_in((catch := self._check(candidate)).result):
                self._catch = catch
            return self._catch is catch

        shrink(self._worst.candidate, still_fails, over)

    def _check(self, candidate: DeclaredInput) -> Catch:
        self.tried += 1
        setting, (variant,) = self._group.setting, self._group.variants
        inputs = Call(candidate.inputs()).to("cpu", DTYPES[setting.dtype]).inputs
        options = dict(candidate.form.options)
        case = SavedCase(setting.routine, variant, setting.dtype, options, inputs)
        routine = case.added_to(self._routine)
        (result,) = evaluate(routine, self._group, ACCURACY, thorough=True, announce=self._announce)
        return Catch(candidate, case, result)

    def _draw(self, draw: Any) -> DeclaredInput:
        form: HardInputs = draw(st.sampled_from(self._forms))
        rows = draw(st.integers(1, _MOST_ROWS))
        columns = form.fewest_columns + draw(st.integers(0, _EXTRA_COLUMNS))
        candidate = DeclaredInput(form, rows, columns, self._seed + draw(st.integers(0, 255)))
        number = _values(form)
        values = tuple(
            _repeated([draw(number) for _ in range(min(shape.numel(), _MOST_DRAWN))], shape)
            for shape in candidate.shapes()
        )
        return replace(candidate, values=values)


def _repeated(numbers: list[float], shape: torch.Size) -> torch.Tensor:
    places = torch.arange(shape.numel()) % max(len(numbers), 1)
    return torch.tensor(numbers)[places].reshape(shape)


def _values(form: HardInputs) -> st.SearchStrategy[float]:
    """Draw eighths, which read well, any float32 from 2^-20 up, or a regime's special value."""
    eighths = st.integers(-8 * int(_LARGEST_VALUE), 8 * int(_LARGEST_VALUE)).map(lambda n: n / 8)
    sizes = st.floats(2.0**-20, _LARGEST_VALUE, width=32)
    specials = {STOCK[name].special for name in form.regimes}
    planted = st.sampled_from(
        sorted({0.0, *(value for value in specials if value is not None)}, reverse=True)
    )
    return st.one_of(eighths, sizes, sizes.map(lambda size: -size), planted)
