"""What failed and what was not checked, worded for the terminal, the page and pytest alike."""

import math
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import pandas as pd

from gradgauge.core.files import PRIVATE
from gradgauge.numerics.checks import WORST
from gradgauge.results.store import REPLAY
from gradgauge.results.tables import Tables

EXTREME = "only at extreme values"
_MOST_LISTED = 8
_REAL_VALUES = (
    "its saved case holds real values, such as activations, weights or token ids. Only you can "
    "read it. Do not attach it to a public report"
)
_LOCAL = ("elements", "underflow")  # The causes that concern only some of the elements.
_OF_THE_CHECK = [
    "case_id",
    "quantity",
    "remark",
    "limit",
    "limit_origin",
    "finding",
    "cause",
    "hint",
]


@dataclass(frozen=True)
class Finding:
    """One cause of failure in a variant: an example, and every case that shows it."""

    example: Any  # A row of the cases, with its decisive check.
    dtypes: list[str]
    workloads: list[str]

    @property
    def heading(self) -> str:
        case = self.example
        device = [case.device] * (case.device != "cpu")
        if case.phase:
            return ", ".join([case.routine, case.phase, case.dtype, *device, f"step {case.step}"])
        return ", ".join(
            filter(None, [case.routine, case.variant, case.dtype, *device, case.workload])
        )

    @property
    def needs_extreme_values(self) -> bool:
        return bool(self.example.extreme)  # Any other case would have been the example.

    def details(self) -> Iterator[str]:
        case = self.example
        yield case.reason
        yield from filter(None, (case.remark, case.hint))
        if case.phase:
            yield site(case)
            yield f"inputs: {case.shapes or 'none'}"
        elif case.location:
            yield f"at {case.location}"
        if case.limit_origin:
            yield f"limit: {case.limit:.3g}, which is {case.limit_origin}"
        shown = case.dtype, case.workload
        others = [name for name in self.dtypes + self.workloads if name not in shown]
        if others and case.phase:
            yield f"also at {len(self.workloads) - 1} other places or shapes"
        elif others:
            yield f"also in: {listed(pd.Series(others))}"
        if Path(case.saved_case).parent.name == PRIVATE:
            yield _REAL_VALUES

    def replay_command(self, out: Path) -> str:
        """Return the command that repeats the case. It leaves the report in `out` alone."""
        case = self.example
        words = ["gradgauge", "verify", *shlex.split(case.flags)]
        choices = {"case": case.saved_case, "variant": case.variant, "dtype": case.dtype}
        if not case.saved_case:
            choices = {"routine": case.routine, **choices, "workload": case.workload}
            choices |= {"seed": case.seed}
        choices |= {"device": case.device, "threads": case.threads, "out": out / REPLAY}
        choices = {flag: str(value) for flag, value in choices.items()}
        usual = {"case": "", "seed": "0", "device": "cpu", "threads": "1"}
        for flag, value in choices.items():
            words += [f"--{flag}", value] * (value != usual.get(flag))
        return shlex.join(words)


def site(case: Any) -> str:
    """Say in which module and at which line an audited call was made."""
    parts = zip(
        ("in", "at", "through"), (case.module, case.location, case.library_location), strict=True
    )
    found = ", ".join(f"{word} {name}" for word, name in parts if name) or "outside any module"
    rank = case["rank"] if isinstance(case, pd.Series) else case.rank
    return found if pd.isna(rank) else f"on rank {rank}, {found}"


