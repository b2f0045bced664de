"""Comparing two versions of the code under test, which are called the base and the head.

A comparison has three parts. Memory and error repeat exactly, so each side measures them once. Then
`accuracy` checks further cases and compares the two sides' results. Last, `rounds` times both sides
until each case has a verdict or the budget is spent. What has regressed is profiled afterwards.
"""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from gradgauge.cases import Filters, Group, is_named, select, usual_jobs
from gradgauge.core.call import DTYPES
from gradgauge.core.errors import UsageError
from gradgauge.declarations.project import Project
from gradgauge.declarations.routine import Routine
from gradgauge.execution.tree import Tree
from gradgauge.execution.worker import Environment
from gradgauge.gate import doubts
from gradgauge.gate.accuracy import Accuracy
from gradgauge.gate.changes import Change
from gradgauge.gate.explaining import explain
from gradgauge.gate.patience import Patience
from gradgauge.gate.rounds import Rounds
from gradgauge.gate.sides import Side, as_groups, by_case
from gradgauge.metrics.definitions import METRICS, RETENTION, UNTIMED
from gradgauge.results import known
from gradgauge.subjects.benchmark.declaring import BenchmarkRoutine

_BUDGET_FOR_ONE_CASE, _BUDGET_PER_FURTHER_CASE, _LARGEST_BUDGET = 40.0, 2.5, 270.0
_SHARE_AFTER_A_REGRESSION = 1 / 8  # Of the budget.
_CONFIRMATIONS = 2
Request = Mapping[str, Any]


@dataclass(frozen=True)
class Gate:
    """The cases to compare, and the settings of the comparison."""

    project: Project
    environment: Environment
    routines: Mapping[str, Routine]
    groups: list[Group]
    # The cases that share the false-alarm rate: those of all shards.
    cases: int
    budget: float
    say: Callable[[str], None] = lambda message: None
    further: list[Group] = field(default_factory=list)  # For accuracy alone.
    filters: Filters = field(default_factory=lambda: Filters(quick=True))
    accept: Sequence[str] = ()
    pythons: tuple[str | None, str | None] = (None, None)  # The base's and the head's.
    reports_removals: bool = True  # Of several shards, only one does.
    # The (routine, dtype) pairs in which outputs are compared: those timed in any shard.
    dtypes: Collection[object] = ()
    # Whether the outcome is for a reader. Regressions then get their causes, and a subject that
    # has one may be spared its slow checks.
    reports: bool = False

    def __post_init__(self) -> None:
        timed = {(group.setting.routine, group.setting.dtype) for group in self.groups}
        object.__setattr__(self, "dtypes", self.dtypes or timed)

    def compare(
        self, base: Tree, head: Tree, history: doubts.History | None = None, *, timed: bool = True
    ) -> list[Change]:
        """Return a `Change` for each case, except further ones that pass with the same bits."""
        deadline = time.monotonic() + self.budget
        history = history or doubts.History.of(self.project, base, head)
        hurries = self.reports and self.budget
        patience = Patience(self.budget * _SHARE_AFTER_A_REGRESSION if hurries else math.inf)
        sides = (
            replace(self.environment, tree=tree, python=python)
            for tree, python in zip((base, head), self.pythons, strict=True)
        )
        with ThreadPoolExecutor() as threads:  # Each side lists its subjects in a worker.
            side = partial(
                Side, routines=self.routines, filters=self.filters, wanted=patience.wants
            )
            older, newer = threads.map(side, sides)
        names = [*self.routines, *(routine for routine, _ in older.declared or ())]
        reasons = doubts.accepted(self.project, history, older, self.accept, names)
        jobs = usual_jobs(self.groups + self.further)
        accuracy = Accuracy(
            self.project, self.routines, older, newer, jobs, self.dtypes, patience, reasons
        )
        changes = self._without_the_clock(accuracy, history)
        for change in doubts.removed(self.project, older, newer) if self.reports_removals else ():
            change.accepted = reasons.get(change.subject[0], "")
            changes.append(change)
        if timed:
            until = deadline if self.budget else None
            rounds = Rounds(older, newer, self.cases, until, patience, self.say)
            rounds.time([change for change in changes if change.timeable])
        if self.reports:
            explain(changes, older, newer, self.project, self.say)
        return changes

    def in_order(self, changes: list[Change]) -> list[Change]:
        settings = dict.fromkeys(group.setting for group in self.groups + self.further)
        places = {setting: place for place, setting in enumerate(settings)}
        return sorted(changes, key=lambda c: (c.accuracy_only, places.get(c.case[0], len(places))))

    def _without_the_clock(self, accuracy: Accuracy, history: doubts.History) -> list[Change]:
        """Compare memory and results, in two stages. The first finds most regressions cheaply."""
        firsts = {(g.setting.routine, g.setting.device): g for g in reversed(self.groups)}
        early = [g for g in self.groups if g in firsts.values() or not g.setting.dtype]
        changes, left = list[Change](), [(g.setting, x) for g in self.further for x in g.variants]
        for is_early in (True, False):
            found: list[Change] = []
            if groups := [group for group in self.groups if (group in early) == is_early]:
                self._announce("Memory and error", groups, accuracy.patience)
                found = self._untimed(groups, accuracy, history)
            timed = [change for change in changes + found if not change.accuracy_only]
            lost = {c.subject for c in timed} - {c.subject for c in timed if _goes_on(c)}
            cases = [case for case in left if (case[0].routine, case[1]) not in lost]
            if cases := [case for case in cases if not is_early or accuracy.is_quick(case[0])]:
                self._announce("Further checks of accuracy", as_groups(cases), accuracy.patience)
                found += accuracy.further_changes(as_groups(cases))
                taken = set(cases)
                left = [case for case in left if case not in taken]
            accuracy.compare_outputs(found)
            changes += found
        return accuracy.conclude(self.in_order(changes))

    def narrowed_to(self, changes: list[Change]) -> "Gate":
        """Return a gate that has only the cases of these changes."""
        timed, further = (
            as_groups([change.case for change in changes if change.accuracy_only == kind])
            for kind in (False, True)
        )
        cases = max(sum(len(group.variants) for group in timed), 1)
        return replace(self, groups=timed, further=further, cases=cases, reports_removals=False)

    def _announce(self, work: str, groups: list[Group], patience: Patience) -> None:
        if cases := sum(len(group.variants) for group in filter(patience.wants, groups)):
            self.say(f"{work} in {cases} case{'s' * (cases > 1)}")

    def _untimed(
        self, groups: list[Group], accuracy: Accuracy, history: doubts.History
    ) -> list[Change]:
        """Measure memory and error. No clock is involved, so both sides can run at once."""
        base, head, metrics = accuracy.base, accuracy.head, (*UNTIMED, *RETENTION)
        request = {"operation": "evaluate", "metrics": metrics, "record": "digest and files"}
        # From opposite ends, so that a kernel that one side has compiled may serve the other.
        with base.working_on(groups[::-1], request) as results:
            after, before = head.results(groups, request), by_case(results)
        for side, found in ((base, before), (head, after)):
            side.retry_with_its_own_suite(found, request)
        known.excuse(after.values(), self.project.known_failures)
        cases = ((group.setting, name) for group in groups for name in group.variants)
        changes = [accuracy.change(case, before, after, accuracy_only=False) for case in cases]
        for change in (change for change in changes if not change.doubt):
            change.doubt = doubts.why_unlike(change, base, head)
            if not (change.doubt or any(self.pythons)):
                change.doubt = doubts.why_beyond_reach(change, self.project, history, head)
        benchmarks = [change for change in changes if head.is_a_benchmark(change.case)]
        unreached = doubts.why_no_benchmark_reaches(benchmarks, self.project)
        for change in benchmarks:
            change.doubt = change.doubt or unreached * (change.comparable and not any(self.pythons))
            routine = self.routines[change.subject[0]]
            if isinstance(routine, BenchmarkRoutine) and routine.entry["is_new"]:
                change.remark = "the base's suite lacks it, so the new one ran with both versions"
        for _ in range(_CONFIRMATIONS):
            _confirm_memory(benchmarks, base, head, request)
        accuracy.patience.notice(changes)
        return changes


