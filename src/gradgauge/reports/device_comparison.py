"""Any two devices, thread counts or machines, side by side."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gradgauge.accuracy.msprobe import msprobe_grade
from gradgauge.metrics import figures
from gradgauge.results.tables import JOB, PLACE, Tables

_FIGURES = ["time", "peak_memory", "error"]
HEADINGS = ("time", "speed", "peak", "error", "grade")


@dataclass(frozen=True)
class Crossover:
    routine: str
    dtype: str
    options: str
    verdict: str


@dataclass(frozen=True, eq=False)
class DeviceComparison:
    first: str
    second: str
    devices: tuple[str, str]
    # A row for each variant that both ran, and for their fastest subjects, which have `best` set.
    rows: pd.DataFrame
    crossovers: list[Crossover]

    @property
    def origin(self) -> str:
        machines = dict.fromkeys([*self.rows.machine_a, *self.rows.machine_b])
        return f"{', '.join(self.rows.source.unique())} on {' and '.join(machines)}"


def compare_devices(tables: Tables) -> list[DeviceComparison]:
    metrics = tables.metrics
    measured = metrics[(metrics.source != "verify") & metrics.value.notna()]
    cases = tables.where(measured[measured.role != "reference"]).cases
    errors: dict[int, dict[str, Any]] = {}
    for check in tables.checks[tables.checks.msprobe.notna()].to_dict("records"):
        errors.setdefault(check["case_id"], {})[check["quantity"]] = check["msprobe"]
    sides = [side for _, side in cases.groupby(PLACE)]
    sides.sort(key=lambda side: side.device.iloc[0] != "cpu")
    found = []
    for first, second in itertools.combinations(sides, 2):
        rows = _match(first, second)
        if any((rows[f"{name}_a"] + rows[f"{name}_b"]).notna().any() for name in _FIGURES):
            rows["grade"] = [_grade(row, errors) for row in rows.to_dict("records")]
            names = _label(first, second), _label(second, first)
            devices = first.device.iloc[0], second.device.iloc[0]
            found.append(
                DeviceComparison(*names, devices, rows, list(_crossovers(rows[rows.best], *names)))
            )
    return found


def cells(row: Any) -> tuple[str, ...]:
    """In the order of HEADINGS."""

    def both(metric: str, wording: Any) -> str:
        values = (getattr(row, f"{metric}_{side}") for side in "ab")
        texts = ["n/a" if math.isnan(value) else wording(value) for value in values]
        return " / ".join(texts) if set(texts) != {"n/a"} else ""

    speed = figures.times(row.speed) if math.isfinite(row.speed) else ""
    memory, error = both("peak_memory", figures.size), both("error", figures.error)
    return both("time", figures.seconds), speed, memory, error, row.grade


def _match(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    # Figures of different versions were not measured alike. A side without times has the error's.
    timed = first.time.notna().any() and second.time.notna().any()
    rows = first.merge(second, on=JOB, suffixes=("_a", "_b"))
    rows = rows[(rows.version_a == rows.version_b) | (not timed)]
    subjects = rows[(rows.role_a == "subject") & (rows.role_b == "subject")]
    if not timed:
        subjects = subjects[subjects.variant_a == subjects.variant_b]
    best = subjects.sort_values(["time_a", "time_b"]).drop_duplicates(JOB).index
    rows = rows.assign(best=rows.index.isin(best), speed=rows.time_a / rows.time_b)
    return rows[rows.best | (rows.variant_a == rows.variant_b)].copy()


def _grade(row: dict[Any, Any], errors: dict[int, dict[str, Any]]) -> str:
    if row["checksum_a"] != row["checksum_b"]:
        return "inputs differ"
    benchmark, tested = (errors.get(row[f"case_id_{side}"], {}) for side in "ab")
    return msprobe_grade(tested, benchmark, row["dtype"])


def _label(side: pd.DataFrame, other: pd.DataFrame) -> str:
    own, theirs = side.iloc[0], other.iloc[0]
    parts = [own.device] if own.device else []
    if own.device == "cpu" and own.threads:
        parts.append("1 thread" if own.threads == 1 else f"{own.threads} threads")
    text = ", ".join(parts)
    text += f" on {own.machine}" if own.machine != theirs.machine else ""
    text += f" at {own.commit[:8]}" if own.commit != theirs.commit else ""
    if (own.machine, own.device, own.threads) == (theirs.machine, theirs.device, theirs.threads):
        text += f" ({own.environment})"
    return text.removeprefix(" on ")


def _crossovers(rows: pd.DataFrame, first: str, second: str) -> Iterator[Crossover]:
    sized = rows[rows.elements_a.notna() & (rows.speed > 0)].sort_values("elements_a")
    for key, group in sized.groupby(["routine", "dtype", "options_a"], sort=False):
        if group.elements_a.nunique() > 1:
            routine, dtype, options = map(str, key)
            yield Crossover(routine, dtype, options, _verdict(group, first, second))


def _verdict(rows: pd.DataFrame, first: str, second: str) -> str:
    """A side leads where the intervals of the two times do not overlap."""
    sizes, logs = rows.elements_a.tolist(), list(map(math.log, rows.speed))
    leads = (
        (rows.high_b < rows.low_a).astype(int) - (rows.low_b > rows.high_a).astype(int)
    ).tolist()
    if not any(leads):
        return f"no clear lead from {sizes[0]:,} to {sizes[-1]:,} elements"
    final = next(lead for lead in reversed(leads) if lead)
    winner = second if final > 0 else first
    if -final not in leads:
        if all(leads):
            return f"{winner} leads at every size, from {sizes[0]:,} elements"
        clear = ", ".join(f"{size:,}" for size, lead in zip(sizes, leads, strict=True) if lead)
        return f"{winner} leads at {clear} elements, and never trails"
    behind = max(index for index, lead in enumerate(leads) if lead == -final)
    ahead = next(index for index in range(behind, len(logs)) if logs[index] * final > 0)
    share = logs[ahead - 1] / (logs[ahead - 1] - logs[ahead])
    size = sizes[ahead - 1] * (sizes[ahead] / sizes[ahead - 1]) ** share
    return f"{winner} overtakes at about {float(f'{size:.2g}'):,.0f} elements"
