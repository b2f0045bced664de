"""A run's results in the terminal."""

from collections import defaultdict

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gradgauge.cases import Setting
from gradgauge.reports.summary import Line, by_routine, setting_label, tally
from gradgauge.results.records import CaseResult


def print_results(console: Console, results: list[CaseResult]) -> None:
    for routine, groups in by_routine(results).items():
        console.print(_table(routine, groups))
    console.print("speed: the fastest peer's time over this one's. ±: the median's 95% interval.\n")
    print_unavailable(console, results)
    for result in results:
        if result.fails_the_run or result.status == "error":
            text = f"{result.status}: {result.setting}, {result.variant}: {result.reason}"
            console.print(text, style="red" if result.fails_the_run else "", soft_wrap=True)
    console.print(tally(results), style="bold")


def print_unavailable(console: Console, results: list[CaseResult]) -> None:
    """Each distinct reason once."""
    by_reason = defaultdict(list)
    for result in results:
        if result.status == "unavailable":
            by_reason[result.reason].append(result)
    for reason, (first, *others) in by_reason.items():
        more = f" and {len(others)} more" if others else ""
        console.print(
            f"unavailable: {first.setting}, {first.variant}{more}: {reason}", soft_wrap=True
        )


def plain_table(title: str, *text_columns: str) -> Table:
    table = Table(
        title=Text(title, "bold"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    for heading in text_columns:
        table.add_column(heading, overflow="fold")
    return table


def status_text(result: CaseResult, word: str) -> Text:
    if result.fails_the_run:
        return Text(word.upper(), "bold red")
    return Text(word, "green" if word == "ok" else "yellow" if word == "failed" else "dim")


def _table(routine: str, groups: dict[Setting, list[Line]]) -> Table:
    table = plain_table(routine, "case")
    for heading in ("time", "±", "speed", "peak", "error"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("status", no_wrap=True)
    for setting, lines in groups.items():
        table.add_row(Text(setting_label(setting), "cyan"))
        for line in lines:
            name = Text(f"  {line.result.variant}", "bold" if line.result.role == "subject" else "")
            cells = (line.time, line.interval, line.speed, line.peak_memory, line.error)
            table.add_row(name, *cells, status_text(line.result, line.verdict))
    return table
