"""An audit's results, arranged and worded for the terminal and the page alike."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console
from rich.text import Text

from gradgauge.metrics import figures
from gradgauge.numerics import policy
from gradgauge.reports import findings
from gradgauge.reports.terminal import plain_table
from gradgauge.results.tables import Tables

_MOST_RANKED, _MOST_FINDINGS = 10, 10


def doubt(facts: Mapping[str, Any], *, of_a_script: bool) -> str:
    """Say why an audit without a failure is still no pass, or return an empty string."""
    if not facts.get("checked"):
        if 0 < (taken := facts.get("taken", 0)) < facts.get("first", 1):
            who = "script" if of_a_script else "block"
            return f"the {who} ended after step {taken}, before the first step to watch"
        return "nothing was audited"
    if of_a_script and not facts["taken"] and "backward" not in facts["phases"]:
        return "no training step was audited: the script has no optimizer step and no backward pass"
    if not facts["problems"] and coverage(facts) < policy.LEAST_COVERAGE:
        return (
            f"only {coverage(facts):.0%} of the arithmetic in products could be checked. The "
            "unchecked calls say why. Give an operator an oracle in [tool.gradgauge.oracles], turn "
            "attention's dropout off, or accept it unchecked with --known"
        )
    return str(next(iter(facts["problems"]), ""))


def coverage(facts: Mapping[str, Any]) -> float:
    """Return the share of the products' FLOPs that are of a call which was checked, or its like."""
    return float(facts["checked_flops"] / facts["flops"]) if facts.get("flops") else 1.0


def headline(facts: Mapping[str, Any]) -> str:
    if facts.get("stayed_finite"):
        return f"In all {facts['taken']:,} steps, the losses and the gradients were finite."
    first, last = facts["first"], min(facts["last"], facts["taken"])
    steps = f"Steps {first} to {last}" if last > first else f"Step {first}"
    if last < facts["last"] and not facts.get("until_nan"):
        steps += f" (of the {facts['last']} asked for, the optimizer finished {facts['taken']})"
    if ranks := facts.get("ranks"):
        steps += f" on rank{'s' * bool(ranks[1:])} {', '.join(map(str, ranks))}"
    checked, unchecked, repeats = (facts.get(n, 0) for n in ("checked", "unchecked", "repeats"))
    sampled = f" {repeats:,} repeats at the same shapes were tested only for NaN and overflow."
    counts = f"{checked:,} calls were checked and {unchecked:,} are unchecked."
    share = math.floor(1000 * coverage(facts)) / 10
    counts += f" That covers {share:g}% of the products' FLOPs." * bool(facts.get("flops"))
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
