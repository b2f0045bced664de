"""A comparison as a terminal table, Markdown, JSON and JUnit XML."""

import statistics
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from rich.console import Console
from rich.text import Text

from gradgauge.files import write_atomically
from gradgauge.gate import record
from gradgauge.gate.changes import Change, Regression, why_not_compared
from gradgauge.metrics import figures
from gradgauge.metrics.definitions import METRICS, label
from gradgauge.reports.markdown import literal
from gradgauge.reports.summary import setting_label
from gradgauge.reports.terminal import plain_table

FILE_NAMES = (record.FILE_NAME, "comparison.md", "junit.xml")
_HEADINGS = ("base", "ratio", "interval", "time", "peak", "error")


def print_comparison(console: Console, comparison: record.Comparison) -> None:
    changes = comparison.changes
    table = plain_table(f"{comparison.head} against {comparison.base}", "case", right=_HEADINGS)
    setting = None
    for change in changes:
        if setting != (setting := change.head.setting):
            table.add_row(Text(f"{setting.routine} {setting_label(setting)}", "cyan"))
        table.add_row(
            f"  {change.head.variant}", *_cells(change), style="red" if change.regressions() else ""
        )
    console.print(table)
    for change in changes:
        if change.note:
            console.print(f"{change.name}: {change.note}", soft_wrap=True)
        for regression in change.regressions():
            console.print(
                f"REGRESSION {change.name}: {describe(regression)}", style="red", soft_wrap=True
            )
    console.print(conclusion(changes), style="bold", soft_wrap=True)


def write_comparison(comparison: record.Comparison, folder: Path) -> None:
    texts = (comparison.to_json(), _markdown(comparison), _junit(comparison.changes))
    for name, text in zip(FILE_NAMES, texts, strict=True):
        write_atomically(folder / name, text)


def describe(regression: Regression) -> str:
    base, head = regression.base, regression.head
    if isinstance(base, str) or isinstance(head, str):
        return f"was {base}, now {head}: {regression.detail}"
    if regression.metric == "time":
        return f"{head - 1:.1%} slower"
    if regression.metric == "fallbacks":
        return f"new operations without a kernel on the device: {regression.detail}"
    metric = METRICS[regression.metric]
    name = f"error ({regression.detail})" if regression.detail else label(metric.name, "")
    if metric.unit == "bytes":  # The rise may not show in three digits.
        return f"{name} rose by {metric.format(head - base)}"
    return f"{name} rose from {metric.format(base)} to {metric.format(head)}"


def conclusion(changes: list[Change]) -> str:
    regressed = sum(bool(change.regressions()) for change in changes)
    verdicts = Counter(change.time.verdict for change in changes if change.time)
    text = (
        f"{regressed} of {len(changes)} cases regressed."
        if regressed
        else f"No regression in {len(changes)} cases."
    )
    if not regressed and why_not_compared(changes):
        text = f"No verdict: not all of the {len(changes)} cases could be compared."
    if unchecked := sum(not change.head.checked for change in changes):
        text += f" Accuracy is unchecked in {unchecked}."
    if verdicts:
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
        text += f" Time: {counts}."
    if verdicts["inconclusive"]:
        text += "\nAn inconclusive case does not fail the gate; a larger --budget may settle it."
    return text


def _cells(change: Change) -> list[str]:
    cells = [""] * 4
    if time := change.time:
        interval = "-".join(
            f"{min(end, 99):.3f}" for end in (time.low, time.high) if end is not None
        )
        cells = [
            figures.seconds(statistics.median(change.base_seconds)),
            f"{time.ratio:.3f}",
            interval,
            time.verdict,
        ]
    elif counts := [
        change.head.metrics[m].value
        for m in ("operations", "host_syncs")
        if m in change.head.metrics
    ]:
        cells[-1] = "{:g} ops, {:g} syncs".format(*counts)
    for metric, wording in ((name, METRICS[name].format) for name in ("peak_memory", "error")):
        sides = (side.metrics.get(metric) for side in (change.base, change.head))
        cells.append(
            " -> ".join(dict.fromkeys(wording(side.value) if side else "n/a" for side in sides))
        )
    return cells


def _markdown(comparison: record.Comparison) -> str:
    changes, title = comparison.changes, f"{comparison.head} against {comparison.base}"
    lines = [
        f"### gradgauge: {literal(title)}",
        "",
        conclusion(changes),
        *map(literal, comparison.environments[0].get("notes", ())),
        "",
    ]
    lines += [
        f"- **{literal(change.name)}**: {literal(describe(regression))}"
        for change in changes
        for regression in change.regressions()
    ]
    lines += [
        f"- {literal(change.name)}: {literal(change.note)}" for change in changes if change.note
    ]
    rows = [("case", *_HEADINGS), ("---", *["--:"] * len(_HEADINGS))]
    rows += [(literal(change.name), *_cells(change)) for change in changes]
    table = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join(
        [*lines, "", "<details><summary>All cases</summary>", "", *table, "", "</details>", ""]
    )


def _junit(changes: list[Change]) -> str:
    suite = ElementTree.Element("testsuite", name="gradgauge compare", tests=str(len(changes)))
    for change in changes:
        case = ElementTree.SubElement(
            suite, "testcase", classname=change.head.setting.routine, name=change.name
        )
        if regressions := change.regressions():
            ElementTree.SubElement(
                case, "failure", message=_xml_text("; ".join(map(describe, regressions)))
            )
        elif not (change.comparable and change.head.checked) or (
            change.time and change.time.verdict == "inconclusive"
        ):
            ElementTree.SubElement(
                case, "skipped", message=_xml_text(change.note or "inconclusive")
            )
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode")


def _xml_text(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
