"""What needs attention, and how each case stands against its fastest peer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from gradgauge.reports import findings, summary
from gradgauge.reports.dashboard.charts import slug
from gradgauge.reports.dashboard.coverage import Coverage
from gradgauge.reports.dashboard.history import Change
from gradgauge.reports.dashboard.revisions import Revision
from gradgauge.reports.markdown import literal
from gradgauge.reports.ratios import Ratio
from gradgauge.results.diffs import Diff
from gradgauge.results.tables import JOB, PLACE, Tables

_CASE = [*JOB, *PLACE, "flags", "variant"]
_BROKEN = ["failed", "error"]
_MOST_IN_MARKDOWN = 20


@dataclass(frozen=True)
class Failure:
    finding: findings.Finding
    since: Revision | None  # The first of the failures that last until now.
    name: str  # Of its place on its routine's page.

    @property
    def case(self) -> Any:
        return self.finding.example


class Standing(NamedTuple):
    case: Any
    peer: Any
    speed: Ratio  # The peer's time over the case's.

    @property
    def verdict(self) -> str:
        """The standing in words. A case with a wrong result is never said to lead."""
        if self.case.status in _BROKEN:
            return "failed"
        return {-1: "slower", 1: "faster"}.get(
            self.speed.side, "noisy" if self.speed.noisy else "level"
        )


class Doubt(NamedTuple):
    """The cases of one subject and dtype that failed, or that were not checked."""

    kind: str
    case: Any
    cases: int
    workloads: str


@dataclass(frozen=True)
class Overview:
    failures: list[Failure]  # Of subjects and peers.
    doubts: list[Doubt]
    changes: list[Change]  # Of subjects. The newest comes first, and then the largest.
    standings: list[Standing]
    coverage: list[Coverage]
    compared_earlier: bool  # Whether any series has two results.

    def count(self, kind: str) -> int:
        """Count the cases that have failed or are unchecked, or that have this standing."""
        if kind in ("failed", "unchecked"):
            return sum(each.cases for each in self.doubts if each.kind == kind)
        if kind == "regressed":
            return len(self.regressions)
        return sum(each.verdict == kind for each in self.standings)

    @property
    def regressions(self) -> list[Change]:
        standing = (c for c in self.changes if c.factor >= 1 and not c.undone)
        return sorted(standing, key=lambda change: -change.factor)

    @property
    def improvements(self) -> list[Change]:
        standing = (c for c in self.changes if c.factor < 1 and not c.undone)
        return sorted(standing, key=lambda change: change.factor)

    @property
    def uncompared(self) -> Revision | None:
        """The newest revision, if it was compared with nothing."""
        return next((each.newest for each in self.coverage[:1] if not each.compared), None)

    @property
    def headline(self) -> str:
        def counted(count: int, what: str) -> str:
            return f"{count or 'no'} {what}{'s' * (count != 1)}"

        parts = [counted(self.count("failed"), "failed check")]
        changes = [
            counted(len(self.regressions), "regression"),
            counted(len(self.improvements), "improvement"),
        ]
        parts += [] if self.uncompared else changes
        parts += [counted(unchecked := self.count("unchecked"), "unchecked case")] * bool(unchecked)
        text = ", ".join(parts).capitalize() + "."
        if self.uncompared:
            text += f" {self.uncompared.label} was compared with nothing."
            text += f" Earlier commits show {' and '.join(changes)}." * self.compared_earlier
        return text


def failures(table: pd.DataFrame, latest: Tables, revisions: list[Revision]) -> Iterator[Failure]:
    """Yield a failure for each cause and dtype, so a filter never shows another dtype's figures."""
    broken = latest.cases[latest.cases.status.isin(_BROKEN)]
    if not len(broken):
        return
    past = table.fillna({"threads": 0}).merge(broken[_CASE].drop_duplicates())
    wrong = past.status.isin(_BROKEN).groupby([past[name] for name in (*_CASE, "revision")]).any()
    for place, cases in broken.groupby(["source", "machine", "environment", "dtype"], sort=False):
        for index, finding in enumerate(findings.findings(latest, cases, known=True)):
            states = wrong.loc[tuple(getattr(finding.example, name) for name in _CASE)]
            lasting = states[::-1].cummin()
            since = lasting.index[lasting].min() if lasting.any() else finding.example.revision
            yield Failure(finding, revisions[since], slug("finding", unique=(place, index)))


def doubts(cases: pd.DataFrame) -> Iterator[Doubt]:
    subjects = cases[(cases.role == "subject") & (cases.known == "")]
    for kind, statuses in (("failed", _BROKEN), ("unchecked", ["unchecked"])):
        chosen = subjects[subjects.status.isin(statuses)]
        for _, own in chosen.groupby([*summary.FILTERS, "source"], sort=False):
            yield Doubt(kind, next(own.itertuples()), len(own), findings.listed(own.workload))


def standings(cases: pd.DataFrame) -> list[Standing]:
    """Compare each case with its fastest peer. Failures and clear losses come first."""
    rows = {case.Index: case for case in cases[cases.role == "subject"].itertuples()}
    rivals = summary.against_peers(cases).items()
    found = [Standing(rows[index], *rival) for index, rival in rivals if index in rows]
    ranks = {"slower": 0, "failed": 1, "noisy": 3}
    return sorted(found, key=lambda each: (ranks.get(each.verdict, 2), each.speed.value))


def markdown(found: Overview, diffs: list[Diff], problems: list[str]) -> str:
    def of_change(change: Change) -> str:
        key, after = change.key, change.after
        text = literal(
            f"{key.routine} {key.case} {key.variant}: {change.words} "
            f"at {after.label} {after.subject} ({key.machine})"
        )
        confirm = f" Confirm: <code>{literal(change.command)}</code>" if change.command else ""
        return (
            f"**{change.size}** {text}.{literal(''.join(f' {x}' for x in change.causes))}{confirm}"
        )

    def name(case: Any) -> str:
        return ", ".join(
            filter(None, (f"{case.routine} {summary.setting_label(case)}", case.variant))
        )

    def of_standing(standing: Standing) -> str:
        case, peer, speed = standing
        interval = speed.interval or "no interval"
        return literal(f"{name(case)} on {case.machine}: {speed} ({interval}) of {peer.variant}")

    sections = {
        "Files left out": [literal(problem) for problem in problems],
        "What was compared": [literal(str(line)) for line in found.coverage],
        "Failed checks": [
            literal(f"{name(each.case)}, since {each.since.label}: {each.case.reason}")
            for each in found.failures
            if each.since and each.case.role == "subject" and not each.case.known
        ],
        "Regressions": [of_change(change) for change in found.regressions],
        "Improvements": [of_change(change) for change in found.improvements],
        "Training runs": [
            literal(f"{' against '.join(x.names[::-1])}: {x.summary}") for x in diffs
        ],
        "Speed against the fastest peer, losses first": list(map(of_standing, found.standings)),
    }
    lines = ["## gradgauge report", "", found.headline]
    for title, items in sections.items():
        if items:
            more = [f"and {len(items) - _MOST_IN_MARKDOWN} more"] * (len(items) > _MOST_IN_MARKDOWN)
            lines += ["", f"### {title}", "", *(f"- {x}" for x in items[:_MOST_IN_MARKDOWN] + more)]
    return "\n".join([*lines, ""])
