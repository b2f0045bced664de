"""`gradgauge report`."""

from pathlib import Path
from typing import Annotated

import typer

from gradgauge.cli.output import console, errors
from gradgauge.declarations.project import find_project
from gradgauge.reports.dashboard.folder import SiteFolder
from gradgauge.results.table import collect


def report(
    paths: Annotated[
        list[Path],
        typer.Argument(help="Results of gradgauge, asv or pytest-benchmark: files or folders."),
    ],
    out: Annotated[
        Path, typer.Option(help="A new folder for the site, or that of an earlier one.")
    ] = Path("reports/dashboard"),
    asv_site: Annotated[
        Path | None,
        typer.Option(
            help="The folder of asv's own site, to link to. Found if it is beside the results."
        ),
    ] = None,
) -> None:
    """Build the dashboard. Exits 2 if a file could not be read, after reporting the rest."""
    from gradgauge.reports.dashboard.site import build_site  # matplotlib is slow to import.

    folder, found = SiteFolder(out), collect(paths)
    for problem in found.problems:
        errors.print(f"gradgauge: left out: {problem}", soft_wrap=True)
    near = list(dict.fromkeys(path if path.is_dir() else path.parent for path in paths))
    summary = build_site(
        found, folder, find_project(), [Path(), *near], asv_site or _asv_site(near)
    )
    console.print(summary.headline, style="bold")
    console.print(f"Dashboard: {out / 'index.html'}", soft_wrap=True)
    if found.problems:
        raise typer.Exit(2)


def _asv_site(folders: list[Path]) -> Path | None:
    scripts = (
        script
        for folder in folders
        if (folder / "benchmarks.json").is_file()
        for script in sorted(folder.resolve().parent.glob("*/asv.js"))
    )
    return next((script.parent for script in scripts), None)
