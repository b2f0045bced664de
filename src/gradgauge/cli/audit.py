"""`gradgauge audit`: running a script under the audit, and reporting on it."""

from pathlib import Path
from typing import Any

import typer

from gradgauge.cli.output import INTERRUPTED, console, warn
from gradgauge.cli.scripts import Script
from gradgauge.core.errors import UsageError
from gradgauge.declarations.project import find_project
from gradgauge.reports.audit import doubt
from gradgauge.reports.audit_folder import publish
from gradgauge.reproducing.scripts import remove_stored_commands
from gradgauge.results import store
from gradgauge.results.folder import RUN_FILES, claimed


def audit(**options: Any) -> None:
    remove_stored_commands()
    script = Script(**options)
    find_project()  # A fault in its table would otherwise look like the script's.

    def report(file: Path, broke: str) -> store.Run:
        run = store.read_run(file) if file.exists() else store.Run({"audit": {}})
        publish(run, script.out, console, broke or _doubt(run))
        return run

    with claimed(script.out, RUN_FILES, store.FORMAT, store.FORMAT_VERSION):
        run, broke, interrupted = script.run("audit", report)
    if any(result.fails_the_run for result in run.results):
        if broke:
            warn(f"gradgauge: {broke}")
        raise typer.Exit(1)
    if interrupted and run.environment["audit"].get("taken", 0) < script.settings.last:
        raise typer.Exit(INTERRUPTED)
    if reason := broke or _doubt(run):
        raise UsageError(reason)


def _doubt(run: store.Run) -> str:
    found = doubt(run.environment["audit"], of_a_script=True)
    return found or ("" if run.complete else "the script ended in the middle of the audit")
