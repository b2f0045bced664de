"""What `verify` found, in the terminal."""

from collections import Counter

from rich.console import Console
from rich.text import Text

from gradgauge.reports import figures, findings
from gradgauge.reports.summary import tally
from gradgauge.reports.terminal import plain_table, print_fallbacks, print_unavailable
from gradgauge.results.records import CaseResult
from gradgauge.results.store import Run


def print_verification(console: Console, run: Run, *, each: bool) -> None:
    """With `each`, every failed case is shown; otherwise one of a kind, and peers' if gross."""
    results = run.results
    dtypes = list(dict.fromkeys(result.setting.dtype for result in results))
    _print_grades(console, results, dtypes[0])
    if not each:
        _print_counts(console, results, dtypes)
    print_fallbacks(console, results)
    print_unavailable(console, results)
    peers = [result for result in results if result.role != "subject"]
    peers = peers if each else findings.notable(peers)
    subjects = [result for result in results if result.role == "subject"]
    for title, cases, style in (("Found in peers", peers, "yellow"), ("FAILED", subjects, "red")):
        for index, finding in enumerate(findings.findings(cases, each=each)):
            if index == 0:
                console.print(f"\n{title}", style=f"bold {style}")
            _print_finding(console, finding, style)
    console.print(f"\n{tally(results)}", style="bold")


def print_search(console: Console, run: Run) -> None:
    results = run.results
    table = plain_table("The worst inputs found", "routine", "variant", "dtype")
    for heading in ("inputs tried", "share of bound"):
        table.add_column(heading, justify="right")
    for result in results:
        if result.measurable:
            tried, share = (result.metrics[name].value for name in ("inputs_tried", "bound_used"))
            names = (result.setting.routine, result.variant, result.setting.dtype)
            table.add_row(*names, f"{tried:,}", figures.count(share))
    console.print(table)
    print_unavailable(console, results)
    for finding in findings.findings(results, each=True):
        _print_finding(console, finding, "red" if finding.example.fails_the_run else "yellow")
    console.print(tally(results), style="bold")


def _print_grades(console: Console, results: list[CaseResult], dtype: str) -> None:
    table = plain_table(f"Largest errors in {dtype}, over all regimes", "quantity")
    for heading in ("relative L2", "absolute", "ulps", "share of bound"):
        table.add_column(heading, justify="right", no_wrap=True)
    previous = None
    for row in findings.grades(results, dtype):
        if previous != (previous := (row.routine, row.quantity)):
            table.add_row(Text(f"{row.routine}: {row.quantity}", "cyan"))
        cells = (
            figures.error(row.error),
            figures.error(row.largest_error),
            figures.count(row.ulps),
        )
        share = Text(figures.count(row.bound_used), "yellow" if row.bound_used > 1 else "")
        table.add_row(f"  {row.variant}", *cells, share)
    console.print(table)


def _print_counts(console: Console, results: list[CaseResult], dtypes: list[str]) -> None:
    table = plain_table("Regimes passed", "routine", "variant")
    for dtype in dtypes:
        table.add_column(dtype, justify="right")
    keys = [(r.setting.routine, r.variant, r.setting.dtype) for r in results]
    tried = Counter(key for key, r in zip(keys, results, strict=True) if r.status != "unavailable")
    passed = Counter(key for key, r in zip(keys, results, strict=True) if r.status == "ok")
    for routine, variant in dict.fromkeys(key[:2] for key in keys):
        counts = ((passed[routine, variant, d], tried[routine, variant, d]) for d in dtypes)
        cells = (
            Text(f"{ok}/{total}", "green" if ok == total else "yellow") for ok, total in counts
        )
        table.add_row(routine, variant, *cells)
    console.print(table)


def _print_finding(console: Console, finding: findings.Finding, style: str) -> None:
    example = finding.example
    console.print(finding.heading, style=style)
    for line in finding.details():
        console.print(line, soft_wrap=True)
    console.print(f"  replay: {findings.replay_command(example)}", soft_wrap=True)
