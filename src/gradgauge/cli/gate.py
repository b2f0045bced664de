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
from gradgauge.cli.planning import Plan, filters_of, make_plan
from gradgauge.core.errors import UsageError, some_of
from gradgauge.execution.interpreters import differing_packages, find_interpreter
from gradgauge.execution.tree import Tree
from gradgauge.execution.worker import Environment
from gradgauge.gate import bisection, calibration, record, spreading
from gradgauge.gate.changes import why_not_compared
from gradgauge.gate.comparison import Gate, default_budget, further_groups, subjects_of
from gradgauge.gate.trees import exported, repository
from gradgauge.git import git
from gradgauge.reports import comparison
from gradgauge.reports.calibration import print_calibration
from gradgauge.results.environment import hosts_note
from gradgauge.results.folder import claimed


def compare(
    selection: Selection,
    base: str,
    head: str | None,
    base_python: str | None,
    head_python: str | None,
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
    filters = filters_of(selection, quick=True)
    plan = make_plan(selection, filters, base=base, python=pythons[0], cards=cards, ray=ray)
    gate = _gate(plan, budget, timeout)
    groups = take_shard(gate.groups, shard)
    gate = replace(
        gate,
        groups=groups,
        further=take_shard(gate.further, shard, may_be_empty=True),
        accept=accept or (),
        pythons=pythons,
        reports_removals=groups[0] is gate.groups[0],
    )
    environment = plan.environment() | plan.share(shard)
    environment["further_cases"] = sum(len(group.variants) for group in gate.further)
    if any(pythons):
        environment |= {"pythons": pythons, "packages": differing_packages(*pythons)}
    with _trees(gate, base, head) as trees, comparison_folder(out):
        notes = plan.notes
        if generated := trees[1].generated:
            names = some_of(generated, 3)
            notes.append(f"Both sides use the working tree's git-ignored files: {names}.")
            warn(notes[-1])
        older, newer = (record.Revision(tree.label, tree.commit) for tree in trees)
        if ray is None:
            changes = spreading.on_cards(gate, *trees, plan.cards)
        else:
            changes, environment["hosts"] = spreading.on_a_cluster(gate, *trees, ray)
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
    if doubt := why_not_compared(found.changes):
        raise UsageError(doubt)


def bisect(selection: Selection, good: str, bad: str, budget: float | None, timeout: float) -> None:
    gate = _gate(
        make_plan(selection, filters_of(selection, quick=True), base=good), budget, timeout
    )
    with _trees(gate, good, bad) as trees:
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


def calibrate(selection: Selection, seconds: float, budget: float | None, timeout: float) -> None:
    gate = _gate(make_plan(selection, filters_of(selection, quick=True)), budget, timeout)
    with _trees(gate, None, None) as trees:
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
def _trees(gate: Gate, first: str | None, second: str | None) -> Iterator[tuple[Tree, Tree]]:
    with (
        exported(gate.project, first, gate.pythons[0]) as older,
        exported(gate.project, second, gate.pythons[1]) as newer,
    ):
        yield older, newer
