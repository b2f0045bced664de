"""`gradgauge compare`, `bisect` and `calibrate`, which are the commands of the regression gate."""

import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from gradgauge.cases import take_shard
from gradgauge.cli.options import Selection
from gradgauge.cli.output import console, show, warn
from gradgauge.cli.planning import Plan, filters_of, make_plan, project_of
from gradgauge.core.errors import UsageError, some_of
from gradgauge.execution.interpreters import differing_packages, find_interpreter
from gradgauge.execution.tree import Tree
from gradgauge.execution.worker import Environment
from gradgauge.gate import bisection, calibration, existing, record, spreading
from gradgauge.gate.comparison import Gate, default_budget, further_groups, subjects_of
from gradgauge.gate.trees import NO_SUITE, Sides, repository, versions
from gradgauge.git import git
from gradgauge.reports import comparison
from gradgauge.reports.calibration import print_calibration
from gradgauge.results.environment import hosts_note
from gradgauge.results.folder import claimed

Trees = tuple[Tree, Tree]


def compare(
    selection: Selection,
    base: str,
    head: str | None,
    base_python: str | None,
    head_python: str | None,
    pytest: list[str] | None,
    accept: list[str] | None,
    budget: float | None,
    out: Path,
    shard: str | None,
    cards: str | None,
    ray: str | None,
    timeout: float,
) -> None:
    pythons: Any = None, None
    if base_python or head_python:
        pythons = tuple(find_interpreter(x or sys.executable) for x in (base_python, head_python))
    with _planned(selection, pytest, (base, head), pythons, timeout, cards, ray) as (plan, trees):
        gate = replace(_gate(plan, budget, timeout), pythons=pythons, accept=accept or ())
        _compare(plan, replace(gate, reports=True), trees, shard, out)


def _compare(plan: Plan, gate: Gate, trees: Trees, shard: str | None, out: Path) -> None:
    pythons: Any = gate.pythons
    groups = take_shard(gate.groups, shard)
    gate = replace(
        gate,
        groups=groups,
        further=take_shard(gate.further, shard, may_be_empty=True),
        reports_removals=groups[0] is gate.groups[0],
    )
    environment = plan.environment() | plan.share(shard)
    environment["further_cases"] = sum(len(group.variants) for group in gate.further)
    environment["flags"] = plan.flags
    if any(pythons):
        environment |= {"pythons": pythons, "packages": differing_packages(*pythons)}
    with comparison_folder(out):
        notes = plan.notes
        if generated := trees[1].generated:
            names = some_of(generated, 3)
            notes.append(f"Both sides use the working tree's git-ignored files: {names}.")
            warn(notes[-1])
        if not_run := plan.not_run:
            notes.append(not_run)
            if plan.is_narrowed:
                warn(not_run)
            else:
                environment["not_run"] = f"{not_run} {existing.HOW_TO_RUN}"
        older, newer = (record.Revision(tree.label, tree.commit) for tree in trees)
        if plan.ray is None:
            changes = spreading.on_cards(gate, *trees, plan.cards)
        else:
            changes, environment["hosts"] = spreading.on_a_cluster(gate, *trees, plan.ray)
            notes += hosts_note(environment["hosts"])
        environment |= {"notes": notes} if notes else {}
        conclude(record.Comparison(older, newer, changes, [environment]), out)


def comparison_folder(out: Path) -> AbstractContextManager[None]:
    return claimed(out, comparison.FILE_NAMES, record.FORMAT, record.FORMAT_VERSION)


def conclude(found: record.Comparison, out: Path) -> None:
    """Write and print the comparison, and exit with its verdict."""
    comparison.write_comparison(found, out)
    comparison.print_comparison(console, found)
    show(f"Written to {out}: {', '.join(comparison.FILE_NAMES)}")
    if any(change.regressions() for change in found.changes):
        raise typer.Exit(1)
    if found.doubt:
        raise UsageError(found.doubt)


def bisect(
    selection: Selection,
    good: str,
    bad: str,
    pytest: list[str] | None,
    budget: float | None,
    timeout: float,
) -> None:
    with _planned(selection, pytest, (good, bad), (None, None), timeout) as (plan, trees):
        gate = _gate(plan, budget, timeout)
        blames = bisection.bisect(gate, *trees)
    if not blames:
        show(f"No regression from {good} to {bad}, so there is nothing to bisect.")
        return
    for suspects in dict.fromkeys(blame.suspects for blame in blames):
        sure = len(suspects) == 1
        show(
            "First bad commit:" if sure else "One of these; all but the last do not run:",
            style="bold",
        )
        for commit in suspects:
            show(f"  {git(repository(gate.project), 'log', '-1', '--format=%h %s', commit)}")
        for blame in (blame for blame in blames if blame.suspects == suspects):
            show(f"    {blame.change.name}: {comparison.describe(blame.regression)}")
    raise typer.Exit(1)


def calibrate(
    selection: Selection,
    seconds: float,
    pytest: list[str] | None,
    budget: float | None,
    timeout: float,
) -> None:
    with _planned(selection, pytest, (None, None), (None, None), timeout) as (plan, trees):
        gate = _gate(plan, budget, timeout)
        found = calibration.calibrate(replace(gate, further=[]), *trees, seconds)
    if not found.routines and found.inconclusive:
        raise UsageError("one timing of each case shows no noise; raise --budget or --seconds")
    if not found.routines:
        raise UsageError("no case could be timed; `gradgauge run --quick` shows why")
    print_calibration(console, found)


def _gate(plan: Plan, budget: float | None, timeout: float) -> Gate:
    start, groups = time.monotonic(), subjects_of(plan.routines, plan.groups)

    def say(message: str) -> None:
        warn(f"[{time.monotonic() - start:.0f} s] {message}")

    for note in plan.notes:
        warn(note)
    cases = sum(len(group.variants) for group in groups)
    seconds = default_budget(groups) if budget is None else budget
    environment = Environment(plan.source, timeout=timeout)
    further = further_groups(plan.routines, groups, plan.filters)
    return Gate(
        plan.project, environment, plan.routines, groups, cases, seconds, say, further, plan.filters
    )


@contextmanager
def _planned(
    selection: Selection,
    pytest: list[str] | None,
    revisions: Sides,
    pythons: Sides,
    timeout: float,
    cards: str | None = None,
    ray: str | None = None,
) -> Iterator[tuple[Plan, Trees]]:
    """Copy both versions, and choose the cases. Only the copies can tell which benchmarks exist."""
    project, own = project_of(selection), bool(selection.optimizer or selection.function)
    if own and pytest:
        raise UsageError("give --pytest, or else --optimizer or --function")
    filters, not_run = filters_of(selection, quick=True), ""
    if own:
        project = replace(project, asv=None, pytest=())
    else:
        project = existing.with_existing_suites(project, pytest or ())
        not_run = existing.left_out(project)
    if not (own or project.suite or project.has_existing_suites):
        raise UsageError(f"{not_run} {existing.HOW_TO_RUN}" if not_run else NO_SUITE)
    with versions(project, revisions, pythons, timeout) as (project, environments):
        plan = make_plan(selection, filters, project, environments, cards=cards, ray=ray)
        if not (pytest or selection.own().keys() - {"skip"}):
            project.check_routine_names(plan.routines)
        narrowed = bool(pytest or filters.routines)
        trees: Any = tuple(each.tree for each in environments)
        yield replace(plan, not_run=not_run, is_narrowed=narrowed), trees
