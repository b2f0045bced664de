"""Series of figures across revisions, and the changes in them."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gradgauge.accuracy.checks import WORST
from gradgauge.declarations.project import Project
from gradgauge.errors import UsageError
from gradgauge.metrics.definitions import METRICS, in_unit
from gradgauge.reports.dashboard.revisions import Revision
from gradgauge.reports.dashboard.steps import Step, noisy_steps

MOST_CHARTS = 3000
_EXACT = [name for name, metric in METRICS.items() if metric.ceiling]
_METRICS = ("time", *_EXACT, "process_memory", "object_memory", "tracked")
_PLACE = ["source", "machine", "environment"]


class Key(NamedTuple):
    """What the series of one chart have in common."""

    routine: str
    workload: str
    dtype: str
    device: str
    threads: int
    metric: str
    unit: str
    source: str
    machine: str
    environment: str
    flags: str

    @property
    def case(self) -> str:
        threads = f"{self.threads} threads" if self.threads > 1 else ""
        device = self.device if self.device != "cpu" else ""
        return ", ".join(filter(None, (self.workload, self.dtype, device, threads)))


@dataclass(frozen=True)
class Change:
    key: Key
    variant: str
    role: str
    place: int  # Of `after` on the chart's axis.
    before: Revision
    after: Revision
    step: Step
    # Whether the series has since gone back, and whether one result is all there is to show it.
    undone: bool
    lone: bool

    @property
    def factor(self) -> float:
        return self.step.after / self.step.before if self.step.before else float("inf")

    @property
    def size(self) -> str:
        if not (self.step.before and self.step.after):
            return "to 0" if self.step.before else "from 0"
        if 0.1 < self.factor < 10:
            return f"{self.factor - 1:+.0%}"
        times = max(self.factor, 1 / self.factor)
        wording = f"{times:.0f}x" if times < 1e4 else f"{times:.0e}x"
        return f"{wording} {'more' if self.factor > 1 else 'less'}"

    @property
    def levels(self) -> str:
        return " → ".join(in_unit(level, self.key.unit) for level in self.step[1:])

    @property
    def command(self) -> str:
        """What would confirm a change in time."""
        key = self.key
        if (
            key.metric != "time"
            or self.before.dirty
            or "unknown" in (self.before.commit, self.after.commit)
        ):
            return ""
        commits = [each.commit[:12] for each in (self.before, self.after) if not each.dirty]
        if not self.variant:  # Not one of our suites.
            benchmark = f"{key.routine}.{key.workload.partition('(')[0]}"
            return shlex.join(["asv", "continuous", *commits, "--bench", benchmark]) * (
                key.source == "asv"
            )
        flags = {"routine": key.routine, "variant": self.variant, "workload": key.workload}
        flags |= {"dtype": key.dtype, "device": key.device, "threads": str(key.threads)}
        words = (f"--{name}={value}" for name, value in flags.items())
        return shlex.join(["gradgauge", "compare", *commits, *shlex.split(key.flags), *words])


@dataclass(frozen=True)
class Series:
    """One variant at one version of its benchmark. The arrays span the axis, with NaN in gaps."""

    variant: str
    first: int  # The place of its first result.
    values: NDArray[np.float64]
    lows: NDArray[np.float64]
    highs: NDArray[np.float64]
    failed: NDArray[np.intp]
    unavailable: NDArray[np.intp]


@dataclass(frozen=True)
class History:
    key: Key
    axis: list[Revision]
    rows: pd.DataFrame
    series: list[Series] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)


def histories(
    table: pd.DataFrame, revisions: list[Revision], project: Project
) -> Iterator[History]:
    """One for each case and metric that was measured, in a place that has several revisions."""
    table = table[table.metric.isin(_METRICS) & (table.source != "verify")].fillna({"threads": 0})
    table = table[table.groupby(_PLACE).revision.transform("nunique") > 1]
    axes = {place: np.unique(rows) for place, rows in table.groupby(_PLACE).revision}
    labels = {place: [revisions[number] for number in axis] for place, axis in axes.items()}
    groups = table.groupby(list(Key._fields), sort=False)
    if groups.ngroups > MOST_CHARTS:
        raise UsageError(
            f"these results need {groups.ngroups:,} charts of history, and the limit is "
            f"{MOST_CHARTS:,}. Give fewer machines at a time."
        )
    keyed = ((Key._make(fields), rows) for fields, rows in groups)
    for key, rows in sorted(keyed, key=lambda each: _reading_order(each[0])):
        if (rows.status != "unavailable").any():
            place = key.source, key.machine, key.environment
            history = History(key, labels[place], rows)
            _fill(history, np.searchsorted(axes[place], rows.revision), project)
            yield history


def _reading_order(key: Key) -> tuple[str | int, ...]:
    """A case's metrics stand together, and the usual case comes first."""
    unusual = key.device != "cpu", key.device, key.threads, key.dtype != "float32", key.dtype
    return key.routine, key.workload, *unusual, _METRICS.index(key.metric)


