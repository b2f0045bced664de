"""Limiting the time that the gate spends on a subject whose verdict can no longer change.

A subject passes only after every check. But once it has regressed for certain, further checks can
only add detail, and a commit that makes it slow or changes all of its results makes them dear.
"""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradgauge.cases import Group
from gradgauge.gate.changes import Change

OUT_OF_TIME = "it has regressed already; a larger --budget, or 0, runs every check"


@dataclass
class Patience:
    seconds: float = math.inf  # For each subject, from its first certain regression on.
    _deadlines: dict[tuple[str, str], float] = field(default_factory=dict)

    def notice(self, changes: Iterable[Change]) -> None:
        """Start the time of each subject that has a regression among these changes."""
        for change in (change for change in changes if change.regressions()):
            self._deadlines.setdefault(change.subject, time.monotonic() + self.seconds)

    def lasts_for(self, subject: tuple[str, str]) -> bool:
        return time.monotonic() < self._deadlines.get(subject, math.inf)

    @property
    def has_run_out(self) -> bool:
        """Whether that has happened for any subject, so that the gate fails whatever follows."""
        return not all(map(self.lasts_for, self._deadlines))

    def wants(self, group: Group) -> bool:
        return any(self.lasts_for((group.setting.routine, name)) for name in group.variants)