def _confirm_memory(changes: list[Change], base: Side, head: Side, request: Request) -> None:
    """Measure a benchmark's rise in memory again, since threads and chance can move it."""
    risen = {c.case: c for c in changes if any(r.metric in METRICS for r in c.regressions())}
    with base.working_on(as_groups(list(risen)), request) as results:
        after, before = head.results(as_groups(list(risen)), request), by_case(results)
    for case, change in risen.items():
        for kept, again, best in (
            (change.base, before[case], max),
            (change.head, after[case], min),
        ):
            for name in (name for name in again.metrics if METRICS[name].ceiling):
                kept.metrics[name].value = best(kept.metrics[name].value, again.metrics[name].value)


def _goes_on(change: Change) -> bool:
    """Further cases would only repeat that a subject does not load."""
    return not change.doubt and change.head.status != "unavailable" and not change.head.stage


def further_groups(
    routines: Mapping[str, Routine], groups: list[Group], filters: Filters
) -> list[Group]:
    """Return the cases in which the subjects of `groups` are checked for accuracy alone.

    These are the cases of `verify`, and the other dtypes of the timed workloads.
    """
    subjects = {(group.setting.routine, name) for group in groups for name in group.variants}
    found = []
    for routine in (routines[name] for name in dict.fromkeys(g.setting.routine for g in groups)):
        hard = Filters(dtypes=filters.dtypes, devices=filters.devices, hard=True)
        with suppress(UsageError):  # It has none in these dtypes.
            found += select({routine.name: routine}, hard)
    cases = [(group.setting, name) for group in found for name in group.variants]
    for group in groups if not filters.dtypes else ():
        routine, setting = routines[group.setting.routine], group.setting
        workload = routine.workload(setting.workload)
        cases += [
            (replace(setting, dtype=dtype, threads=1), name)
            for dtype in workload.dtypes[1:]
            for name in group.variants
            # Little code takes float8, so it is checked only where the user has asked for it.
            if dtype in DTYPES and routine.variant(name).runs(workload, dtype, setting.device)
        ]
    return as_groups(
        [
            (setting, name)
            for setting, name in cases
            if (setting.routine, name) in subjects
            and not any(
                is_named(setting.workload, x, whole=True) for x in routines[setting.routine].skip
            )
        ]
    )


def default_budget(groups: list[Group]) -> float:
    """Return the seconds for a comparison of these groups."""
    cases = sum(len(group.variants) for group in groups)
    return min(_BUDGET_FOR_ONE_CASE + _BUDGET_PER_FURTHER_CASE * (cases - 1), _LARGEST_BUDGET)


def subjects_of(routines: Mapping[str, Routine], groups: list[Group]) -> list[Group]:
    """Return the groups without their peers, whose code is the same on both sides."""
    narrowed = [
        replace(group, variants=variants)
        for group in groups
        for routine in [routines[group.setting.routine]]
        if (variants := tuple(v for v in group.variants if routine.variant(v).role == "subject"))
    ]
    if not narrowed:
        raise UsageError("the gate compares subjects, and these filters choose none")
    return narrowed