def _fill(history: History, places: NDArray[np.intp], project: Project) -> None:
    rows = history.rows
    variants, statuses = rows.variant.to_numpy(), rows.status.to_numpy()
    figures_ = rows[["value", "low", "high", "noise_floor"]].to_numpy()
    versions = rows.version.to_numpy()
    for variant in dict.fromkeys(variants):
        own = np.flatnonzero(variants == variant)
        own = own[np.append(np.diff(places[own]) > 0, True)]  # Of several runs, the last.
        if (statuses[own] == "unavailable").all():
            continue
        # A case that was not measured has no version, and belongs with its neighbours.
        named = pd.Series(versions[own]).replace("", None).ffill().bfill().fillna("").to_numpy()
        for part in np.split(own, np.flatnonzero(named[1:] != named[:-1]) + 1):
            at, status = places[part], statuses[part]
            spread = np.full((4, len(history.axis)), np.nan)
            spread[:, at] = figures_[part].T
            values, lows, highs, floors = spread
            values[values >= WORST] = np.nan
            failed, unavailable = (
                at[(status == "failed") | (status == "error")],
                at[status == "unavailable"],
            )
            history.series.append(Series(variant, at[0], values, lows, highs, failed, unavailable))
            history.changes.extend(
                _changes(history, variant, rows.role.iloc[part[-1]], values, floors, project)
            )


def _changes(
    history: History,
    variant: str,
    role: str,
    values: NDArray[np.float64],
    floors: NDArray[np.float64],
    project: Project,
) -> Iterator[Change]:
    key, at = history.key, np.flatnonzero(np.isfinite(values))
    known = values[at]
    if key.metric in METRICS and (ceiling := METRICS[key.metric].ceiling):
        limits, before, after = project.thresholds_for(key.routine), known[:-1], known[1:]
        low, high = np.minimum(before, after), np.maximum(before, after)
        moved = high > ceiling(limits, np.fmax(low, floors[at][1:]))
        steps = [Step(i + 1, before[i], after[i]) for i in np.flatnonzero(moved).tolist()]
    else:
        at = at[known > 0]
        steps = noisy_steps(values[at])
    for step, undone in zip(steps, _undone(steps), strict=True):
        lone = key.metric not in _EXACT and step.first == len(at) - 1
        before_it, after_it = (history.axis[place] for place in at[step.first - 1 : step.first + 1])
        yield Change(key, variant, role, at[step.first], before_it, after_it, step, undone, lone)


def _undone(steps: list[Step]) -> Iterator[bool]:
    """For each step: whether the series has gone back since, or it only fixes an earlier rise."""
    fixed: list[float] = []
    for index, step in enumerate(steps):
        halfway, rise = (step.before + step.after) / 2, step.after > step.before
        reverted = any((later.after > halfway) != rise for later in steps[index + 1 :])
        near = abs(step.after - step.before) / 4
        yield reverted or (not rise and any(abs(step.after - level) < near for level in fixed))
        if reverted and rise:
            fixed.append(step.before)
