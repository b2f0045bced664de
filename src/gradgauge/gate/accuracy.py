"""The gate's checks of accuracy: each version against the oracle, and the head against the base.

Most commits change no bit of most results. So both versions first report a digest of their outputs,
and the costly checks run only where the digests differ or the head fails.
"""

import math
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from gradgauge.cases import Group
from gradgauge.core.processes import scratch_folder
from gradgauge.declarations.project import Project
from gradgauge.declarations.routine import Routine
from gradgauge.execution.outputs import case_name
from gradgauge.gate.changes import Change
from gradgauge.gate.sides import Case, Side, as_groups, by_case
from gradgauge.metrics.definitions import ACCURACY
from gradgauge.numerics import policy
from gradgauge.results import known
from gradgauge.results.records import Result
from gradgauge.subjects.fixes import OTHER_RESULTS, reach_of_mending

_DIGEST = {"operation": "evaluate", "metrics": (), "record": "digest"}


@dataclass(frozen=True)
class Accuracy:
    project: Project
    routines: Mapping[str, Routine]
    base: Side
    head: Side
    jobs: int

    def further_changes(self, groups: Sequence[Group], dtypes: Collection[object]) -> list[Change]:
        """Check the head in these cases, and return those in which it fails or has changed.

        Outputs are compared only in `dtypes`, which holds pairs of a routine's name and a dtype's.
        A changed formula shows in one dtype, and the oracle holds the others to the same formula.
        """
        usual = [g for g in groups if (g.setting.routine, g.setting.dtype) in dtypes]
        with self.base.working_on(usual, _DIGEST) as digests:
            after, before = self._checked(self.head, groups), by_case(digests)
        known.excuse(after.values(), self.project.known_failures)
        unclear = [
            case
            for case in ((group.setting, name) for group in groups for name in group.variants)
            if after[case].status in ("failed", "error")
            or "update_lost" in after[case].metrics
            or (
                after[case].outputs != before[case].outputs
                if case in before
                else not after[case].outputs
            )
        ]
        before |= self._checked(self.base, as_groups(unclear))
        changes = [
            Change(
                before[case],
                after[case],
                self.project.thresholds_for(case[0].routine),
                accuracy_only=True,
            )
            for case in unclear
        ]
        for change in changes:
            change.base.imported = change.head.imported = None  # The timed cases hold them.
        return list(_without_inherited_faults(changes))

    def compare_outputs(self, changes: list[Change], dtypes: Collection[object]) -> None:
        """Judge the `difference` of each case whose two versions gave other bits."""
        differing = [
            change
            for change in changes
            if change.base.outputs and change.head.outputs and not change.doubt
            if change.base.outputs != change.head.outputs
            if (change.subject[0], change.head.setting.dtype) in dtypes
        ]
        mended = {change.subject for change in changes if change.mended_checks}
        for _, batch in groupby(differing, self._batch):
            self._compare({change.case: change for change in batch}, mended)

    def _batch(self, change: Change) -> object:
        """The outputs of a real model are large, so they go to the disk one case at a time."""
        setting = change.head.setting
        large = not change.accuracy_only or self._is_for_timing(Group(setting, ()))
        return change.key if large else setting.routine

    def _compare(self, changes: dict[Case, Change], mended: Collection[object]) -> None:
        limits = {
            case_name(Group(setting, ()), name): [
                change.thresholds.results,
                _rounding(change),
                self._room_for_a_fix(change) if change.subject in mended else None,
            ]
            for (setting, name), change in changes.items()
        }
        with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
            request: dict[str, object] = {"operation": "save_outputs", "folder": folder}
            found = self.head.results(as_groups(list(changes)), request, self.jobs)
            saved = as_groups([case for case, result in found.items() if result.measurable])
            request = {"operation": "compare_outputs", "folder": folder, "limits": limits}
            found |= self.base.results(saved, request, self.jobs)
        for case, change in changes.items():
            if found[case].checks:
                whole, *unexplained = found[case].checks
                change.fixed = any(check.passed for check in unexplained)
                change.difference = whole if change.fixed else found[case].checks[-1]
            elif not change.regressions():
                change.doubt = f"its results differ from the base's, and then: {found[case].reason}"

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
        only_at_the_head = change.base.stage in ("suite", "workload") or change.is_new
        if not (only_at_the_head and faults(change.head) <= old.get(change.subject, set())):
            yield change
