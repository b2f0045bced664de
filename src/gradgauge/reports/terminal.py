"""A run's results in the terminal."""

from collections import defaultdict

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gradgauge.cases import Setting
from gradgauge.reports import sides
from gradgauge.reports.summary import Line, by_routine, fallback_note, setting_label, tally
from gradgauge.results.records import CaseResult
from gradgauge.results.rows import rows_of, to_table
from gradgauge.results.store import Run

_COLUMNS = {
    "time": "time",
    "±": "interval",
    "speed": "speed",
    "limit": "limit",
    "first": "first_call",
    "peak": "peak_memory",
    "dispatched": "counts",
    "error": "error",
}


def print_results(console: Console, run: Run) -> None:
    results = run.results
    for routine, groups in by_routine(results).items():
        console.print(_table(routine, groups))
    console.print(
        "speed: the fastest peer's time over this one's. ±: the median's 95% interval.\n"
        "limit: the share of streaming bandwidth. first: the first call, with any compiling.\n"
    )
    if len({(result.setting.device, result.setting.threads) for result in results}) > 1:
        for pairing in sides.pairings(to_table(rows_of(run)), [run]):
            _print_pairing(console, pairing)
    print_fallbacks(console, results)
    print_unavailable(console, results)
    for result in results:
        if result.fails_the_run or result.status == "error":
            text = f"{result.status}: {result.setting}, {result.variant}: {result.reason}"
            console.print(text, style="red" if result.fails_the_run else "", soft_wrap=True)
    console.print(tally(results), style="bold")


def print_fallbacks(console: Console, results: list[CaseResult]) -> None:
    notes = (
        f"{result.setting.routine}, {result.variant}, {result.setting.device}: {note}"
        for result in results
        if (note := fallback_note(result))
    )
    for text in dict.fromkeys(notes):
        console.print(text, style="yellow", soft_wrap=True)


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
    table, every = plain_table(routine, "case"), [x for lines in groups.values() for x in lines]
    columns = {
        name: field for name, field in _COLUMNS.items() if any(getattr(x, field) for x in every)
    }
    for heading in columns:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("status", no_wrap=True)
    for setting, lines in groups.items():
        table.add_row(Text(setting_label(setting), "cyan"))
        for line in lines:
            name = Text(f" {line.result.variant}", "bold" if line.result.role == "subject" else "")
            cells = (getattr(line, field) for field in columns.values())
            table.add_row(name, *cells, status_text(line.result, line.verdict))
    return table


def _print_pairing(console: Console, pairing: sides.Pairing) -> None:
    title = f"{pairing.first} / {pairing.second}: each side's fastest subject"
    table = plain_table(title, "case")
    for heading in sides.HEADINGS:
        table.add_column(heading, justify="right")
    for row in pairing.rows[pairing.rows.best].itertuples():
        table.add_row(f"{row.routine} {row.workload} {row.dtype}", *sides.cells(row))
    console.print(table)
    for each in pairing.crossovers:
        case = ", ".join(filter(None, (each.routine, each.dtype, each.options)))
        console.print(f"{case}: {each.verdict}", soft_wrap=True)
    console.print()
