"""From stored results to the site's files."""

from pathlib import Path
from urllib.parse import quote

from gradgauge.declarations.project import Project
from gradgauge.files import relative_name
from gradgauge.metrics import figures
from gradgauge.metrics.definitions import label
from gradgauge.reports.dashboard import charts, overview
from gradgauge.reports.dashboard.folder import SiteFolder
from gradgauge.reports.dashboard.history import Change, histories
from gradgauge.reports.dashboard.revisions import at_latest, in_order
from gradgauge.reports.device_comparison import compare_devices
from gradgauge.reports.files import templates
from gradgauge.reports.style import chart_style, colour
from gradgauge.results.tables import Tables


def build_site(
    tables: Tables,
    problems: list[str],
    folder: SiteFolder,
    project: Project,
    near: list[Path],
    asv_site: Path | None,
) -> overview.Overview:
    """`near` are the folders in which to look for the git repository."""
    table, revisions = in_order(tables.metrics, near)
    latest = at_latest(table)
    cases = tables.where(latest[latest.source != "verify"]).cases
    comparisons = compare_devices(tables.where(latest))
    changes: list[Change] = []
    with chart_style():
        gallery = charts.Gallery(folder)
        for history in histories(table, revisions, project):
            gallery.add_history(history)
            changes += history.changes
        gallery.add_snapshots(cases)
        gallery.add_verifications(tables.where(latest))
        comparison_charts = {
            comparison: gallery.add_comparison(comparison) for comparison in comparisons
        }
    summary = overview.overview(table, latest, cases, changes, revisions)

    environment = templates()
    choices = {
        name: sorted(filter(None, table[name].unique())) for name in ("routine", "device", "dtype")
    }
    environment.filters["times"] = figures.times
    environment.globals.update(
        choices=choices,
        pages={routine: f"{charts.slug(routine)}.html" for routine in choices["routine"]},
        asv_site=asv_site
        and quote(Path(relative_name(asv_site, folder.path), "index.html").as_posix()),
        history_name=charts.history_name,
        label=label,
        colour=colour,
    )

    def write(name: str, template: str, **content: object) -> None:
        folder.write(name, environment.get_template(f"dashboard/{template}.html").render(**content))

    for routine in choices["routine"]:
        write(
            f"{charts.slug(routine)}.html",
            "routine",
            routine=routine,
            sections=charts.SECTIONS,
            charts=[chart for chart in gallery.charts if chart.routine == routine],
            changes=[change for change in changes if change.key.routine == routine],
            cases=cases[cases.routine == routine].to_dict("records"),
        )
    places = table[["source", "machine", "device", "environment"]].drop_duplicates()
    write(
        "devices.html",
        "devices",
        comparisons=comparisons,
        charts=comparison_charts,
        places=places,
    )
    write(
        "index.html",
        "overview",
        overview=summary,
        standings=overview.by_routine(summary.standings),
        problems=problems,
        revisions=revisions,
    )
    folder.write("summary.md", overview.markdown(summary, problems))
    folder.remove_outdated()
    return summary
