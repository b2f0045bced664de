"""Series of figures across revisions, and the changes in them."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gradgauge.core.errors import UsageError
from gradgauge.declarations.project import Project
from gradgauge.metrics import figures
from gradgauge.metrics.definitions import METRICS, TO_BASE, in_unit, label
from gradgauge.metrics.timing import WIDEST
from gradgauge.numerics.checks import WORST
from gradgauge.reports.dashboard.revisions import Revision
from gradgauge.reports.dashboard.steps import Step, noisy_steps
from gradgauge.reports.ratios import NOISY, Ratio
from gradgauge.reports.summary import setting_label
from gradgauge.results.comparison_files import METRIC as PAIRED

MOST_CHARTS = 3000
_EXACT = [name for name, metric in METRICS.items() if metric.ceiling]
_METRICS = ("time", "relative_time", PAIRED, *_EXACT, "process_memory", "object_memory", "tracked")
_PLACE = ["source", "machine", "environment"]
_SAME = 0.01  # Figures that repeat exactly have not moved, if they are within this share.
_COMPARED = ("slower", "faster", "same", "regressed", "not timed")

Values = NDArray[np.float64]


class Key(NamedTuple):
    """The fields that identify a series."""

    routine: str
    workload: str
    dtype: str
    device: str
    threads: int
    variant: str
    metric: str
    unit: str
    source: str
    machine: str
    environment: str
    flags: str

    @property
    def case(self) -> str:
        return setting_label(self)

    @property
    def origin(self) -> str:
        return f"{self.source} {self.flags} on {self.machine}; {self.environment}".removesuffix(
            "; "
        )


@dataclass(frozen=True)
class Change:
    key: Key
    role: str
    place: int  # Of `after` on the chart's axis.
    before: Revision
    after: Revision
    factor: float  # It is 1 for a regression of the gate's that has no size.
    words: str
    undone: bool = False  # Whether the series has since gone back.
    lone: bool = False  # Whether one result is all there is to show it.
    causes: tuple[str, ...] = ()

    @property
    def size(self) -> str:
        if words := {0: "to 0", 1: "worse", math.inf: "from 0"}.get(self.factor):
            return words
        if 0.1 < self.factor < 10:
            return f"{self.factor - 1:+.{int(abs(self.factor - 1) < 0.02)}%}"
        times = max(self.factor, 1 / self.factor)
        wording = f"{times:.0f}x" if times < 1e4 else f"{times:.0e}x"
        return f"{wording} {'more' if self.factor > 1 else 'less'}"

    @property
    def command(self) -> str:
        """The command that would confirm a change that is in time, or that the gate has found."""
        key = self.key
        if (
            ("time" not in key.metric and key.source != "compare")
            or self.before.dirty
            or "unknown" in (self.before.commit, self.after.commit)
        ):
            return ""
        commits = [each.commit[:12] for each in (self.before, self.after) if not each.dirty]
        if not key.dtype and key.source == "compare":  # Of a suite for asv or pytest-benchmark.
            file, of_pytest, _ = key.routine.partition("::")
            chosen = [*[f"--pytest={file}"] * bool(of_pytest), f"--routine={key.routine}"]
            return shlex.join(["gradgauge", "compare", *commits, *chosen])
        if not key.variant:  # Not one of our suites.
            benchmark = f"{key.routine}.{key.workload.partition('(')[0]}"
            return shlex.join(["asv", "continuous", *commits, "--bench", benchmark]) * (
                key.source == "asv"
            )
        flags = {"routine": key.routine, "variant": key.variant, "workload": key.workload}
        flags |= {"dtype": key.dtype, "device": key.device, "threads": str(key.threads)}
        words = (f"--{name}={value}" for name, value in flags.items())
        return shlex.join(["gradgauge", "compare", *commits, *shlex.split(key.flags), *words])


class History:
    """One series. Its arrays have an element for each revision at which it has a result."""

    def __init__(self, key: Key, rows: pd.DataFrame, axis: list[Revision]) -> None:
        rows = rows[np.append(np.diff(rows.revision) > 0, True)]  # Of several runs, the last.
        self.key, self.rows, self.axis = key, rows, axis
        self.role, self.baseline = rows.role.iloc[-1], rows.baseline.iloc[-1]
        self.places = np.searchsorted([each.number for each in axis], rows.revision)
        columns = rows[["value", "low", "high", "noise_floor"]].to_numpy(copy=True).T
        self.values, self.lows, self.highs, self._floors = columns
        self.values[self.values >= WORST] = np.nan
        statuses, self._verdicts = rows.status.to_numpy(), rows.verdict.to_numpy()
        self._regressed = self._verdicts == "regressed"
        self.failed = np.isin(statuses, ["failed", "error"]) | (
            self._regressed & np.isnan(self.values)
        )
        self.noisy = self.highs > WIDEST * self.lows
        self.notes = [
            ": ".join(filter(None, (verdict or status * (status != "ok"), reason)))
            for verdict, status, reason in zip(
                self._verdicts, statuses, rows.reason.to_numpy(), strict=True
            )
        ]
        # A case that was not measured has no version, and belongs with its neighbours.
        named = np.flatnonzero((versions := rows.version.to_numpy()) != "")
        self.breaks = named[1:][versions[named[1:]] != versions[named[:-1]]]
        self.changes: list[Change] = []

    @property
    def is_a_regression_alone(self) -> bool:
        """Whether it has a result only where the gate has found a regression."""
        return bool(self._regressed.all())

    @property
    def label(self) -> str:
        relative = self.key.metric == "relative_time"
        return f"time over {self.baseline}'s" if relative else label(self.key.metric, self.key.unit)

    @property
    def measured(self) -> Values:
        return np.compress(np.isfinite(self.values), self.values)

    @cached_property
    def moves(self) -> bool:
        """Whether a chart would show more than a row of a table does."""
        if len(self.measured) + self.failed.sum() < 2 or not len(self.measured):
            return bool(self.changes and len(self.measured))
        values = np.fmax(self.values, self._floors)[np.isfinite(self.values)]
        room = _SAME * np.abs(values).max() * (self.key.metric in _EXACT)
        return bool(
            np.ptp(values) > room or self.changes or 0 < self.failed.sum() < len(self.failed)
        )

    def is_compared_at(self, revision: Revision) -> bool | None:
        """Tell whether the result at a revision had an earlier one to be compared with.

        Return None if there is no result at that revision.
        """
        if self.axis[self.places[-1]] != revision or self.rows.status.iloc[-1] == "unavailable":
            return None
        if self.key.source == "compare":
            return self._verdicts[-1] in _COMPARED
        usable = (np.isfinite(self.values) & ~self.noisy)[max(self.breaks, default=0) :]
        return bool(usable[-1] and usable[:-1].any())

    def worded(self, value: float) -> str:
        """Format a value.

        An error from asv is only a ceiling, since it includes the noise floor.
        """
        capped = self.key.source == "asv" and self.key.metric == "error" and value > 0
        return "≤ " * bool(capped) + in_unit(value, self.key.unit)

    def texts(self) -> list[str]:
        """Each result in words."""
        unit, texts = self.key.unit, []
        columns = (each.tolist() for each in (self.values, self.lows, self.highs, self.noisy))
        for value, low, high, noisy, note in zip(*columns, self.notes, strict=True):
            text = "" if math.isnan(value) else self.worded(value)
            text += f" ({in_unit(low, unit)} to {in_unit(high, unit)})" if low <= high else ""
            texts.append(", ".join(filter(None, (text, NOISY * noisy, note))))
        return texts

    def find_changes(self, project: Project) -> None:
        if self.key.source == "compare":
            self.changes = list(self._gates_changes())
            return
        for part in np.split(np.arange(len(self.places)), self.breaks):
            at = part[np.isfinite(self.values[part]) & ~self.noisy[part]]
            at = at if self.key.metric in _EXACT else at[self.values[at] > 0]
            steps = self._steps(at, project)
            for step, undone in zip(steps, _undone(steps), strict=True):
                before, after = self.places[at[step.first - 1 : step.first + 1]]
                factor = step.after / step.before if step.before else math.inf
                words = f"{self.label} {self.worded(step.before)} → {self.worded(step.after)}"
                lone = self.key.metric not in _EXACT and step.first in (1, len(at) - 1)
                ends = self.axis[before], self.axis[after]
                self.changes.append(
                    Change(self.key, self.role, after, *ends, factor, words, undone, lone)
                )

    def _steps(self, at: NDArray[np.intp], project: Project) -> list[Step]:
        known, metric = self.values[at], METRICS.get(self.key.metric)
        if not (metric and metric.ceiling):
            return noisy_steps(known)
        limits, before, after = project.thresholds_for(self.key.routine), known[:-1], known[1:]
        low, high = np.minimum(before, after), np.maximum(before, after)
        moved = high > metric.ceiling(limits, np.fmax(low, self._floors[at][1:]))
        return [Step(i + 1, before[i], after[i]) for i in np.flatnonzero(moved).tolist()]

    def _gates_changes(self) -> Iterator[Change]:
        timed = np.flatnonzero(np.isin(self._verdicts, ["slower", "faster"]))
        levels = np.cumprod([1.0, *self.values[timed]])
        steps = [Step(index, *levels[n : n + 2]) for n, index in enumerate(timed.tolist())]
        undone = dict(zip(timed.tolist(), _undone(steps), strict=True))
        for index in sorted([*undone, *np.flatnonzero(self._regressed).tolist()]):
            place, base = self.places[index], Revision(self.rows.baseline.iloc[index], False, "")
            ratio = Ratio(self.values[index], self.lows[index], self.highs[index])
            factor = ratio.value
            words = f"{figures.times(factor)} its base's time ({ratio.interval}), by the gate"
            if index not in undone:
                factor = ratio.value if ratio.value > 1 else 1.0
                words = f"{self.rows.reason.iloc[index]}, by the gate"
            # A later comparison cannot tell whether other results or more memory have stayed.
            over = undone.get(index, place < len(self.axis) - 1)
            causes = tuple(self.rows.explanation.iloc[index].splitlines())
            ends = base, self.axis[place]
            yield Change(self.key, self.role, place, *ends, factor, words, over, causes=causes)


def histories(table: pd.DataFrame, revisions: list[Revision], project: Project) -> list[History]:
    """Return a series, with its changes, for each case and metric that was measured."""
    tracked = table.metric.isin(_METRICS) & ~table.source.isin(["verify", "audit"])
    table = table[tracked | table.metric.str.endswith(TO_BASE)].fillna({"threads": 0})
    # Both sides of a pair ran in one environment, so its ratio outlasts a change of processor.
    table["environment"] = table.environment.mask(table.source == "compare", "")
    numbers = table.groupby(_PLACE).revision.unique().items()
    axes = {place: [revisions[number] for number in sorted(own)] for place, own in numbers}
    table = table[
        (table.groupby(_PLACE).revision.transform("nunique") > 1) | (table.source == "compare")
    ]
    groups = table.groupby(list(Key._fields), sort=False)
    if (count := int((groups.value.nunique() > 1).sum())) > MOST_CHARTS:
        raise UsageError(
            f"these results need {count:,} charts of history, and the limit is "
            f"{MOST_CHARTS:,}. Give fewer machines at a time."
        )
    found = []
    for fields, rows in groups:
        if (rows.status != "unavailable").any():
            key = Key._make(fields)
            found.append(History(key, rows, axes[key.source, key.machine, key.environment]))
            found[-1].find_changes(project)
    _keep_the_best_evidence(found)
    return sorted(found, key=lambda history: _reading_order(history.key))


def _keep_the_best_evidence(found: list[History]) -> None:
    """Prefer the changes in relative time to those in time, which also moves with the machine."""
    relative = {
        history.key._replace(metric="time", unit="s"): history.axis[
            history.places[usable[0]]
        ].number
        for history in found
        if history.key.metric == "relative_time"
        for usable in [np.flatnonzero(np.isfinite(history.values))]
        if len(usable) > 1
    }
    for history in found:
        start = relative.get(history.key, math.inf)
        history.changes = [change for change in history.changes if change.before.number < start]


def _reading_order(key: Key) -> tuple[str | int, ...]:
    """Return a sort key that keeps a case's metrics together, with the usual case first."""
    unusual = key.device != "cpu", key.device, key.threads, key.dtype != "float32", key.dtype
    place = _METRICS.index(key.metric) if key.metric in _METRICS else len(_METRICS)
    return key.routine, key.workload, *unusual, key.variant, place


def _undone(steps: list[Step]) -> Iterator[bool]:
    """Tell for each step whether it was undone later, or only undoes an earlier rise."""
    fixed: list[float] = []
    for index, step in enumerate(steps):
        halfway, rise = (step.before + step.after) / 2, step.after > step.before
        reverted = any((later.after > halfway) != rise for later in steps[index + 1 :])
        near = abs(step.after - step.before) / 4
        yield reverted or (not rise and any(abs(step.after - level) < near for level in fixed))
        if reverted and rise:
            fixed.append(step.before)