def findings(tables: Tables, cases: pd.DataFrame, *, known: bool = False) -> list[Finding]:
    """Group the failed and broken `cases` by their cause, and lead each group with its simplest."""
    cases = cases[(cases.known == "") | known]
    cases = _with_checks(cases, tables.checks[tables.checks.finding != ""])
    # A failed check by its quantity, an exception by its class and place, a crash by its reason.
    raised = (cases.exception + cases.location).where(cases.exception != "", cases.reason)
    cases = cases.assign(fault=cases.quantity.fillna(raised), finite=cases.bound_used < WORST)
    keys = ["routine", "variant", "device", "phase", "fault", "finite"]
    cases = cases.assign(order=cases.groupby(keys, sort=False).ngroup())
    found = []
    for _, alike in cases.fillna({"quantity": ""}).groupby("order"):
        # On hard inputs one fault can look like several, so only a local cause is told apart.
        ranked = _simplest_first(alike)
        own = ranked.cause.isin(_LOCAL) != (ranked.cause.iloc[0] in _LOCAL)
        for group in (ranked[~own], ranked[own]):
            names = list(group.dtype.unique()), list(group.workload.unique())
            found += [Finding(example, *names) for example in group.head(1).itertuples(index=False)]
    return sorted(found, key=lambda finding: finding.needs_extreme_values)


def of_each_case(tables: Tables, cases: pd.DataFrame) -> dict[int, Finding]:
    """Return for each failed or broken case the check that is furthest beyond its bound."""
    failed = tables.checks[tables.checks.failure != ""].assign(finding=lambda own: own.failure)
    worst = failed.sort_values("bound_used", ascending=False, kind="stable")
    rows: Any = _with_checks(cases, worst.drop_duplicates("case_id")).itertuples(index=False)
    return {case.case_id: Finding(case, [case.dtype], [case.workload]) for case in rows}


def _with_checks(cases: pd.DataFrame, checks: pd.DataFrame) -> pd.DataFrame:
    """Return the failed and broken cases, once for each of these checks that they have."""
    cases = cases[cases.status.isin(["failed", "error"])].drop(columns="bound_used")
    cases = cases.merge(checks[[*_OF_THE_CHECK, "bound_used"]], how="left", on="case_id")
    cases = cases.assign(reason=cases.finding.fillna(cases.reason))
    texts = dict.fromkeys(("remark", "limit_origin", "cause", "hint"), "")
    return cases.fillna({"bound_used": WORST, **texts})


def _simplest_first(cases: pd.DataFrame) -> pd.DataFrame:
    """The user's own inputs come first, then ordinary ones, the smallest, and extreme ones.

    In an audit, every call had real inputs, so the worst comes first.
    """
    if cases.phase.iloc[0]:
        return cases.sort_values("bound_used", ascending=False, kind="stable")
    ranks = pd.DataFrame(
        {
            "extreme": cases.extreme,
            "dtype": cases.dtype != cases.dtype.iloc[0],
            "captured": cases.workload != "captured",
            "ordinary": cases.workload != "ordinary",
            "elements": cases.elements,
        }
    )
    return cases.loc[ranks.sort_values(list(map(str, ranks)), kind="stable").index]


def sharpness(tables: Tables) -> Iterator[tuple[Any, str]]:
    """Yield the faults that would have failed each subject that passed, with one of its cases."""
    cases = tables.cases[tables.cases.role == "subject"]
    failed = cases[cases.status.isin(["failed", "error"])]
    several = set(cases.routine[cases.groupby("routine").variant.transform("nunique") > 1])
    failing = set(zip(failed.routine, failed.variant, failed.device, strict=True))
    checks = tables.checks.dropna(subset="smallest_gain").merge(cases, on="case_id")
    for _, own in checks.groupby(["routine", "variant", "device", "dtype", "quantity"], sort=False):
        case: Any = next(own.itertuples())
        if (case.routine, case.variant, case.device) in failing:
            continue
        # A fault shows in whichever case sees it best.
        gain, element = own.smallest_gain.min(), own.smallest_element.min()
        sizes = {"a gain of {}": gain, "one element {} off": element}
        # A result of zeros has no gain.
        if not (faults := [text.format(_percent(x)) for text, x in sizes.items() if 0 < x < 1]):
            continue
        names = [case.routine, *[case.variant] * (case.routine in several), case.dtype]
        names += [*[case.device] * (case.device != "cpu"), case.quantity]
        yield case, f"{', '.join(names)}: {' or '.join(faults)} would have failed"


