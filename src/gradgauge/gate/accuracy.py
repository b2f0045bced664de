"""The gate's checks of accuracy: each version against the oracle, and the head against the base.

Most commits change no bit of most results. So both versions first report a digest of their outputs,
and the costly checks run only where the digests differ or the head fails.
"""

import math
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from gradgauge.cases import Group, Setting
from gradgauge.core.processes import scratch_folder
from gradgauge.declarations.project import Project
from gradgauge.declarations.routine import Routine
from gradgauge.execution.outputs import case_name
from gradgauge.gate.changes import Change
from gradgauge.gate.patience import OUT_OF_TIME, Patience
from gradgauge.gate.sides import Case, Side, as_groups, by_case
from gradgauge.metrics.definitions import ACCURACY
from gradgauge.numerics import policy
from gradgauge.numerics.checks import Check
from gradgauge.results import known
from gradgauge.results.records import Result
from gradgauge.subjects.fixes import OTHER_RESULTS, reach_of_mending

_DIGEST = {"operation": "evaluate", "metrics": (), "record": "digest and state"}
Results = Mapping[Case, Result]


@dataclass(frozen=True)
class Accuracy:
    project: Project
    routines: Mapping[str, Routine]
    base: Side
    head: Side
    jobs: int
    # Outputs are compared only in these pairs of a routine's name and a dtype's. A changed formula
    # shows in one dtype, and the oracle holds the others to the same formula.
    dtypes: Collection[object]
    patience: Patience
    accepted: Mapping[str, str]
    # For each change that was compared, its whole difference and the part that no fix explains.
    _differences: dict[object, tuple[Check, Check]] = field(default_factory=dict)

    def change(self, case: Case, before: Results, after: Results, accuracy_only: bool) -> Change:
        """Return a case's change. One that lacks a result was given up, and is not compared."""
        routine, is_whole = case[0].routine, case in before and case in after
        base, head = (x[case] if is_whole else Result(*case, "subject") for x in (before, after))
        change = Change(base, head, self.project.thresholds_for(routine))
        change.accuracy_only = accuracy_only
        change.accepted, change.doubt = self.accepted.get(routine, ""), OUT_OF_TIME * (not is_whole)
        return change

    def further_changes(self, groups: Sequence[Group]) -> list[Change]:
        """Check the head in these cases, and return those in which it fails or has changed."""
        usual = [g for g in groups if (g.setting.routine, g.setting.dtype) in self.dtypes]
        with self.base.working_on(usual, _DIGEST) as digests:
            after, before = self._checked(self.head, groups), by_case(digests)
        known.excuse(after.values(), self.project.known_failures)
        unclear = [
            case
            for case in ((group.setting, name) for group in groups for name in group.variants)
            if case not in after
            or after[case].status in ("failed", "error")
            or "update_lost" in after[case].metrics
            or (
                _summary(after[case]) != _summary(before[case])
                if case in before
                else not after[case].outputs or (case[0].routine, case[0].dtype) in self.dtypes
            )
        ]
        before = self._checked(self.base, as_groups([case for case in unclear if case in after]))
        changes = [self.change(case, before, after, accuracy_only=True) for case in unclear]
        for change in changes:
            change.base.imported = change.head.imported = None  # The timed cases hold them.
        self.patience.notice(change for change in changes if not _is_only_at_the_head(change))
        return changes

    def compare_outputs(self, changes: list[Change]) -> None:
        """Judge the `difference` of each case whose two versions gave other bits, small first."""
        differing = [
            change
            for change in changes
            if change.base.outputs and change.head.outputs and not change.doubt
            if change.base.outputs != change.head.outputs
            if (change.subject[0], change.head.setting.dtype) in self.dtypes
        ]
        for _, batch in groupby(sorted(differing, key=self._is_large), self._batch):
            self._compare({change.case: change for change in batch})

    def conclude(self, changes: list[Change]) -> list[Change]:
        """Let a fix explain differences, now that all checks have shown which subjects have one."""
        mended = {change.subject for change in changes if change.mended_checks}
        for change in (change for change in changes if change.key in self._differences):
            whole, unexplained = self._differences[change.key]
            change.fixed = change.subject in mended and unexplained.passed and not whole.passed
            is_explained = change.fixed or change.subject not in mended
            change.difference = whole if is_explained else unexplained
        timed = [change for change in changes if not change.accuracy_only]
        return [*timed, *_without_inherited_faults([c for c in changes if c.accuracy_only])]

    def is_quick(self, setting: Setting) -> bool:
        """Whether a further case is one of the small and short ones."""
        workload = self.routines[setting.routine].workload(setting.workload)
        return workload.tier == "quick" and not self._is_for_timing(Group(setting, ()))

    def _is_large(self, change: Change) -> bool:
        return not change.accuracy_only or self._is_for_timing(Group(change.head.setting, ()))

    def _batch(self, change: Change) -> object:
        """The outputs of a real model are large, so they go to the disk one case at a time."""
        return change.key if self._is_large(change) else change.head.setting.routine

    def _compare(self, changes: dict[Case, Change]) -> None:
        limits = {
            case_name(Group(setting, ()), name): [
                change.thresholds.results,
                _rounding(change),
                self._room_for_a_fix(change),
            ]
            for (setting, name), change in changes.items()
        }
        with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
            request: dict[str, object] = {"operation": "save_outputs", "folder": folder}
            found = self.head.results(as_groups(list(changes)), request, self.jobs)
            saved = as_groups([case for case, result in found.items() if result.measurable])
            request = {"operation": "compare_outputs", "folder": folder, "limits": limits}
            with self.base.working_on(saved, request, self.jobs) as results:
                for result in results:
                    found[case := (result.setting, result.variant)] = result
                    if checks := result.checks:
                        self._differences[changes[case].key] = checks[0], checks[-1]
                        changes[case].difference = checks[-1]  # No later finding excuses this part.
                        self.patience.notice([changes[case]])
        for case, change in changes.items():
            if change.key in self._differences or change.regressions():
                continue
            if self.patience.lasts_for(change.subject):
                change.doubt = f"its results differ from the base's, and then: {found[case].reason}"
            else:
                change.difference = Check.unchecked("results", OUT_OF_TIME)

    def _room_for_a_fix(self, change: Change) -> dict[str, float]:
        """Return the share of its norm by which a fix may move each of the case's outputs."""
        routine = self.routines[change.subject[0]]
        before = {check.quantity: check for check in change.base.checks}
        if routine.oracle_is_subject or routine.variant(change.subject[1]).target is routine.oracle:
            # The head agrees with itself whatever it computes, so only the base's fault counts.
            mended = {check.quantity: reach_of_mending(check) for check in change.mended_checks}
            return (
                dict.fromkeys(before, 0.0) | mended | {OTHER_RESULTS: max([0.0, *mended.values()])}
            )
        worse = {check.quantity for check in change.less_accurate_checks}
        confirmed = {
            c.quantity: c.status == "ok" and c.quantity not in worse for c in change.head.checks
        }
        confirmed[OTHER_RESULTS] = change.head.status == "ok" and not worse
        return {name: math.inf if holds else 0.0 for name, holds in confirmed.items()}

    def _checked(self, side: Side, groups: Sequence[Group]) -> dict[Case, Result]:
        found: dict[Case, Result] = {}
        for thorough in (True, False):
            chosen = [group for group in groups if self._is_for_timing(group) != thorough]
            request = _DIGEST | {"metrics": ACCURACY, "thorough": thorough}
            # The oracle of a real model takes gigabytes.
            found |= side.results(chosen, request, self.jobs if thorough else min(self.jobs, 2))
        return found

    def _is_for_timing(self, group: Group) -> bool:
        routine = self.routines[group.setting.routine]
        return bool(routine.hard) and any(
            w.name == group.setting.workload for w in routine.workloads
        )


def _summary(result: Result) -> object:
    return result.outputs, result.metrics.get("state_per_weight")


def _rounding(change: Change) -> float:
    """Return how far apart two correct versions may be through rounding alone."""
    sides = change.base, change.head
    errors = [side.metrics.get("error") for side in sides if side.status != "failed"]
    return policy.TIMES_THE_KNOWN_ERROR * sum(error.value for error in errors if error)


def _without_inherited_faults(changes: list[Change]) -> Iterator[Change]:
    """Leave out the cases that a new option brings, if they only show an old fault again."""

    def faults(result: Result) -> set[object]:
        failed = {check.quantity for check in result.checks if not check.passed}
        return {result.exception} if result.status == "error" else {*failed}

    old: dict[object, set[object]] = {}
    for change in (change for change in changes if not change.base.blames_the_setup):
        old.setdefault(change.subject, set()).update(faults(change.base))
    for change in changes:
        inherited = faults(change.head) <= old.get(change.subject, set())
        if not (inherited and _is_only_at_the_head(change)):
            yield change


def _is_only_at_the_head(change: Change) -> bool:
    return change.base.stage in ("suite", "workload") or change.is_new
