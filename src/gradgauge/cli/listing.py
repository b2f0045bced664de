"""`gradgauge list` prints the cases that the filters choose."""

from gradgauge.cli.options import Selection
from gradgauge.cli.output import console, show
from gradgauge.cli.planning import filters_of, make_plan
from gradgauge.reports.terminal import plain_table


def list_cases(selection: Selection, quick: bool, hard: bool) -> None:
    plan = make_plan(selection, filters_of(selection, quick=quick, hard=hard))
    table = plain_table("", "routine", "workload", "dtype", "device", "threads", "variants")
    for column in table.columns[:-1]:
        column.no_wrap = True
    for group in plan.groups:
        declared = plan.routines[group.setting.routine]
        names = (name + "*" * (declared.variant(name).role == "subject") for name in group.variants)
        table.add_row(*map(str, vars(group.setting).values()), " ".join(names))
    console.print(table)
    cases = sum(len(group.variants) for group in plan.groups)
    origin = " ".join(plan.flags) or plan.source.suite
    show(f"{cases} cases from {origin}. * marks a subject, which must pass.")