def _percent(share: float) -> str:
    """Format a share as a percentage. It is rounded up, so that a claim of sharpness stays true."""
    step = 10.0 ** (math.floor(math.log10(100 * share)) - 1)
    return f"{Decimal(f'{math.ceil(100 * share / step) * step:.2g}'):f}%"


def wrong_outright(tables: Tables, cases: pd.DataFrame) -> pd.DataFrame:
    """Return the cases that raised, or whose results are wrong and not merely inexact."""
    gross = tables.checks[tables.checks.gross]
    # Half types fail nearly every comparison with themselves, so ask for a measured error.
    measured = cases.case_id.isin(gross.case_id[gross.error.notna()])
    in_float32 = cases.case_id.isin(gross.case_id) & (cases.dtype == "float32")
    return cases[(cases.status == "error") | measured | in_float32]


def omissions(tables: Tables) -> Iterator[str]:
    """Yield a line for each reason why a subject was not checked, and for each warning."""
    cases = tables.cases[tables.cases.role == "subject"]
    checks = tables.checks.merge(cases.drop(columns="status"), on="case_id")
    skipped = checks[checks.status == "unchecked"]
    warned = checks[(checks.status != "failed") & (checks.remark != "")]
    unjudged = cases[(cases.status == "unchecked") & ~cases.case_id.isin(checks.case_id)]
    for (routine, reason), alike in cases[cases.known != ""].groupby(["routine", "known"]):
        yield f"known failure: {routine}: {listed(alike.workload)}: {reason}"
    for title, rows, cause in (
        ("warning", warned, "quantity"),
        ("unchecked", skipped, "why_unchecked"),
        ("unchecked", unjudged.assign(quantity="all"), "reason"),
    ):
        for (routine, _), alike in rows.groupby(["routine", cause], sort=False):
            count, text = alike.case_id.nunique(), alike["remark" if rows is warned else cause]
            yield (
                f"{title}: {routine}: {listed(alike.quantity)} in {count} case{'s' * (count > 1)} "
                f"({listed(alike.workload)}): {text.iloc[0]}"
            )


def omissions_by_dtype(
    tables: Tables, lines_of: Callable[[Tables], Iterable[str]]
) -> Iterator[tuple[Any, str]]:
    """Yield the lines of each variant and dtype, with a case by which a page can filter them."""
    cases, checks = tables.cases[tables.cases.role == "subject"], tables.checks
    noted = checks.case_id[(checks.status == "unchecked") | (checks.remark != "")]
    cases = cases[cases.case_id.isin(noted) | (cases.status == "unchecked") | (cases.known != "")]
    for _, own in cases.groupby(["routine", "variant", "device", "dtype"], sort=False):
        part = tables.where(tables.metrics[tables.metrics.case_id.isin(own.case_id)])
        vars(part)["cases"] = own
        yield from ((next(own.itertuples()), line) for line in lines_of(part))


def largest_errors(tables: Tables) -> pd.DataFrame:
    """Return each variant's largest errors by quantity and dtype, over all checked workloads."""
    names = ["routine", "dtype", "variant", "device"]
    checks = tables.checks[tables.checks.error.notna() & (tables.checks.status != "unchecked")]
    checks = checks.merge(tables.cases[["case_id", *names]], on="case_id")
    checks["place"] = checks.groupby(["routine", "dtype", "quantity"], sort=False).ngroup()
    groups = checks.groupby(["place", *names, "quantity"], sort=False, as_index=False)
    largest = groups[["error", "largest_error", "ulps", "bound_used"]].max()
    return largest.sort_values("place", kind="stable")


def listed(column: pd.Series) -> str:
    names = list(column.unique())
    more = f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)
    return ", ".join(names[:_MOST_LISTED]) + more
