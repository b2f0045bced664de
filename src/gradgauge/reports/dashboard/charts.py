"""Which charts a site has, and the data behind each."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gradgauge.metrics.definitions import label
from gradgauge.reports.accuracy_charts import drift_chart, drift_curves, regime_chart
from gradgauge.reports.dashboard import snapshot_charts
from gradgauge.reports.dashboard.folder import SiteFolder
from gradgauge.reports.dashboard.history import History, Key
from gradgauge.reports.dashboard.history_chart import HistoryCanvas
from gradgauge.reports.device_comparison import DeviceComparison
from gradgauge.reports.files import to_csv
from gradgauge.results.tables import Tables

SECTIONS = (
    "Across commits",
    "Speed against error",
    "Scaling with size",
    "Share of the bandwidth limit",
    "Error by regime and dtype",
    "Drift over a long run",
)
_HISTORY_COLUMNS = "commit dirty variant value low high unit status reason version"
_CASE_COLUMNS = "workload options elements variant time low high error bandwidth_share status"
_MOST_BARS = 150
_REGIME = {"workload": "regime"}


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
        title = f"{key.case}: {label(key.metric, key.unit)}"
        origin = f"{key.source} {key.flags} on {key.machine}; {key.environment}"
        svg, data = self._canvas.draw(history), history.rows[_HISTORY_COLUMNS.split()]
        self._add(history_name(key), svg, data, labels, title, origin, variants)

    def add_snapshots(self, cases: pd.DataFrame) -> None:
        cases = cases[(cases.time > 0) & (cases.dtype != "")]
        place = "routine device dtype threads source machine commit environment flags".split()  # noqa: SIM905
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
                    name,
                    draw(chosen),
                    chosen[_CASE_COLUMNS.split()],
                    labels,
                    heading,
                    origin,
                    variants,
                )

    def add_verifications(self, latest: Tables) -> None:
        verified = latest.metrics[latest.metrics.source == "verify"]
        for key, rows in verified.groupby(["routine", "device", "machine", "commit"], sort=False):
            (routine, device, machine, commit), tables = map(str, key), latest.where(rows)
            source = f"verify on {machine} at {commit[:8]}"
            if svg := regime_chart(tables.cases):
                data = tables.cases[["workload", "dtype", "variant", "seed", "error", "status"]]
                labels = SECTIONS[4], routine, device, ""
                self._add(slug(*key), svg, data.rename(columns=_REGIME), labels, device, source, [])
            for dtype in rows.dtype.unique():
                if svg := drift_chart(tables, dtype):
                    labels, title = (SECTIONS[5], routine, device, dtype), f"{dtype}, {device}"
                    self._add(
                        slug(*key, dtype), svg, _curves(tables, dtype), labels, title, source, []
                    )

    def add_comparison(self, comparison: DeviceComparison) -> Chart | None:
        rows = comparison.rows[comparison.rows.best & (comparison.rows.speed > 0)].head(_MOST_BARS)
        if not len(rows):
            return None
        name, svg = (
            slug(
                comparison.first,
                comparison.second,
                rows.machine_a.iloc[0],
                rows.environment_a.iloc[0],
            ),
            snapshot_charts.speed_ratios(rows),
        )
        title, variants = "Speed of the second side, over all cases", list(rows.variant_b.unique())
        self._add(name, svg, comparison.rows, ("", "", "", ""), title, "", variants)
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


def _curves(tables: Tables, dtype: str) -> pd.DataFrame:
    points = drift_curves(tables, dtype).explode("curve").rename(columns=_REGIME)
    points = points.assign(step=points.curve.str[0], drift=points.curve.str[1])
    return points[["regime", "variant", "seed", "step", "drift", "first_not_finite"]]
