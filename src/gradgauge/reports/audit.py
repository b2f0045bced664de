"""An audit's results, arranged and worded for the terminal and the page alike."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console
from rich.text import Text

from gradgauge.metrics import figures
from gradgauge.reports import findings
from gradgauge.reports.terminal import plain_table
from gradgauge.results.tables import Tables

_MOST_RANKED, _MOST_FINDINGS = 10, 10


def doubt(facts: Mapping[str, Any], *, of_a_script: bool) -> str:
    """Say why an audit without a failure is still no pass, or return an empty string."""
    if not facts.get("checked"):
        late = 0 < facts.get("taken", 0) < facts.get("first", 1)
        return "nothing was audited" + f": the last step was step {facts.get('taken')}" * bool(late)
    if of_a_script and not facts["taken"] and "backward" not in facts["phases"]:
        return "no training step was audited: the script has no optimizer step and no backward pass"
    return str(next(iter(facts["problems"]), ""))


def headline(facts: Mapping[str, Any]) -> str:
    first, last = facts["first"], min(facts["last"], facts["taken"])
    steps = f"Steps {first} to {last}" if last > first else f"Step {first}"
    if last < facts["last"]:
        steps += f" (of the {facts['last']} asked for, the optimizer finished {facts['taken']})"
    checked, unchecked, repeats = (facts.get(n, 0) for n in ("checked", "unchecked", "repeats"))
    sampled = f" {repeats:,} repeats at the same shapes were tested only for NaN and overflow."
    counts = f"{checked:,} calls were checked and {unchecked:,} are unchecked."
    return f"{steps}: {counts}{sampled * bool(repeats)}"


def ranking(cases: pd.DataFrame) -> pd.DataFrame:
    """Return the worst call of each operation in each phase and dtype, with the failures first."""
    checked = cases[cases.status.isin(["ok", "failed"])]
    checked = checked.assign(verdict=checked.status.mask(checked.known != "", "known"))
    return checked.drop_duplicates(["routine", "phase", "dtype", "device", "verdict"])


def omissions(tables: Tables) -> Iterator[str]:
    cases = tables.cases
    unchecked = tables.checks[tables.checks.decisive & (tables.checks.status == "unchecked")]
    unchecked = unchecked[["case_id", "why_unchecked"]].merge(cases, on="case_id")
    for reason, alike in unchecked.groupby("why_unchecked", sort=False):
        calls = f"{(count := alike.calls.sum()):,} call{'s' * int(count > 1)}"
        yield f"unchecked: {calls} of {findings.listed(alike.routine)}: {reason}"
    warned = tables.checks[(tables.checks.status != "failed") & (tables.checks.remark != "")]
    warned = warned[["case_id", "remark"]].merge(cases, on="case_id")
    for case in warned.drop_duplicates("routine").itertuples():
        yield f"warning: {case.routine}, {findings.site(case)}: {case.remark}"
    for case in cases[cases.known != ""].drop_duplicates("routine").itertuples():
        yield f"known failure: {case.routine}: {case.known}"


def fallbacks(cases: pd.DataFrame) -> Iterator[str]:
    for device, own in cases[cases.fallbacks != ""].groupby("device"):
        happened = (
            "Not in torch-npu's kernel table" if device == "npu-standin" else "Fell back to the CPU"
        )
        yield f"{happened}: {', '.join(sorted(set(' '.join(own.fallbacks).split())))}"


def print_audit(console: Console, tables: Tables, facts: Mapping[str, Any], out: Path) -> None:
    cases = tables.cases
    numbers = ["error", "share of bound", "msprobe", "status"]
    table = plain_table(
        "The largest errors", "operation", "phase", "dtype", "module", right=numbers
    )
    for case in ranking(cases).head(_MOST_RANKED).to_dict("records"):
        style = {"ok": "green", "failed": "bold red"}.get(case["verdict"], "yellow")
        table.add_row(
            *(case[key] for key in ("routine", "phase", "dtype", "module")),
            figures.error(case["error"]), figures.count(case["bound_used"]), case["msprobe_grade"],
            Text(case["verdict"], style),
        )  # fmt: skip
    console.print(table if table.rows else "")
    for note in (*omissions(tables), *fallbacks(cases)):
        console.print(note, style="yellow", soft_wrap=True)
    found = findings.findings(tables, cases)
    console.print(*["\nFAILED\n"] * bool(found), style="bold red", end="")
    for finding in found[:_MOST_FINDINGS]:
        console.print(finding.heading, style="red", soft_wrap=True)
        replay = [f"replay: {finding.replay_command(out)}"] * bool(finding.example.saved_case)
        for line in (*finding.details(), *replay):
            console.print(f"  {line}", soft_wrap=True)
    if more := len(found[_MOST_FINDINGS:]):
        console.print(f"The report has {more} more.")
    console.print(f"\n{headline(facts)}", style="bold", soft_wrap=True)
