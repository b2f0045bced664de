"""`gradgauge compare`, `bisect` and `calibrate`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gradgauge.cases import take_shard
from gradgauge.cli import options, planning, session
from gradgauge.cli.output import console, errors, termination_as_interrupt
from gradgauge.errors import UsageError
from gradgauge.gate import bisection, calibration, record
from gradgauge.gate.comparison import Gate, default_budget, subjects_of
from gradgauge.gate.trees import Tree, exported
from gradgauge.git import git
from gradgauge.reports import comparison
from gradgauge.reports.calibration import print_calibration
from gradgauge.results.store import claim_folder
from gradgauge.workers.supervisor import DEFAULT_TIMEOUT

Budget = Annotated[
    float | None,
    typer.Option(
        min=0,
        metavar="SECONDS",
        help="When to stop sampling unclear cases: from 45 for one routine to 270 for many. "
        "With 0, time gets no verdict.",
    ),
]


@options.with_selection
def compare(
    selection: options.Selection,
    base: Annotated[str, typer.Argument(help="The commit to compare with.")],
    head: Annotated[
        str | None, typer.Argument(help="The commit to judge: the working tree unless given.")
    ] = None,
    budget: Budget = None,
    out: options.Out = Path("reports/compare"),
    shard: options.Shard = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """The regression gate: time, memory and error of two versions. Exits 1 on a regression."""
    plan = planning.plan(selection, selection.filters(quick=True), base=base)
    gate = _gate(plan, budget, timeout)
    gate = replace(gate, groups=take_shard(gate.groups, shard))
    with _trees(gate, base, head) as trees:
        claim_comparison_folder(out)
        changes = gate.compare(*trees)
    older, newer = (record.Revision(tree.label, tree.commit) for tree in trees)
    share = {"shard": shard or "1/1", "devices": selection.device or ["cpu"]}
    conclude(record.Comparison(older, newer, changes, [plan.environment() | share]), out)


def claim_comparison_folder(out: Path) -> None:
    claim_folder(out, comparison.FILE_NAMES, record.FORMAT, record.FORMAT_VERSION)


def conclude(found: record.Comparison, out: Path) -> None:
    changes = found.changes
    comparison.print_comparison(console, found)
    comparison.write_comparison(found, out)
    console.print(f"Written to {out}: {', '.join(comparison.FILE_NAMES)}", soft_wrap=True)
    if any(change.regressions() for change in changes):
        raise typer.Exit(1)
    if not any(change.head.measurable for change in changes):
        raise UsageError(f"no case could be measured: {changes[0].head.reason}")


@options.with_selection
def bisect(
    selection: options.Selection,
    good: Annotated[str, typer.Argument(help="A commit without the regression.")],
    bad: Annotated[str, typer.Argument(help="A later commit with it.")],
    budget: Budget = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Find the commit behind each regression. Exits 1 if there is one."""
    plan = planning.plan(selection, selection.filters(quick=True), base=good)
    gate = _gate(plan, budget, timeout)
    with _trees(gate, good, bad) as trees:
        blames = bisection.bisect(gate, *trees)
    if not blames:
        console.print(f"No regression from {good} to {bad}, so there is nothing to bisect.")
        return
    assert gate.project.root is not None
    for suspects in dict.fromkeys(blame.suspects for blame in blames):
        sure = len(suspects) == 1
        console.print(
            "First bad commit:" if sure else "One of these; all but the last do not run:",
            style="bold",
        )
        for commit in suspects:
            console.print(
                f"  {git(gate.project.root, 'log', '-1', '--format=%h %s', commit)}", soft_wrap=True
            )
        for blame in (blame for blame in blames if blame.suspects == suspects):
            console.print(
                f"    {blame.change.name}: {comparison.describe(blame.regression)}", soft_wrap=True
            )
    raise typer.Exit(1)


@options.with_selection
def calibrate(
    selection: options.Selection,
    seconds: Annotated[
        float, typer.Option(min=0, help="How long to repeat the gate; at least once.")
    ] = 300,
    budget: Budget = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Measure this machine's false alarms and the smallest slowdown that it can see."""
    plan = planning.plan(selection, selection.filters(quick=True))
    gate = _gate(plan, budget, timeout)
    with _trees(gate, None, None) as trees:
        found = calibration.calibrate(gate, *trees, seconds)
    if not found.routines and found.inconclusive:
        raise UsageError("one timing of each case shows no noise; raise --budget or --seconds")
    if not found.routines:
        raise UsageError("no case could be timed; `gradgauge run --quick` shows why")
    print_calibration(console, found)


def _gate(plan: planning.Plan, budget: float | None, timeout: float) -> Gate:
    start, project, suite = time.monotonic(), plan.project, plan.suite
    groups = subjects_of(suite, plan.groups)

    def say(message: str) -> None:
        errors.print(f"[{time.monotonic() - start:.0f} s] {message}", soft_wrap=True)

    for note in plan.notes:
        errors.print(note, soft_wrap=True)
    cases = sum(len(group.variants) for group in groups)
    seconds = default_budget(groups) if budget is None else budget
    return Gate(project, suite, groups, cases, seconds, timeout, say)


@contextmanager
def _trees(gate: Gate, first: str | None, second: str | None) -> Iterator[tuple[Tree, Tree]]:
    try:
        with (
            termination_as_interrupt(),
            exported(gate.project, first) as older,
            exported(gate.project, second) as newer,
        ):
            yield older, newer
    except KeyboardInterrupt:
        errors.print("Interrupted.")
        raise typer.Exit(session.INTERRUPTED) from None
