"""`gradgauge report` builds the dashboard from stored results."""

from pathlib import Path

import typer

from gradgauge.cli.output import show, warn
from gradgauge.declarations.project import find_project
from gradgauge.reports.dashboard.folder import SiteFolder
from gradgauge.reports.dashboard.site import build_site
from gradgauge.results.loading import collect


def report(paths: list[Path], out: Path, asv_site: Path | None) -> None:
    folder, (tables, diffs, problems) = SiteFolder(out), collect(paths)
    for problem in problems:
        warn(f"gradgauge: left out: {problem}")
    near = list(dict.fromkeys(path if path.is_dir() else path.parent for path in paths))
    summary = build_site(
        tables,
        diffs,
        problems,
        folder,
        find_project(),
        [Path(), *near],
        asv_site or _asv_site(near),
    )
    show(summary.headline, style="bold")
    show(f"Dashboard: {out / 'index.html'}")
    if problems:
        raise typer.Exit(2)


def _asv_site(folders: list[Path]) -> Path | None:
    scripts = (
        script
        for folder in folders
        if (folder / "benchmarks.json").is_file()
        for script in sorted(folder.resolve().parent.glob("*/asv.js"))
    )
    return next((script.parent for script in scripts), None)
