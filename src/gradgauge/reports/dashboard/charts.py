"""Which charts a report has, and the data behind each."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import matplotlib
import pandas as pd

from gradgauge.reports.dashboard import snapshot_charts
from gradgauge.reports.dashboard.folder import SiteFolder
from gradgauge.reports.dashboard.history import History
from gradgauge.reports.dashboard.history_chart import history_chart
from gradgauge.reports.dashboard.plots import Canvas, Plot
from gradgauge.reports.spreadsheets import to_csv
from gradgauge.results.tables import Tables
from gradgauge.subjects.optimizer import training

SPEED, SCALING = "Speed against error", "Scaling with size"
DRIFT, TRAINING, AUDIT = "Drift over a long run", "Training loss", "Error along the step"
_HISTORY_COLUMNS = "commit dirty variant value low high unit status reason version baseline"
_CASE_COLUMNS = "workload options elements variant time low high error bound_used status"
_AUDIT_COLUMNS = "routine phase module location shapes step position error bound_used status"
_PLACE = ["routine", "device", "dtype", "threads", "source", "machine", "environment", "flags"]
_FEWEST_STEPS_FOR_A_CURVE = 1000


@dataclass(frozen=True)
class Chart:
    name: str  # Of its files in charts/.
    section: str
    routines: list[str]
    variants: list[str]
    device: str
    dtype: str
    title: str
    origin: str
    colours: dict[str, str]  # For its legend.
    marks: dict[str, str] = field(default_factory=dict)
    plot: Plot | None = None  # Unless it is in files of its own.

    @property
    def routine(self) -> str:
        return "" if self.section == AUDIT else self.routines[0]


def slug(*words: object, unique: object = ()) -> str:
    """Return a readable name that is safe in any file system, and differs for different parts."""
    readable = re.sub(r"[^a-z0-9]+", "-", " ".join(map(str, words)).lower())[:90].strip("-")
    digest = hashlib.sha256(repr((words, unique)).encode(errors="replace")).hexdigest()[:8]
    return f"{readable}-{digest}".lstrip("-")


def history_name(history: History) -> str:
    key = history.key
    return slug(key.routine, key.case, key.variant, key.metric, unique=tuple(map(str, key)))


class Gallery:
    """Collects a report's charts. If it has a folder, it writes each chart's data there."""

    def __init__(self, folder: SiteFolder | None, colours: dict[str, dict[str, str]]) -> None:
        self._folder, self._colours, self._canvas = folder, colours, Canvas()
        self.charts: list[Chart] = []

    def add_history(self, history: History) -> Chart:
        """Add the chart of one series.

        A page may have hundreds, so each is loaded when it is seen, and its points on demand.
        """
        assert self._folder is not None
        key, name = history.key, history_name(history)
        shade = self._colours[key.routine][key.variant]
        plot = history_chart(self._canvas, history, shade)
        self._folder.write(f"charts/{name}.svg", plot.svg)
        self._folder.write(f"charts/{name}.csv", to_csv(history.rows[_HISTORY_COLUMNS.split()]))
        points = json.dumps([name, plot.points], separators=(",", ":"))
        self._folder.write(f"charts/{name}.js", f"receivePoints(...{points});\n")
        title, legend = f"{key.case}: {history.label}", {key.variant: shade}
        scope = [key.routine], [key.variant], key.device, key.dtype
        return Chart(name, "", *scope, title, key.origin, legend, plot.marks)

    def add_snapshots(self, cases: pd.DataFrame) -> None:
        """Add the charts of the latest revision.

        References are left out since they do another job, and asv's errors since they are only
        ceilings.
        """
        cases = cases[(cases.time > 0) & (cases.dtype != "") & (cases.role != "reference")]
        for _, rows in cases.groupby(_PLACE, sort=False):
            colours = self._colours[rows.routine.iloc[0]]
            checked = rows[rows.error.notna() & (rows.source != "asv")]
            if len(checked) > 1:
                chart = self._start(SPEED, checked)
                self._add(
                    chart,
                    snapshot_charts.speed_against_error(self._canvas, checked, colours),
                    checked[_CASE_COLUMNS.split()],
                )
            for options, alike in rows[rows.elements > 0].groupby("options", sort=False):
                if alike.elements.nunique() > 1:
                    chart = self._start(SCALING, alike, str(options))
                    self._add(
                        chart,
                        snapshot_charts.scaling(self._canvas, alike, colours),
                        alike[_CASE_COLUMNS.split()],
                    )

    def add_curves(self, verified: Tables, *, drift: bool) -> None:
        for section, note, runs in _curves(verified):
            if drift or section != DRIFT:
                chart, colours = (
                    self._start(section, runs, note),
                    self._colours[runs.routine.iloc[0]],
                )
                label = "drift / distance travelled" if section == DRIFT else "loss, for each seed"
                points = runs.explode("curve")
                points = points.assign(step=points.curve.str[0], value=points.curve.str[1])
                data = points[["workload", "variant", "seed", "step", "value"]]
                self._add(chart, snapshot_charts.curves(self._canvas, runs, colours, label), data)

    def add_audits(self, cases: pd.DataFrame) -> None:
        cases = cases[cases.status.isin(["ok", "failed"]) & cases.error.notna()]
        for _, rows in cases.groupby(["device", "dtype", "machine", "environment"], sort=False):
            chart = self._start(AUDIT, rows.assign(routine=""))
            operations = list(rows.routine.unique())
            chart = replace(chart, routines=operations, colours=snapshot_charts.PHASES)
            self._add(
                chart,
                snapshot_charts.along_the_step(self._canvas, rows),
                rows[_AUDIT_COLUMNS.split()],
            )

    def _start(self, section: str, rows: pd.DataFrame, note: str = "") -> Chart:
        first = rows.iloc[0]
        threads = f"{first.threads} threads" * bool(first.threads > 1)
        title = ", ".join(filter(None, (first["dtype"], first.device, threads, note)))
        name = slug(first.routine, section, title, unique=tuple(map(str, first[_PLACE])))
        origin = f"{first.source} on {first.machine} at {first.commit[:8]}"
        colours = self._colours.get(first.routine, {})
        legend = {variant: colours[variant] for variant in rows.variant if variant in colours}
        # Charts that share a page must not share the ids of their marks.
        matplotlib.rcParams["svg.hashsalt"] = name
        scope = [first.routine], list(rows.variant.unique()), first.device, first["dtype"]
        return Chart(name, section, *scope, title, origin, legend)

    def _add(self, chart: Chart, plot: Plot, data: pd.DataFrame) -> None:
        self.charts.append(replace(chart, marks=plot.marks, plot=plot))
        if self._folder:
            self._folder.write(f"charts/{chart.name}.csv", to_csv(data))


def _curves(tables: Tables) -> Iterator[tuple[str, str, pd.DataFrame]]:
    checks = tables.checks[tables.checks.curve.map(bool, na_action="ignore").eq(True)]
    runs = tables.cases.merge(checks[["case_id", "quantity", "curve", "first_not_finite"]])
    trained = runs.quantity == training.QUANTITY
    for _, alike in runs[trained].groupby(_PLACE, sort=False):
        yield TRAINING, "", alike
    for key, alike in runs[~trained].groupby([*_PLACE, "workload"], sort=False):
        if any(curve[-1][0] >= _FEWEST_STEPS_FOR_A_CURVE for curve in alike.curve):
            yield DRIFT, str(key[-1]), alike
