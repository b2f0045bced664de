"""Hunting for a variant's worst small input with Hypothesis, and shrinking it."""

import contextlib
import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import hypothesis
import torch
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase
from torch import Tensor
from torch.utils._pytree import tree_map_only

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

_MOST_ROWS, _EXTRA_COLUMNS = 4, 12
_LARGEST_VALUE = 100.0
_SHARE_FOR_HUNTING = 0.6
# Shrinking may trade this much of a fault's size for a smaller input.
_SEVERITY_KEPT = 0.1


@dataclass(frozen=True)
class Catch:
    specimen: Specimen
    checks: list[Check]

    @property
    def severity(self) -> float:
        return max(check.bound_used for check in self.checks)


class _OutOfTime(BaseException):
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
        self._database = InMemoryExampleDatabase()
        self._catch: Catch | None = None
        self._deadline = math.inf
        self._wanted = math.inf  # While hunting, nothing counts as a failure.
        self.tried = 0

    def run(self, seconds: float) -> Catch:
        self._explore(1, math.inf)  # Compiles, which must not use up the time.
        start = time.monotonic()
        self._explore(10**9, start + _SHARE_FOR_HUNTING * seconds)
        assert self._catch is not None
        if self._catch.severity > 1:
            # The database replays the hunt's best inputs, which now fail and are shrunk.
            self._wanted = max(self._catch.severity * _SEVERITY_KEPT, math.nextafter(1, 2))
        self._explore(10**9, start + seconds)
        return self._catch

    def _explore(self, examples: int, deadline: float) -> None:
        self._deadline = deadline

        @hypothesis.settings(
            database=self._database,
            max_examples=examples if self._wanted < math.inf else min(examples, 300),
            deadline=None,
            derandomize=False,
            report_multiple_bugs=False,
            phases=[phase for phase in hypothesis.Phase if phase.name != "explain"],
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(st.composite(self._draw_specimen)())
        def attempt(specimen: Specimen) -> None:
            self._attempt(specimen)

        # In rounds, because Hypothesis begins to climb only halfway through its examples.
        with contextlib.suppress(_OutOfTime, _Found):
            attempt()
            while examples > 1:
                attempt()

    def _attempt(self, specimen: Specimen) -> None:
        hunting = self._wanted == math.inf
        cannot_get_worse = hunting and self._catch is not None and self._catch.severity == WORST
        if cannot_get_worse or time.monotonic() > self._deadline:
            raise _OutOfTime
        self.tried += 1
        self._job.announce(self._variant)
        trial = open_trial(specimen.added_to(self._job.routine), self._setting)
        trial.consult_oracle()
        try:
            checks = trial.check_thoroughly(self._job.routine.variant(self._variant))
        except Unavailable:
            raise
        except Exception as error:
            checks = [Check("call", WORST, f"raises {describe(error)}")]
        catch = Catch(specimen, checks)
        hypothesis.target(math.log1p(catch.severity))
        if catch.severity >= self._wanted:
            self._catch = catch  # The shrinker only tries inputs simpler than its last find.
            raise _Found
        if hunting and (self._catch is None or catch.severity > self._catch.severity):
            self._catch = catch

    def _draw_specimen(self, draw: Any) -> Specimen:
        form: HardInputs = draw(st.sampled_from(self._forms))
        rows = draw(st.integers(1, _MOST_ROWS))
        columns = form.fewest_columns + draw(st.integers(0, _EXTRA_COLUMNS))
        generator = torch.Generator().manual_seed(self._seed + draw(st.integers(0, 255)))
        inputs = dict(form.sized(rows, columns)(generator))
        values = _values(form)

        def fill(tensor: Tensor) -> Tensor:
            drawn = torch.tensor([draw(values) for _ in range(tensor.numel())]).reshape(
                tensor.shape
            )
            # A row with every class masked has no right answer to compare with.
            return drawn.where((drawn > -1e8).any(-1, keepdim=True), 0)

        for name in form.vary:
            inputs[name] = tree_map_only(Tensor, fill, inputs[name])
        inputs = copy_inputs(form.repair(inputs), DTYPES[self._setting.dtype], "cpu")
        return Specimen(
            self._setting.routine, self._variant, self._setting.dtype, dict(form.options), inputs
        )


class _Found(Exception):
    """An input as bad as is wanted."""


def _values(form: HardInputs) -> st.SearchStrategy[float]:
    """Eighths, which read well, or any float32 from 2^-20 up; and the regimes' special values."""
    eighths = st.integers(-8 * int(_LARGEST_VALUE), 8 * int(_LARGEST_VALUE)).map(lambda n: n / 8)
    sizes = st.floats(2.0**-20, _LARGEST_VALUE, width=32)
    specials = {STOCK[name].special for name in form.regimes}
    planted = st.sampled_from(
        sorted({0.0, *(value for value in specials if value is not None)}, reverse=True)
    )
    return st.one_of(eighths, sizes, sizes.map(lambda size: -size), planted)
