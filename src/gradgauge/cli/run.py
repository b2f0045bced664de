"""`gradgauge run`."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from gradgauge import devices
from gradgauge.cases import select
from gradgauge.cli import options
from gradgauge.cli.output import console, errors, termination_as_interrupt, with_progress
from gradgauge.declarations.project import find_project
from gradgauge.declarations.suite import load_suite
from gradgauge.errors import UsageError
from gradgauge.measurements import timing
from gradgauge.reports import files, terminal
from gradgauge.results.environment import describe_environment
from gradgauge.results.store import Run
from gradgauge.workers.measure import measure
from gradgauge.workers.supervisor import DEFAULT_TIMEOUT, run_groups

INTERRUPTED = 130


def run(
    quick: options.Quick = False,
    out: Annotated[
        Path, typer.Option(help="The folder for the report. An earlier run in it is replaced.")
    ] = Path("reports/latest"),
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    routine: options.Routines = None,
    variant: options.Variants = None,
    workload: options.Workloads = None,
    dtype: options.Dtypes = None,
    device: options.Devices = None,
    threads: options.Threads = None,
) -> None:
    """Measure time, memory and error, and write the report."""
    project = find_project()
    suite = load_suite(project.suite)
    filters = options.filters(routine, variant, workload, dtype, device, threads, quick=quick)
    for name in filters.devices:
        devices.require(name)
    groups = select(suite, filters)
    files.claim_folder(out)

    measured = Run(describe_environment(project))
    task = partial(measure, budget=timing.QUICK if quick else timing.FULL)
    try:
        with (
            termination_as_interrupt(),
            closing(run_groups(suite, groups, task, timeout)) as batches,
        ):
            for results in with_progress(batches, [str(group.setting) for group in groups]):
                measured.results += results
                files.write_data(measured, out)
        measured.complete = True
    except KeyboardInterrupt:
        errors.print(f"Interrupted. Keeping the {len(measured.results)} cases that were measured.")

    if measured.results:
        files.write_data(measured, out)
        terminal.print_results(console, measured.results)
        files.write_page(measured, out)
        console.print(f"Report: {out / files.PAGE_NAME}", soft_wrap=True)
    if not measured.complete:
        raise typer.Exit(INTERRUPTED)
    if any(result.fails_the_run for result in measured.results):
        raise typer.Exit(1)
    if not any(result.measurable for result in measured.results):
        raise UsageError(f"no case could be measured: {measured.results[0].reason}")
