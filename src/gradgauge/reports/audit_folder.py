"""Ending an audit, from the command line or from Python: its files, its words and its status."""

from dataclasses import replace
from pathlib import Path

from rich.console import Console

from gradgauge.declarations.project import find_project
from gradgauge.reports import audit, files
from gradgauge.results.environment import describe_environment
from gradgauge.results.folder import PAGE_NAME, RunFolder
from gradgauge.results.store import Run
from gradgauge.results.tables import Tables


def publish(run: Run, out: Path, console: Console, doubt: str) -> None:
    """Write the audit's files and print its findings. The caller must have claimed the folder."""
    if not run.results:
        return
    project = find_project()
    found = describe_environment(replace(project, root=project.root or Path.cwd()), {})
    run.environment = found | run.environment
    for result in (
        result for result in run.results if result.saved_case and "rank" not in (result.site or ())
    ):
        result.saved_case = str(out.joinpath(*Path(str(result.saved_case)).parts[-2:]))
    folder, tables = RunFolder(out, run), Tables.of_run(run)
    folder.save()
    failed = any(result.fails_the_run for result in run.results)
    files.write_report(run, tables, folder.path, "" if failed else doubt)
    audit.print_audit(console, tables, run.environment["audit"], folder.path)
    for note in run.environment["notes"]:
        console.print(note, style="yellow", soft_wrap=True)
    console.print(f"Report: {folder.path / PAGE_NAME}", soft_wrap=True)
