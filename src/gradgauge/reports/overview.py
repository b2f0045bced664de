"""One line for each routine of a library, and the figures of rounding in half types."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from gradgauge.reports import findings, summary
from gradgauge.results.tables import Tables

_MANY_ROUTINES, _MOST_NAMED = 20, 2
ROUNDING = (
    "These are for updates smaller than a weight's last place. lost: the share of the update that "
    "rounding takes away. bias: the drift towards zero, away from it, up or down."
)


class Line(NamedTuple):
    routine: str
    verdict: str  # "ok", "failed", "known", "refused" or "unchecked"
    passed: str  # Of the cases that were checked.
    lost: str
    faults: str


def is_a_library(cases: pd.DataFrame) -> bool:
    flags = shlex.split(cases["flags"].iloc[0])
    pattern = any(flag.startswith("--optimizer=") and set(flag) & set("*?[") for flag in flags)
    return bool(cases.routine.nunique() > (1 if pattern else _MANY_ROUTINES))


def lines(tables: Tables) -> Iterator[Line]:
    subjects = tables.cases[tables.cases.role == "subject"]
    faults: dict[str, dict[str, list[str]]] = {}
    for finding in findings.findings(tables, subjects, known=True):
        case = finding.example
        cause = case.quantity or case.exception or case.reason
        faults.setdefault(case.routine, {}).setdefault(cause, []).extend(finding.workloads)
    for routine, cases in subjects.groupby("routine", sort=False):
        wrong = cases[cases.status.isin(["failed", "error"])]
        passed = int((cases.status == "ok").sum())
        verdict = "ok" if passed else "unchecked"
        words = [_in_brief(*each) for each in faults.get(str(routine), {}).items()]
        if len(wrong):
            verdict = "known" if (wrong.known != "").all() else "failed"
        elif not passed:
            verdict = "refused" if (cases.status == "unavailable").all() else verdict
            words = [cases.reason.iloc[0].removeprefix("cannot drive ").split(": ", 1)[-1]]
        lost = rounding(cases).update_lost
        yield Line(
            str(routine),
            verdict,
            f"{passed}/{passed + len(wrong)}",
            lost.iloc[0] if len(lost) else "",
            "; ".join(words),
        )


def rounding(cases: pd.DataFrame) -> pd.DataFrame:
    """Return the cases that measured the rounding of their updates, with those figures as text."""
    return summary.worded(cases[cases.update_lost.notna()])


def _in_brief(cause: str, workloads: list[str]) -> str:
    names = list(dict.fromkeys(workloads))
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return f"{cause} ({', '.join(names[:_MOST_NAMED])}{more})"
