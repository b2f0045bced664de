"""What `run` and `verify` share: from filters to a folder of results and an exit status."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path

import typer

from gradgauge import devices
from gradgauge.cases import Filters, Group, select
from gradgauge.cli.output import console, errors, termination_as_interrupt, with_progress
from gradgauge.declarations.project import Project, find_project
from gradgauge.declarations.suite import Suite, load_suite
from gradgauge.errors import UsageError
from gradgauge.reports import files
from gradgauge.results.environment import describe_environment
from gradgauge.results.records import CaseResult
from gradgauge.results.store import FORMAT, FORMAT_VERSION, Run

INTERRUPTED = 130
# Writing costs time in proportion to all results so far, so it gets at most this share.
_SHARE_FOR_WRITING = 0.05


def plan(filters: Filters) -> tuple[Project, Suite, list[Group]]:
    project = find_project()
    suite = load_suite(project.suite)
    project.check_routine_names(suite.routines)
    for name in filters.devices:
        devices.require(name)
    return project, suite, select(suite, filters)


def conduct(
    command: str,
    project: Project,
    batches: Generator[list[CaseResult], None, None],
    labels: Sequence[str],
    out: Path,
    show: Callable[[list[CaseResult]], None],
    *,
    fail_fast: bool = False,
) -> None:
    """Collect the batches into `out` as they come, show them, and exit with the verdict."""
    files.claim_folder(out, files.RUN_FILES, FORMAT, FORMAT_VERSION)
    run = Run(describe_environment(project), command=command)
    interrupted, next_write = False, 0.0
    try:
        with termination_as_interrupt(), closing(batches):
            for results in with_progress(batches, labels):
                run.results += results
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
        show(run.results)
        files.write_page(run, out)
        console.print(f"Report: {out / files.PAGE_NAME}", soft_wrap=True)
    if interrupted:
        raise typer.Exit(INTERRUPTED)
    if any(result.fails_the_run for result in run.results):
        raise typer.Exit(1)
    if not any(result.status != "unavailable" for result in run.results):
        raise UsageError(f"no case could be measured: {run.results[0].reason}")
