"""What `run` and `verify` share: from filters to a folder of results and an exit status."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import typer

from gradgauge.cli.output import console, errors, termination_as_interrupt, with_progress
from gradgauge.cli.planning import Plan
from gradgauge.errors import UsageError
from gradgauge.results.records import CaseResult
from gradgauge.results.store import FORMAT, FORMAT_VERSION, Run, claim_folder

INTERRUPTED = 130
# Writing costs time in proportion to all results so far, so it gets at most this share.
_SHARE_FOR_WRITING = 0.05


def conduct(
    command: str,
    planned: Plan,
    batches: Generator[list[CaseResult], None, None],
    labels: Sequence[str],
    out: Path,
    show: Callable[[Run], None],
    *,
    fail_fast: bool = False,
) -> None:
    """Collect the batches into `out` as they come, show them, and exit with the verdict."""
    from gradgauge.reports import files  # Workers import this module, and need no matplotlib.

    claim_folder(out, files.RUN_FILES, FORMAT, FORMAT_VERSION)
    run = Run(planned.environment(), command=command)
    interrupted, next_write = False, 0.0
    try:
        with termination_as_interrupt(), closing(batches):
            for results in with_progress(batches, labels):
                run.results += [replace(each, flags=planned.flags or None) for each in results]
                if (start := time.monotonic()) >= next_write:
                    files.write_data(run, out)
                    next_write = start + (time.monotonic() - start) / _SHARE_FOR_WRITING
                if fail_fast and any(result.fails_the_run for result in results):
                    break
            else:
                run.complete = True
    except KeyboardInterrupt:
        interrupted = True
        errors.print(f"Interrupted. Keeping the {len(run.results)} cases that were measured.")

    if run.results:
        files.write_data(run, out)
        show(run)
        for note in planned.notes:
            console.print(note, style="yellow", soft_wrap=True)
        files.write_page(run, out)
        console.print(f"Report: {out / files.PAGE_NAME}", soft_wrap=True)
    if interrupted:
        raise typer.Exit(INTERRUPTED)
    if any(result.fails_the_run for result in run.results):
        raise typer.Exit(1)
    if not any(result.status != "unavailable" for result in run.results):
        raise UsageError(f"no case could be measured: {run.results[0].reason}")
