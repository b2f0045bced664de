"""`gradgauge list`."""

from typing import Annotated

import typer

from gradgauge.cli import options, planning
from gradgauge.cli.output import console
from gradgauge.reports.terminal import plain_table


@options.with_selection
def list_cases(
    selection: options.Selection,
    quick: options.Quick = False,
    hard: Annotated[bool, typer.Option("--hard", help="The cases of `verify` instead.")] = False,
) -> None:
    """Show the cases that `run` would measure."""
    _, suite, groups, *_ = planning.plan(selection, selection.filters(quick=quick, hard=hard))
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
