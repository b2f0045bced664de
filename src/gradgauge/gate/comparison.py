"""Comparing two trees, case by case."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean

from gradgauge.cases import Group
from gradgauge.declarations.project import Project
from gradgauge.declarations.routine import Routine
from gradgauge.errors import UsageError
from gradgauge.execution.pool import Pool
from gradgauge.execution.tree import Tree
from gradgauge.execution.worker import Environment
from gradgauge.gate import sequential
from gradgauge.gate.changes import Change
from gradgauge.gate.pairs import SideLost, fresh_pair
from gradgauge.metrics.definitions import UNTIMED

_BUDGET_FOR_ONE_ROUTINE, _BUDGET_PER_FURTHER_ROUTINE = 45.0, 22.5
# The first so many rounds take every unclear case, and then one in so many does.
_ROUNDS_FOR_ALL = 3
Sides = tuple[Environment, Environment]


@dataclass(frozen=True)
class Gate:
    project: Project
    environment: Environment
    routines: Mapping[str, Routine]
    groups: list[Group]
    # The cases that share the false-alarm rate: those of all shards.
    cases: int
    budget: float
    say: Callable[[str], None] = lambda message: None

    def compare(self, base: Tree, head: Tree, *, timed: bool = True) -> list[Change]:
        deadline = time.monotonic() + self.budget
        self.say(f"Memory and error of {base.label} and {head.label}")
        sides = replace(self.environment, tree=base), replace(self.environment, tree=head)
        # These repeat exactly, so one untimed pass is enough, and both sides can run at once.
        request = {"operation": "evaluate", "metrics": UNTIMED}
        older, newer = (Pool(side, self.routines, self.groups, request) for side in sides)
        with older, newer:
            before, after = ([each for batch in pool for each in batch] for pool in (older, newer))
        changes = [
            Change(old, new, self.project.thresholds_for(new.setting.routine))
            for old, new in zip(before, after, strict=True)
        ]
        self._require_own_code(changes)
        if timed:
            self._time([change for change in changes if change.timeable], sides, deadline)
        return changes

    def narrowed_to(self, changes: list[Change]) -> "Gate":
        groups = [
            Group(setting, (variant,)) for setting, variant in dict.fromkeys(c.key for c in changes)
        ]
        return replace(self, groups=groups, cases=len(groups))

    def _require_own_code(self, changes: list[Change]) -> None:
        for change in changes:
            if change.comparable and not (change.base.imported or change.head.imported):
                raise UsageError(
                    f"{change.name} imports nothing from the folder {self.project.source!r}, so no "
                    "commit could change it. Set `source` under [tool.gradgauge] to the folder "
                    "that holds your packages."
                )

    def _time(self, changes: list[Change], sides: Sides, deadline: float) -> None:
        unclear, rounds = changes, 0
        while chosen := self._next_round(unclear, rounds, deadline):
            if rounds in (0, *sequential.LOOKS):
                self.say(f"Timing {len(unclear)} cases, from round {rounds + 1}")
            for _, alike in groupby(chosen, lambda change: change.head.setting.device):
                self._observe(list(alike), sides)
            rounds += 1
            unclear = [
                change
                for change in unclear
                if change.comparable
                and not sequential.is_settled(change.log_ratios, change.thresholds.time, self.cases)
            ]
        for change in changes:
            if change.comparable and change.log_ratios:
                change.time = sequential.estimate(
                    change.log_ratios, change.thresholds.time, self.cases
                )

    def _next_round(self, unclear: list[Change], rounds: int, deadline: float) -> list[Change]:
        """The cases that look slower get most of the time, since only they can fail the gate."""
        if not rounds:
            return unclear
        suspects = [
            change
            for change in unclear
            if change.log_ratios and fmean(change.log_ratios) > math.log1p(change.thresholds.time)
        ]
        focused = rounds >= _ROUNDS_FOR_ALL and rounds % _ROUNDS_FOR_ALL
        for chosen in (suspects,) if focused and suspects else (unclear, suspects):
            if time.monotonic() + sum(change.cost for change in chosen) < deadline:
                return chosen
        return []

    def _observe(self, changes: list[Change], sides: Sides) -> None:
        with fresh_pair(*sides) as pair:
            for setting, alike in groupby(changes, lambda change: change.head.setting):
                start, by_name = time.monotonic(), {each.head.variant: each for each in alike}
                try:
                    timed = pair.time(Group(setting, tuple(by_name)))
                except SideLost as loss:
                    broken = (by_name[loss.variant].base, by_name[loss.variant].head)[loss.side]
                    broken.abandon(f"while being timed: {loss}")
                    return
                for name, (log_ratio, seconds) in timed.items():
                    by_name[name].cost = (time.monotonic() - start) / len(timed)
                    by_name[name].log_ratios.append(log_ratio)
                    by_name[name].base_seconds.append(seconds)


def default_budget(groups: list[Group]) -> float:
    routines = len({group.setting.routine for group in groups})
    return min(_BUDGET_FOR_ONE_ROUTINE + _BUDGET_PER_FURTHER_ROUTINE * (routines - 1), 270.0)


def subjects_of(routines: Mapping[str, Routine], groups: list[Group]) -> list[Group]:
    """Only subjects can regress. A peer is the same code on both sides."""
    narrowed = [
        replace(group, variants=variants)
        for group in groups
        for routine in [routines[group.setting.routine]]
        if (variants := tuple(v for v in group.variants if routine.variant(v).role == "subject"))
    ]
    if not narrowed:
        raise UsageError("the gate compares subjects, and these filters choose none")
    return narrowed
