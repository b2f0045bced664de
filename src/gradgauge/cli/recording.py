"""`gradgauge record` and `gradgauge diff`."""

from pathlib import Path
from typing import Any

import typer

from gradgauge.cli.output import INTERRUPTED, console, show
from gradgauge.cli.scripts import Script
from gradgauge.core.errors import UsageError
from gradgauge.reports import runs
from gradgauge.results import recordings
from gradgauge.results.folder import PAGE_NAME
from gradgauge.training.diffing.verdict import compare


def record(**options: Any) -> None:
    script = Script(**options)

    def report(file: Path, broke: str) -> recordings.Stored:
        recording = recordings.read_file(file) if file.exists() else recordings.Stored()
        runs.publish_recording(console, recording, script.out)
        return recording

    with recordings.recording_into(script.out):
        recording, broke, interrupted = script.run("recording", report)
    if interrupted and runs.doubt(recording):
        raise typer.Exit(INTERRUPTED)
    if reason := broke or runs.doubt(recording):
        raise UsageError(reason)


def diff(a: Path, b: Path, out: Path) -> None:
    from gradgauge.reports.diff_page import write_report  # A recording need not wait for pandas.

    found = compare(a, b)
    write_report(found, out)
    runs.print_diff(console, found)
    show(f"Report: {out / PAGE_NAME}")
    raise typer.Exit(found.status)
