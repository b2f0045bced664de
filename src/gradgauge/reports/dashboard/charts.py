"""Which charts a site has, and the data behind each."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gradgauge.reports import figures
from gradgauge.reports.accuracy_charts import drift_chart, regime_chart
from gradgauge.reports.dashboard import snapshot_charts
from gradgauge.reports.dashboard.folder import SiteFolder
from gradgauge.reports.dashboard.history import History, Key
from gradgauge.reports.dashboard.history_chart import HistoryCanvas
from gradgauge.reports.files import to_csv
from gradgauge.reports.sides import Pairing
from gradgauge.results.records import CaseResult
from gradgauge.results.rows import origin_of
from gradgauge.results.store import Run

SECTIONS = (
    "Across commits",
    "Speed against error",
    "Scaling with size",
    "Share of the bandwidth limit",
    "Error by regime and dtype",
    "Drift over a long run",
)
_HISTORY_COLUMNS = [
    "commit",
    "dirty",
    "variant",
    "value",
    "low",
    "high",
    "unit",
    "status",
    "reason",
    "version",
]
_CASE_COLUMNS = [
    "workload",
    "options",
    "elements",
    "variant",
    "time",
    "low",
    "high",
    "error",
    "bandwidth_share",
    "status",
]
_MOST_BARS = 150


@dataclass(frozen=True)
class Chart:
    name: str  # Of its .svg and .csv in charts/.
    section: str
    routine: str
    device: str
    dtype: str
    title: str
    origin: str
    variants: list[str]
    size: tuple[int, int]

    @property
    def wide(self) -> bool:
        return self.size[0] > 600


def slug(*parts: object) -> str:
    """A name that is safe in any file system, and differs where the parts do."""
    readable = re.sub(r"[^a-z0-9]+", "-", str(parts[0]).lower()).strip("-")[:40]
    digest = hashlib.sha256(repr(tuple(map(str, parts))).encode(errors="replace")).hexdigest()[:10]
    return f"{readable}-{digest}".lstrip("-")


def history_name(key: Key) -> str:
    return slug(*key)


class Gallery:
    """Writes charts as they are drawn, and keeps what the pages need of them."""

    def __init__(self, folder: SiteFolder) -> None:
        self._folder, self._canvas = folder, HistoryCanvas()
        self.charts: list[Chart] = []

    def add_history(self, history: History) -> None:
        key, variants = history.key, list(dict.fromkeys(each.variant for each in history.series))
        labels = SECTIONS[0], key.routine, key.device, key.dtype
        title = f"{key.case}: {figures.metric_name(key.metric, key.unit)}"
        origin = f"{key.source} {key.flags} on {key.machine}; {key.environment}"
        svg, data = self._canvas.draw(history), history.rows[_HISTORY_COLUMNS]
        self._add(history_name(key), svg, data, labels, title, origin, variants)

    def add_snapshots(self, cases: pd.DataFrame) -> None:
        cases = cases[(cases.time > 0) & (cases.dtype != "")]
        place = [
            "routine",
            "device",
            "dtype",
            "threads",
            "source",
            "machine",
            "commit",
            "environment",
            "flags",
        ]
        for key, rows in cases.groupby(place, sort=False):
            routine, device, dtype, threads, source, machine, commit, environment, flags = map(
                str, key
            )
            title = f"{dtype}, {device}" + (f", {threads} threads" if threads not in "01" else "")
            origin = f"{source} {flags} on {machine} at {commit[:8]}; {environment}"
            for section, note, chosen, draw in _snapshots(rows):
                name, labels = slug(*key, section, note), (section, routine, device, dtype)
                heading, variants = (
                    ", ".join(filter(None, (title, note))),
                    list(chosen.variant.unique()),
                )
                self._add(
                    name, draw(chosen), chosen[_CASE_COLUMNS], labels, heading, origin, variants
                )

    def add_verifications(self, runs: list[Run], latest: pd.DataFrame) -> None:
        wanted = set(latest[["machine", "date", "device"]].itertuples(index=False))
        found: dict[tuple[str, str, str, str], list[CaseResult]] = {}
        for run in (run for run in runs if run.command == "verify"):
            origin = origin_of(run)
            for result in run.results:
                if (origin.machine, origin.date, result.setting.device) in wanted:
                    key = (
                        result.setting.routine,
                        result.setting.device,
                        origin.machine,
                        origin.commit,
                    )
                    found.setdefault(key, []).append(result)
        for key, results in found.items():
            routine, device, machine, commit = key
            source = f"verify on {machine} at {commit[:8]}"
            if svg := regime_chart(results):
                labels = SECTIONS[4], routine, device, ""
                self._add(slug(*key), svg, _errors(results), labels, device, source, [])
            for dtype in dict.fromkeys(result.setting.dtype for result in results):
                if svg := drift_chart(results, dtype):
                    labels, data = (SECTIONS[5], routine, device, dtype), _curves(results, dtype)
                    self._add(
                        slug(*key, dtype), svg, data, labels, f"{dtype}, {device}", source, []
                    )

    def add_pairing(self, pairing: Pairing) -> Chart | None:
        rows = pairing.rows[pairing.rows.best & (pairing.rows.speed > 0)].head(_MOST_BARS)
        if not len(rows):
            return None
        name, svg = (
            slug(pairing.first, pairing.second, rows.machine_a.iloc[0], rows.environment_a.iloc[0]),
            snapshot_charts.speed_ratios(rows),
        )
        title, variants = "Speed of the second side, over all cases", list(rows.variant_b.unique())
        self._add(name, svg, pairing.rows, ("", "", "", ""), title, "", variants)
        return self.charts.pop()

    def _add(
        self,
        name: str,
        svg: str,
        data: pd.DataFrame,
        labels: tuple[str, str, str, str],
        title: str,
        origin: str,
        variants: list[str],
    ) -> None:
        self._folder.write(f"charts/{name}.svg", svg)
        self._folder.write(f"charts/{name}.csv", to_csv(data))
        width, height = (round(float(size)) for size in re.findall(r'="([\d.]+)pt"', svg[:300]))
        self.charts.append(Chart(name, *labels, title, origin, variants, (width, height)))


def _snapshots(rows: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame, Any]]:
    if len(checked := rows[rows.error.notna()]):
        yield SECTIONS[1], "", checked, snapshot_charts.speed_against_error
    for options, alike in rows[rows.elements > 0].groupby("options", sort=False):
        if alike.elements.nunique() > 1:
            yield SECTIONS[2], str(options), alike, snapshot_charts.scaling
    if len(streaming := rows[rows.bandwidth_share.notna()]):
        yield SECTIONS[3], "", streaming, snapshot_charts.bandwidth_shares


def _errors(results: list[CaseResult]) -> pd.DataFrame:
    rows = [
        (r.setting.workload, r.setting.dtype, r.variant, r.seed, error and error.value, r.status)
        for r in results
        for error in [r.metrics.get("error")]
    ]
    return pd.DataFrame(rows, columns=["regime", "dtype", "variant", "seed", "error", "status"])


def _curves(results: list[CaseResult], dtype: str) -> pd.DataFrame:
    rows = [
        (result.setting.workload, result.variant, result.seed, *point, check.first_not_finite)
        for result in results
        for check in result.checks
        for point in (check.curve or () if result.setting.dtype == dtype else ())
    ]
    return pd.DataFrame(
        rows, columns=["regime", "variant", "seed", "step", "drift", "first_not_finite"]
    )
