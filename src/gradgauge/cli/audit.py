"""`gradgauge audit`: running a script under the audit, and reporting on it."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer
from rich.console import Console

from gradgauge.cli.output import INTERRUPTED, console, warn
from gradgauge.cli.scripts import Script
from gradgauge.core.errors import UsageError
from gradgauge.declarations.project import find_project
from gradgauge.reports import audit_ranks
from gradgauge.reports.audit import doubt
from gradgauge.reports.audit_folder import publish
from gradgauge.reproducing.scripts import remove_stored_commands
from gradgauge.results import store
from gradgauge.results.folder import RUN_FILES, claimed

_SECONDS_FOR_ANOTHER_RANK = 120


def audit(until_nan: bool, **options: Any) -> None:
    remove_stored_commands()
    script, since = Script(**options), time.time()
    script.settings = replace(script.settings, until_nan=until_nan)
    find_project()  # A fault in its table would otherwise look like the script's.
    shared: Path | None = None if script.out == options["out"] else options["out"]

    def report(file: Path, broke: str) -> store.Run:
        run = store.read_run(file) if file.exists() else store.Run({"audit": {}})
        publish(run, script.out, Console(quiet=True) if shared else console, broke or _doubt(run))
        if shared and run.results and (whole := audit_ranks.gathered(shared, since)):
            with claimed(
                shared, RUN_FILES, store.FORMAT, store.FORMAT_VERSION, _SECONDS_FOR_ANOTHER_RANK
            ):
                if not audit_ranks.is_reported(shared, whole, since):
                    publish(whole, shared, console, broke or _doubt(whole))
        return run

    with claimed(script.out, RUN_FILES, store.FORMAT, store.FORMAT_VERSION):
        run, broke, interrupted = script.run("audit", report)
    if any(result.fails_the_run for result in run.results):
        if broke:
            warn(f"gradgauge: {broke}")
        raise typer.Exit(1)
    if interrupted and (
        until_nan or run.environment["audit"].get("taken", 0) < script.settings.last
    ):
        raise typer.Exit(INTERRUPTED)
    if reason := broke or _doubt(run):
        raise UsageError(reason)


def _doubt(run: store.Run) -> str:
    found = doubt(run.environment["audit"], of_a_script=True)
    return found or ("" if run.complete else "the script ended in the middle of the audit")
