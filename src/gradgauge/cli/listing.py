"""`gradgauge list`."""

from dataclasses import replace
from typing import Annotated

import typer

from gradgauge.cases import select
from gradgauge.cli import options
from gradgauge.cli.output import console
from gradgauge.declarations.project import find_project
from gradgauge.declarations.suite import load_suite
from gradgauge.reports.terminal import plain_table


def list_cases(
    quick: options.Quick = False,
    hard: Annotated[bool, typer.Option("--hard", help="The cases of `verify` instead.")] = False,
    routine: options.Routines = None,
    variant: options.Variants = None,
    workload: options.Workloads = None,
    dtype: options.Dtypes = None,
    device: options.Devices = None,
    threads: options.Threads = None,
) -> None:
    """Show the cases that `run` would measure."""
    suite = load_suite(find_project().suite)
    filters = options.filters(routine, variant, workload, dtype, device, threads, quick=quick)
    groups = select(suite, replace(filters, hard=hard))
    table = plain_table("")
    for heading in ("routine", "workload", "dtype", "device", "threads"):
        table.add_column(heading, no_wrap=True)
    table.add_column("variants", overflow="fold")
    for group in groups:
        declared = suite.routines[group.setting.routine]
        names = (name + "*" * (declared.variant(name).role == "subject") for name in group.variants)
        table.add_row(*map(str, vars(group.setting).values()), " ".join(names))
    console.print(table)
    cases = sum(len(group.variants) for group in groups)
    console.print(
        f"{cases} cases from {suite.folder}. * marks a subject, which must pass.", soft_wrap=True
    )
