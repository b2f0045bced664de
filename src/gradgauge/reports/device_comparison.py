"""Comparing the results of any two devices, thread counts or machines."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gradgauge.metrics import figures
from gradgauge.numerics.msprobe import msprobe_grade
from gradgauge.reports.ratios import NOISY, Ratio
from gradgauge.results.tables import JOB, PLACE, Tables

_FIGURES = ["time", "peak_memory", "error"]
HEADINGS = ("time", "faster", "peak", "error", "grade")
_MOST_IN_PAIRS = 6  # Of more sides, each is compared with the first alone.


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
    measured = metrics[~metrics.source.isin(["verify", "audit", "compare"]) & metrics.value.notna()]
    cases = tables.where(measured[measured.role != "reference"]).cases
    errors: dict[int, dict[str, Any]] = {}
    for check in tables.checks[tables.checks.msprobe.notna()].to_dict("records"):
        errors.setdefault(check["case_id"], {})[check["quantity"]] = check["msprobe"]
    sides = [side for _, side in cases.groupby(PLACE)]
    sides.sort(key=lambda side: side.device.iloc[0] != "cpu")
    found = []
    pairs = itertools.combinations(sides, 2)
    for first, second in itertools.islice(
        pairs, len(sides) - 1 if sides[_MOST_IN_PAIRS:] else None
    ):
        rows = _match(first, second)
        if any((rows[f"{name}_a"] + rows[f"{name}_b"]).notna().any() for name in _FIGURES):
            rows["grade"] = [_grade(row, errors) for row in rows.to_dict("records")]
            names = _label(first, second), _label(second, first)
            devices = first.device.iloc[0], second.device.iloc[0]
            found.append(
                DeviceComparison(*names, devices, rows, list(_crossovers(rows[rows.best], *names)))
            )
    return found


def ratio_of(row: Any) -> Ratio:
    """Return the first side's time divided by the second's."""
    return Ratio.of((row.time_a, row.low_a, row.high_a), (row.time_b, row.low_b, row.high_b))


def lead(row: Any, found: DeviceComparison) -> str:
    """Say which side is faster, and by how much."""
    if not (row.time_a > 0 and row.time_b > 0):
        return ""
    if not (ratio := ratio_of(row)).side:
        return NOISY if ratio.noisy else "neither, clearly"
    side, ratio = (found.second, ratio) if ratio.side > 0 else (found.first, ratio.inverse())
    return f"{side}, by " + (f"at least {figures.times(ratio.low)}" if ratio.noisy else str(ratio))


def ratios_of(rows: Iterable[Any]) -> list[Ratio]:
    return list(map(ratio_of, rows))


def tallies(found: DeviceComparison) -> Iterator[tuple[Any, str]]:
    """Say how often each side's fastest subject beats the other's, with a row that it covers."""
    best = found.rows[found.rows.best]
    for _, rows in best.groupby(["routine", "dtype", "variant_a", "variant_b"], sort=False):
        ratios = ratios_of(rows[rows.speed > 0].itertuples())
        parts = []
        for name, own in ((found.first, [r.inverse() for r in ratios]), (found.second, ratios)):
            if leads := sorted(r.low if r.noisy else r.value for r in own if r.side > 0):
                span = " to ".join(dict.fromkeys(map(figures.times, (leads[0], leads[-1]))))
                parts.append(f"{name} is faster in {len(leads)} of {len(own)} cases, by {span}")
        yield (
            next(rows.itertuples()),
            "; ".join(parts) or ("neither is clearly faster" if ratios else "no times to compare"),
        )


def cells(row: Any, found: DeviceComparison, worded_error: Any = None) -> tuple[str, ...]:
    """Return a row's cells in the order of HEADINGS. `worded_error` formats one side's case."""

    def both(metric: str, wording: Any) -> str:
        sides = (
            {name: getattr(row, f"{name}_{side}") for name in (metric, "bound_used")}
            for side in "ab"
        )
        texts = [
            "n/a" if math.isnan(x[metric]) else wording(x | {"source": row.source}) for x in sides
        ]
        return " / ".join(texts) if set(texts) != {"n/a"} else ""

    return (
        both("time", lambda case: figures.seconds(case["time"])),
        lead(row, found),
        both("peak_memory", lambda case: figures.size(case["peak_memory"])),
        both("error", worded_error or (lambda case: figures.error(case["error"]))),
        row.grade,
    )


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
    """Say at which sizes each side is the faster. A side leads where the intervals are apart."""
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
