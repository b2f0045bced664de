"""`gradgauge verify`."""

from collections.abc import Generator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from gradgauge.cases import Filters, Group, Setting, take_shard
from gradgauge.cli import options, planning, session
from gradgauge.cli.output import console
from gradgauge.declarations.suite import Suite
from gradgauge.errors import UsageError
from gradgauge.reports.verify_terminal import print_search, print_verification
from gradgauge.results.records import CaseResult
from gradgauge.results.specimen import WORKLOAD, read_specimen
from gradgauge.workers import measure
from gradgauge.workers.job import Task
from gradgauge.workers.supervisor import DEFAULT_TIMEOUT, run_groups

# Accuracy does not depend on a fresh process, and starting one for each regime would dominate.
_GROUPS_PER_WORKER = 1000


@options.with_selection
def verify(
    selection: options.Selection,
    seed: Annotated[
        list[int] | None,
        typer.Option(
            min=0,
            max=2**32,
            help="The inputs' seed: 0 unless given. Repeatable.",
            show_default=False,
        ),
    ] = None,
    search: Annotated[
        float | None,
        typer.Option(
            min=1,
            metavar="SECONDS",
            help="Hunt this long in all for the worst small inputs, and save them. "
            "Takes the subjects in float32, unless filters say otherwise.",
        ),
    ] = None,
    case: Annotated[Path | None, typer.Option(help="Replay a case that --search saved.")] = None,
    fail_fast: Annotated[
        bool, typer.Option("--fail-fast", help="Stop at the first subject that fails.")
    ] = False,
    out: options.Out = Path("reports/verify"),
    shard: options.Shard = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Check accuracy alone, on ordinary and hard inputs."""
    filters = selection.filters(hard=True)
    variant, workload, dtype = filters.variants, filters.workloads, filters.dtypes
    seeds = list(dict.fromkeys(seed or [0]))
    show = partial(print_verification, console, each=bool(workload or case))
    if search is not None and (case or workload or len(seeds) > 1):
        raise UsageError(
            "--search makes its own inputs; leave out --case, --workload and further seeds"
        )

    tasks: dict[int, Task]
    if case is not None:
        specimen = read_specimen(case)
        variants, dtypes = variant or [specimen.variant], dtype or [specimen.dtype]
        filters = replace(filters, routines=[specimen.routine], variants=variants, dtypes=dtypes)
        plan = planning.plan(selection, filters)
        groups = _one_for_each_routine(plan.groups, WORKLOAD)
        tasks = {0: partial(measure.replay, specimen=specimen, path=str(case))}
    elif search is not None:
        from gradgauge.workers.search import search as hunt  # Hypothesis is slow to import.

        plan = planning.plan(selection, replace(filters, dtypes=dtype or ["float32"]))
        groups = _searchable(plan.suite, plan.groups, filters)
        tasks = {
            seeds[0]: partial(
                hunt, seconds=search / len(groups), seed=seeds[0], folder=out / "cases"
            )
        }
        show = partial(print_search, console)
    else:
        plan = planning.plan(selection, filters)
        groups = plan.groups
        tasks = {each: partial(measure.verify, seed=each) for each in seeds}

    groups = take_shard(groups, shard)
    labels = [
        group.setting.routine + (f", seed {each}" if len(tasks) > 1 else "")
        for each in tasks
        for group in groups
    ]
    batches = _for_each_seed(plan.suite, groups, tasks, timeout)
    session.conduct("verify", plan, batches, labels, out, show, fail_fast=fail_fast)


def _for_each_seed(
    suite: Suite, groups: list[Group], tasks: dict[int, Task], timeout: float
) -> Generator[list[CaseResult], None, None]:
    for seed, task in tasks.items():
        for results in run_groups(suite, groups, task, timeout, per_worker=_GROUPS_PER_WORKER):
            yield [replace(result, seed=seed) for result in results]


def _one_for_each_routine(groups: list[Group], workload: str) -> list[Group]:
    merged: dict[Setting, dict[str, None]] = {}
    for group in groups:
        setting = replace(group.setting, workload=workload)
        merged.setdefault(setting, {}).update(dict.fromkeys(group.variants))
    return [Group(setting, tuple(variants)) for setting, variants in merged.items()]


def _searchable(suite: Suite, groups: list[Group], filters: Filters) -> list[Group]:
    singles = [
        Group(group.setting, (name,))
        for group in _one_for_each_routine(groups, "search")
        for routine in [suite.routines[group.setting.routine]]
        for name in group.variants
        if (filters.variants or routine.variant(name).role == "subject")
        and routine.searched_inputs(name, group.setting.dtype)
    ]
    if not singles:
        raise UsageError(
            "nothing to search: no chosen routine declares HardInputs that are searched"
        )
    return singles
