"""What needs attention, and how each routine stands."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gradgauge.metrics import figures
from gradgauge.metrics.definitions import label
from gradgauge.reports.dashboard.history import Change
from gradgauge.reports.dashboard.revisions import Revision
from gradgauge.reports.markdown import literal
from gradgauge.results.tables import JOB, PLACE

_CASE = [*JOB, *PLACE, "flags", "variant"]
_MOST_IN_MARKDOWN = 20


@dataclass(frozen=True)
class Failure:
    routine: str
    device: str
    dtype: str
    case: str
    reason: str
    machine: str
    since: Revision  # The first of the failures that last until now.


@dataclass(frozen=True)
class Overview:
    failures: list[Failure]
    regressions: list[Change]
    improvements: list[Change]
    undone: list[Change]
    standings: list[dict[Any, Any]]
    unchecked: int  # Cases of subjects.

    @property
    def headline(self) -> str:
        counts = zip(
            (len(self.failures), len(self.regressions), len(self.improvements)),
            ("failed check", "regression", "improvement"),
            strict=True,
        )
        parts = [f"{n or 'no'} {what}{'s' * (n != 1)}" for n, what in counts]
        parts += [f"{self.unchecked} unchecked case{'s' * (self.unchecked > 1)}"] * bool(
            self.unchecked
        )
        return ", ".join(parts).capitalize() + "."


def overview(
    table: pd.DataFrame,
    latest: pd.DataFrame,
    cases: pd.DataFrame,
    changes: list[Change],
    revisions: list[Revision],
) -> Overview:
    ours = sorted((c for c in changes if c.role == "subject"), key=lambda change: -change.factor)
    return Overview(
        _failures(table, latest, revisions),
        [change for change in ours if change.factor > 1 and not change.undone],
        [change for change in reversed(ours) if change.factor < 1 and not change.undone],
        [change for change in ours if change.undone],
        _standings(cases),
        latest.case_id[(latest.role == "subject") & (latest.status == "unchecked")].nunique(),
    )


def _failures(
    table: pd.DataFrame, latest: pd.DataFrame, revisions: list[Revision]
) -> list[Failure]:
    broken = ("failed", "error")
    latest = latest.drop_duplicates([*_CASE, "seed", "metric"], keep="last")
    failing = latest[(latest.role == "subject") & latest.status.isin(broken)].drop_duplicates(_CASE)
    if not len(failing):
        return []
    past = table.merge(failing[[*_CASE, "metric"]], on=[*_CASE, "metric"])
    past["passed"] = past.revision.where(past.status == "ok")
    past["passed"] = past.groupby(_CASE, dropna=False).passed.transform("max").fillna(-1)
    since = past[past.status.isin(broken) & (past.revision > past.passed)]
    starts = since.groupby(_CASE, dropna=False).revision.min().rename("since").reset_index()
    return [
        Failure(
            row["routine"],
            row["device"],
            row["dtype"],
            _case_label(row),
            row["reason"],
            row["machine"],
            revisions[row["revision"] if math.isnan(row["since"]) else int(row["since"])],
        )
        for row in failing.merge(starts, on=_CASE, how="left").to_dict("records")
    ]


def _case_label(row: dict[Any, Any]) -> str:
    device = row["device"] if row["device"] != "cpu" else ""
    threads = f"{row['threads']} threads" if pd.notna(row["threads"]) and row["threads"] > 1 else ""
    return ", ".join(
        filter(None, (row["workload"], row["dtype"], device, threads, row.get("variant")))
    )


def _standings(cases: pd.DataFrame) -> list[dict[Any, Any]]:
    """The fastest subject against the fastest peer of the same run."""
    setting = [*_CASE[:-1], "date"]
    ours, theirs = (
        cases[(cases.role == role) & (cases.time > 0)]
        .sort_values("time")
        .drop_duplicates(setting)
        .sort_index()
        for role in ("subject", "peer")
    )
    rows = ours.merge(theirs, on=setting, suffixes=("", "_peer")).to_dict("records")
    return [
        row | {"case": _case_label(row | {"variant": ""}), "speed": row["time_peer"] / row["time"]}
        for row in rows
    ]


def by_routine(standings: list[dict[Any, Any]]) -> dict[tuple[str, str, str], list[dict[Any, Any]]]:
    found: dict[tuple[str, str, str], list[dict[Any, Any]]] = {}
    for row in standings:
        found.setdefault((row["routine"], row["device"], row["machine"]), []).append(row)
    return {key: sorted(rows, key=lambda row: row["speed"]) for key, rows in found.items()}


def markdown(found: Overview, problems: list[str]) -> str:
    def of_change(change: Change) -> str:
        key, after = change.key, change.after
        metric = label(key.metric, key.unit)
        text = literal(
            f"{key.routine} {key.case} {change.variant}: {metric} "
            f"{change.levels} at {after.label} {after.subject} ({key.machine})"
        )
        confirm = f" Confirm: <code>{literal(change.command)}</code>" if change.command else ""
        return f"**{change.size}** {text}.{confirm}"

    sections = {
        "Files left out": [literal(problem) for problem in problems],
        "Failed checks": [
            literal(f"{each.routine} {each.case}, since {each.since.label}: {each.reason}")
            for each in found.failures
        ],
        "Regressions": [of_change(change) for change in found.regressions],
        "Improvements": [of_change(change) for change in found.improvements],
        "Speed against the fastest peer": [
            literal(f"{routine} on {device}, {machine}:")
            + " "
            + " to ".join(dict.fromkeys(figures.times(rows[end]["speed"]) for end in (0, -1)))
            for (routine, device, machine), rows in by_routine(found.standings).items()
        ],
    }
    lines = ["## gradgauge report", "", found.headline]
    for title, items in sections.items():
        if items:
            more = [f"and {len(items) - _MOST_IN_MARKDOWN} more"] * (len(items) > _MOST_IN_MARKDOWN)
            lines += ["", f"### {title}", "", *(f"- {x}" for x in items[:_MOST_IN_MARKDOWN] + more)]
    return "\n".join([*lines, ""])
