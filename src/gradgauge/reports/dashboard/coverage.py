"""What was compared with an earlier commit, and what was not."""

from collections import Counter
from dataclasses import dataclass

import pandas as pd

from gradgauge.reports.dashboard.history import History
from gradgauge.reports.dashboard.revisions import Revision


@dataclass(frozen=True)
class Coverage:
    """What one tool compared on one machine, at the newest revision that it has results for."""

    source: str
    machine: str
    newest: Revision
    revisions: int
    compared: int
    alone: int  # Series whose result there had nothing to be compared with.
    missing: int  # Series that earlier revisions have, and this one lacks.

    def __str__(self) -> str:
        start = f"{self.source} on {self.machine}, at {self.newest.label}: "
        if self.source in ("verify", "audit"):
            return start + "accuracy was checked against the oracle, and against no earlier commit."
        earlier = "its base" if self.source == "compare" else "earlier commits"
        parts = [
            f"{self.compared:,} series compared with {earlier}"
            if self.compared
            else "nothing was compared"
        ]
        if self.revisions == 1 and self.source != "compare":
            parts[0] += ", since there is no earlier commit with this machine and environment"
        elif self.alone:
            cause = (
                "new, or too noisy to decide"
                if self.source == "compare"
                else "without a usable result here or earlier"
            )
            parts.append(f"{self.alone:,} {cause}")
        parts += [f"{self.missing:,} not measured here"] * bool(self.missing)
        return start + "; ".join(parts) + "."


def coverage(
    table: pd.DataFrame, found: list[History], revisions: list[Revision]
) -> list[Coverage]:
    """Return the coverage of the subjects by each tool on each machine, newest first."""
    lines = []
    for (source, machine), rows in table.groupby(["source", "machine"])[
        ["revision", "environment"]
    ]:
        newest = revisions[rows.revision.max()]
        environments = rows.environment[rows.revision == newest.number]
        own = (
            h
            for h in found
            if (h.key.source, h.key.machine, h.role) == (source, machine, "subject")
            and not h.is_a_regression_alone
        )
        current = {*environments, ""}
        counts = Counter(h.is_compared_at(newest) for h in own if h.key.environment in current)
        count = rows.revision[rows.environment.isin(current)].nunique()
        lines.append(
            Coverage(
                str(source), str(machine), newest, count, counts[True], counts[False], counts[None]
            )
        )
    return sorted(lines, key=lambda line: (-line.newest.number, -line.compared))
