"""Rendering results as pages, either as a site of many files or as one run's single file."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from gradgauge.core.files import relative_name
from gradgauge.declarations.project import Project
from gradgauge.metrics import figures
from gradgauge.reports import (
    audit,
    device_comparison,
    findings,
    ratios,
    summary,
    sweeps,
)
from gradgauge.reports import overview as library
from gradgauge.reports.dashboard import charts, overview, scales
from gradgauge.reports.dashboard.coverage import coverage
from gradgauge.reports.dashboard.folder import SiteFolder
from gradgauge.reports.dashboard.history import histories
from gradgauge.reports.dashboard.revisions import at_latest, in_order, without_noisy_repeats
from gradgauge.reports.dashboard.snapshot_charts import worded_error
from gradgauge.reports.diff_page import View
from gradgauge.reports.pages import templates
from gradgauge.reports.style import chart_style, colours
from gradgauge.results.diffs import Diff
from gradgauge.results.store import Run
from gradgauge.results.tables import Tables

_UNTIMED = ["verify", "audit", "compare"]


class Page(NamedTuple):
    name: str
    title: str
    routine: str
    body: Markup


class Report:
    """All that the pages show. Only a site, which has a `folder`, has a history."""

    def __init__(
        self, tables: Tables, project: Project, near: list[Path], folder: SiteFolder | None = None
    ) -> None:
        """`near` are the folders in which to look for the git repository."""
        whole, self.revisions = in_order(tables.metrics, near)
        table, self.set_aside = without_noisy_repeats(whole)
        newest = at_latest(table)
        self.latest = tables.where(newest[newest.source != "compare"])
        cases = self.latest.cases
        skipped = (cases.source == "asv") & (cases.status == "unavailable")
        timed = cases[~cases.source.isin(_UNTIMED) & ~skipped]
        self.timed = timed.sort_values("revision", ascending=False, kind="stable")
        self.verified, self.audited = (
            self.latest.where(newest[newest.source == source]) for source in ("verify", "audit")
        )
        self.is_a_library = bool(len(self.verified.cases)) and library.is_a_library(
            self.verified.cases
        )
        self.comparisons = device_comparison.compare_devices(self.latest)
        self.places = table[["source", "machine", "device", "environment"]].drop_duplicates()
        self.choices = {
            name: sorted(filter(None, table[name].unique())) for name in summary.FILTERS
        }
        self.colours = {
            str(name): colours(own)
            for name, own in table.groupby("routine").variant.unique().items()
        }
        self.histories = histories(table, self.revisions, project) if folder else []
        with chart_style():
            gallery = charts.Gallery(folder, self.colours)
            self.history_charts = {h.key: gallery.add_history(h) for h in self.histories if h.moves}
            gallery.add_snapshots(self.timed)
            gallery.add_curves(self.verified, drift=not self.is_a_library)
            gallery.add_audits(self.audited.cases)
        self.charts = gallery.charts
        self.failed_cases = {
            number: overview.Failure(finding, None, f"case-{number}")
            for number, finding in findings.of_each_case(self.latest, self.verified.cases).items()
        }
        changes = (c for history in self.histories for c in history.changes if c.role == "subject")
        self.overview = overview.Overview(
            list(overview.failures(table, self.latest, self.revisions)),
            list(overview.doubts(cases)),
            sorted(changes, key=lambda change: (-change.after.number, -change.factor)),
            overview.standings(self.timed),
            coverage(table, self.histories, self.revisions),
            any(len(history.measured) > 1 for history in self.histories),
        )

    def pages(self, shared: dict[str, Any]) -> Iterator[Page]:
        def body(template: str, **own: Any) -> Markup:
            return Markup(_templates().get_template(template).render(shared | own))

        yield Page("index", "Overview", "", body("overview.html"))
        yield Page("devices", "Devices and machines", "", body("devices.html"))
        for name, diff in shared["diffs"].items():
            yield Page(
                name,
                " against ".join(diff.names[::-1]),
                "",
                body("diff.html", view=View(diff, name)),
            )
        for routine in self.choices["routine"]:
            yield Page(
                charts.slug(routine), routine, routine, body("routine.html", routine=routine)
            )


def build_site(
    tables: Tables,
    diffs: list[Diff],
    problems: list[str],
    folder: SiteFolder,
    project: Project,
    near: list[Path],
    asv_site: Path | None,
) -> overview.Overview:
    report = Report(tables, project, near, folder)
    link = asv_site and quote(Path(relative_name(asv_site, folder.path), "index.html").as_posix())
    shared: dict[str, Any] = {
        "report": report,
        "run": None,
        "problems": problems,
        "asv_site": link,
        "diffs": {charts.slug("diff", *x.names, unique=n): x for n, x in enumerate(diffs)},
        "doubt": "",
    }
    shared |= {
        "out": Path("reports"),
        "address": lambda page, find="": f"{page}.html#find={find}".removesuffix("find="),
    }
    for page in report.pages(shared):
        folder.write(f"{page.name}.html", _file([page], shared))
    folder.write("summary.md", overview.markdown(report.overview, diffs, problems))
    folder.remove_outdated()
    return report.overview


def single_file(run: Run, tables: Tables, out: Path, doubt: str) -> str:
    """Render one run's pages as a single file, which can be passed on by itself."""
    report = Report(tables, Project(Path()), [Path()])
    shared: dict[str, Any] = {
        "report": report,
        "run": run,
        "problems": [],
        "asv_site": None,
        "diffs": {},
        "doubt": doubt,
    }
    shared |= {
        "out": out,
        "address": lambda page, find="": f"#page={page}&find={find}".removesuffix("&find="),
    }
    return _file(list(report.pages(shared)), shared)


def _file(pages: list[Page], shared: dict[str, Any]) -> str:
    return _templates().get_template("layout.html").render(shared, pages=pages)


@cache
def _templates() -> jinja2.Environment:
    environment = templates()
    environment.globals.update(
        audit=audit, charts=charts, device_comparison=device_comparison, figures=figures,
        findings=findings, library=library, ratios=ratios, scales=scales, summary=summary,
        sweeps=sweeps, worded_error=worded_error,
    )  # fmt: skip
    return environment
