"""The results of `run` and `verify` in the terminal."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gradgauge.metrics import figures
from gradgauge.reports import device_comparison, findings, overview, summary, sweeps
from gradgauge.results.tables import Tables

_RUN_COLUMNS = {
    "time": "time",
    "±": "interval",
    "cold": "device_time",
    "mean": "mean_time",
    "speed": "speed",
    "bandwidth": "bandwidth_share",
    "first": "first_call_time",
    "peak": "peak_memory",
    "state": "state_memory",
    "operations": "operations",
    "syncs": "host_syncs",
    "error": "error",
}
_COLD_LEGEND = "cold: by the card's own clock, with its cache emptied. time is by the host's.\n"
_LEGEND = (
    "time: the median. ±: its 95% interval. mean: it includes work that is done now and then.\n"
    "speed: the fastest peer's time over this one's, round by round. ≥ or ≤: a wide interval.\n"
    "state: what an optimizer holds. bandwidth: the share of streaming bandwidth.\n"
    "first: the first call, with any compiling.\n"
    "A subject, in bold, is code under test. A peer is shown for comparison. A reference does\n"
    "another, familiar job on the same inputs.\n"
)


def print_run(console: Console, tables: Tables, out: Path) -> None:
    cases = tables.cases
    if len(swept := sweeps.swept(cases)):
        columns = {heading: key for key, heading in sweeps.COLUMNS.items()}
        console.print(_run_table(swept.routine.iloc[0], summary.worded(swept), columns))
    else:
        for routine, lines in summary.worded(cases).groupby("routine", sort=False):
            console.print(_run_table(str(routine), lines, _RUN_COLUMNS))
        console.print(_COLD_LEGEND * bool(cases.device_time.notna().any()) + _LEGEND)
    for comparison in device_comparison.compare_devices(tables):
        _print_device_comparison(console, comparison)
    _print_conclusion(console, tables, cases[cases.status == "error"], out)


def print_verification(console: Console, tables: Tables, out: Path) -> None:
    """Print the result of `verify`.

    If there are many workloads, a peer's failure is shown only if it is wrong outright.
    """
    cases = tables.cases
    if overview.is_a_library(cases):
        _print_library(console, tables)
        return
    few = cases.groupby("routine").workload.nunique().max() <= 1
    if cases.inputs_tried.notna().any():
        columns = {"inputs tried": "inputs_tried", "share of bound": "bound_used"}
        table = plain_table("The worst inputs found", "routine", "variant", "dtype", right=columns)
        for line in summary.worded(cases).to_dict("records"):
            table.add_row(
                *(line[key] for key in ("routine", "variant", "dtype", *columns.values()))
            )
        console.print(table)
    else:
        _print_errors(console, tables)
    _print_rounding(console, cases)
    if not few:
        _print_counts(console, cases)
    _print_conclusion(
        console, tables, cases if few else findings.wrong_outright(tables, cases), out
    )


def plain_table(title: str, *text_columns: str, right: Iterable[str] = ()) -> Table:
    table = Table(
        title=Text(title, "bold"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    for heading in text_columns:
        table.add_column(heading, overflow="fold")
    for heading in right:
        table.add_column(heading, justify="right")
    return table


def _print_conclusion(console: Console, tables: Tables, notable: pd.DataFrame, out: Path) -> None:
    cases = tables.cases
    ours = findings.findings(tables, cases[cases.role == "subject"])
    for title, style, chosen in (
        ("Found in peers", "yellow", findings.findings(tables, notable[notable.role != "subject"])),
        ("FAILED", "red", [each for each in ours if not each.needs_extreme_values]),
        (f"FAILED {findings.EXTREME}", "red", [each for each in ours if each.needs_extreme_values]),
    ):
        for index, finding in enumerate(chosen):
            console.print(*[f"\n{title}\n"] * (index == 0), style=f"bold {style}", end="")
            console.print(finding.heading, style=style)
            for line in (*finding.details(), f"replay: {finding.replay_command(out)}"):
                console.print(f"  {line}", soft_wrap=True)
    console.print()
    for note in (*(line for _, line in summary.device_notes(cases)), *findings.omissions(tables)):
        console.print(note, style="yellow", soft_wrap=True)
    for reason, alike in cases[cases.status == "unavailable"].groupby("reason", sort=False):
        first, more = alike.iloc[0], f" and {len(alike) - 1} more" * (len(alike) > 1)
        name = f"{first.routine} {first.workload}, {first.variant}"
        console.print(f"unavailable: {name}{more}: {reason}", soft_wrap=True)
    for _, line in findings.sharpness(tables):
        console.print(line, style="green", soft_wrap=True)
    console.print(summary.tally(cases), style="bold")


def _run_table(routine: str, lines: pd.DataFrame, columns: dict[str, str]) -> Table:
    columns = {name: key for name, key in columns.items() if (lines[key] != "").any()}
    table = plain_table(routine, "case", right=[*columns, "status"])
    for label, alike in lines.groupby("label", sort=False):
        table.add_row(Text(str(label), "cyan"))
        for line in alike.to_dict("records"):
            subject, word = line["role"] == "subject", line["verdict"]
            status = Text(word, {"ok": "green", "failed": "yellow"}.get(word, "dim"))
            if subject and word in ("failed", "error"):
                status = Text(word.upper(), "bold red")
            name = Text(f" {line['variant']}", "bold" * subject)
            table.add_row(name, *(line[key] for key in columns.values()), status)
    return table


def _print_device_comparison(console: Console, found: device_comparison.DeviceComparison) -> None:
    title = f"{found.first} / {found.second}: each side's fastest subject"
    table = plain_table(title, "case", right=device_comparison.HEADINGS)
    for row in found.rows[found.rows.best].itertuples():
        table.add_row(
            f"{row.routine} {row.workload} {row.dtype}", *device_comparison.cells(row, found)
        )
    console.print(table)
    for each in found.crossovers:
        case = ", ".join(filter(None, (each.routine, each.dtype, each.options)))
        console.print(f"{case}: {each.verdict}", soft_wrap=True)


def _print_errors(console: Console, tables: Tables) -> None:
    dtype, errors = tables.cases.dtype.iloc[0], findings.largest_errors(tables)
    headings = ("relative L2", "absolute", "ulps", "share of bound")
    table = plain_table(f"Largest errors in {dtype}, over all inputs", "quantity", right=headings)
    for names, alike in errors[errors.dtype == dtype].groupby(["routine", "quantity"], sort=False):
        table.add_row(Text(": ".join(map(str, names)), "cyan"))
        for row in alike.to_dict("records"):
            sizes = map(figures.error, (row["error"], row["largest_error"]))
            share = Text(figures.count(row["bound_used"]), "yellow" * (row["bound_used"] > 1))
            table.add_row(f"  {row['variant']}", *sizes, figures.count(row["ulps"]), share)
    console.print(table if table.rows else "")


def _print_library(console: Console, tables: Tables) -> None:
    table = plain_table("", "routine", "verdict", right=["passed", "lost"])
    table.add_column("what fails, and in which workloads", overflow="fold")
    for column in table.columns[:-1]:
        column.no_wrap = True
    for line in overview.lines(tables):
        verdict = Text(line.verdict, {"ok": "green", "failed": "red"}.get(line.verdict, "yellow"))
        table.add_row(line.routine, verdict, line.passed, line.lost, Text(line.faults))
    console.print(table)
    console.print(
        "passed: of the cases that were checked. lost: the share of a small update that is lost in "
        "a half type.\nThe report has each failure with its replay command, and what is unchecked."
    )
    console.print(summary.tally(tables.cases), style="bold")


def _print_rounding(console: Console, cases: pd.DataFrame) -> None:
    table = plain_table("Rounding", "routine", "variant", "dtype", right=["lost", "bias"])
    for line in overview.rounding(cases).to_dict("records"):
        keys = ("routine", "variant", "dtype", "update_lost", "update_bias")
        table.add_row(*(line[key] for key in keys))
    if table.rows:
        console.print(table, overview.ROUNDING, "", sep="\n")


def _print_counts(console: Console, cases: pd.DataFrame) -> None:
    dtypes = list(cases.dtype.unique())
    table = plain_table("Cases passed, of those checked", "routine", "variant", right=dtypes)
    for names, alike in cases.groupby(["routine", "variant"], sort=False):
        tried = alike[alike.status.isin(["ok", "failed", "error"])]
        passes = (tried.status[tried.dtype == dtype] == "ok" for dtype in dtypes)
        cells = (Text(f"{ok.sum()}/{len(ok)}", "green" if ok.all() else "yellow") for ok in passes)
        table.add_row(*map(str, names), *cells)
    console.print(table)
