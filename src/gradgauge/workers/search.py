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

from gradgauge.cases import Setting
from gradgauge.declarations.hard import HardInputs
from gradgauge.declarations.names import DTYPES
from gradgauge.declarations.regimes import STOCK
from gradgauge.errors import Unavailable, describe
from gradgauge.grading.checks import WORST, Check
from gradgauge.measurements.kinds import open_trial
from gradgauge.measurements.trial import copy_inputs
from gradgauge.results.specimen import WORKLOAD, Specimen, write_specimen
from gradgauge.workers.job import Job
from gradgauge.workers.shrinking import Recipe, shrink

_MOST_ROWS, _EXTRA_COLUMNS = 4, 12
_LARGEST_VALUE = 100.0
_EXAMPLES_IN_A_ROUND = 300
# Once there is a failure, the rest of the time is kept for shrinking it.
_SHARE_FOR_HUNTING = 0.6
# Shrinking may trade this much of a fault's size for a smaller input.
_SEVERITY_KEPT = 0.1


@dataclass(frozen=True)
class Catch:
    recipe: Recipe
    specimen: Specimen
    checks: list[Check]

    @property
    def severity(self) -> float:
        return max(check.bound_used for check in self.checks)


class _Stop(BaseException):
    """Not an Exception, which Hypothesis would take for a failing example."""


def search(job: Job, seconds: float, seed: int, folder: Path) -> None:
    """Each variant's result is that of the worst input found. It is saved in `folder`."""
    with job.shared():
        for variant, result in job.remaining():
            with job.blaming(variant.name):
                hunt = _Hunt(job, variant.name, seed)
                catch = hunt.run(seconds)
                result.judge(catch.checks)
                result.record("inputs_tried", hunt.tried)
                finding = str(max(catch.checks, key=lambda check: check.bound_used))
                result.specimen = str(
                    write_specimen(replace(catch.specimen, finding=finding), folder)
                )


class _Hunt:
    def __init__(self, job: Job, variant: str, seed: int) -> None:
        self._job, self._variant, self._seed = job, variant, seed
        self._setting: Setting = replace(job.setting, workload=WORKLOAD)
        self._forms = job.routine.searched_inputs(variant, job.setting.dtype)
        # Carries each round's best inputs into the next.
        self._database = InMemoryExampleDatabase()
        self._seeds = random.Random(seed)
        self._catch: Catch | None = None
        self.tried = 0

    def run(self, seconds: float) -> Catch:
        self._round(1, lambda: False)  # Compiles, which must not use up the time.
        start = time.monotonic()

        def spent() -> float:
            return (time.monotonic() - start) / seconds

        def hunted_enough() -> bool:
            severity = self._worst.severity
            return severity == WORST or spent() > (_SHARE_FOR_HUNTING if severity > 1 else 1)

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
        def attempt(recipe: Recipe) -> None:
            if over():
                raise _Stop
            catch = self._check(recipe)
            hypothesis.target(math.log1p(catch.severity))
            if self._catch is None or catch.severity > self._catch.severity:
                self._catch = catch

        with contextlib.suppress(_Stop):
            attempt()

    def _shrink(self, over: Callable[[], bool]) -> None:
        wanted = max(self._worst.severity * _SEVERITY_KEPT, math.nextafter(1, 2))

        def still_fails(recipe: Recipe) -> bool:
            if over():
                raise _Stop
            catch = self._check(recipe)
            if catch.severity >= wanted:
                self._catch = catch
            return self._catch is catch

        with contextlib.suppress(_Stop):
            shrink(self._worst.recipe, still_fails)

    def _check(self, recipe: Recipe) -> Catch:
        self.tried += 1
        self._job.announce(self._variant)
        routine, dtype = self._setting.routine, self._setting.dtype
        inputs = copy_inputs(recipe.inputs(), DTYPES[dtype], "cpu")
        specimen = Specimen(routine, self._variant, dtype, dict(recipe.form.options), inputs)
        trial = open_trial(specimen.added_to(self._job.routine), self._setting)
        trial.consult_oracle()
        try:
            checks = trial.check_thoroughly(self._job.routine.variant(self._variant))
        except Unavailable:
            raise
        except Exception as error:
            checks = [Check("call", WORST, f"raises {describe(error)}")]
        return Catch(recipe, specimen, checks)

    def _draw(self, draw: Any) -> Recipe:
        form: HardInputs = draw(st.sampled_from(self._forms))
        rows = draw(st.integers(1, _MOST_ROWS))
        columns = form.fewest_columns + draw(st.integers(0, _EXTRA_COLUMNS))
        recipe = Recipe(form, rows, columns, self._seed + draw(st.integers(0, 255)))
        number = _values(form)
        values = tuple(
            torch.tensor([draw(number) for _ in range(shape.numel())]).reshape(shape)
            for shape in recipe.shapes()
        )
        return replace(recipe, values=values)


def _values(form: HardInputs) -> st.SearchStrategy[float]:
    """Eighths, which read well, or any float32 from 2^-20 up; and the regimes' special values."""
    eighths = st.integers(-8 * int(_LARGEST_VALUE), 8 * int(_LARGEST_VALUE)).map(lambda n: n / 8)
    sizes = st.floats(2.0**-20, _LARGEST_VALUE, width=32)
    specials = {STOCK[name].special for name in form.regimes}
    planted = st.sampled_from(
        sorted({0.0, *(value for value in specials if value is not None)}, reverse=True)
    )
    return st.one_of(eighths, sizes, sizes.map(lambda size: -size), planted)
