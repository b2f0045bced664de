"""A comparison as a terminal table, Markdown, JSON and JUnit XML."""

import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from rich.console import Console
from rich.text import Text

from gradgauge.core.files import write_atomically
from gradgauge.gate import record
from gradgauge.gate.changes import (
    REMOVED,
    REWRITTEN,
    Change,
    Regression,
    distinct_regressions,
    why_not_compared,
)
from gradgauge.gate.patience import OUT_OF_TIME
from gradgauge.metrics import figures
from gradgauge.metrics.definitions import GROWTH_CALLS, METRICS, label
from gradgauge.numerics.checks import WORST
from gradgauge.reports.markdown import literal, with_code
from gradgauge.reports.summary import setting_label
from gradgauge.reports.terminal import plain_table

FILE_NAMES = (record.FILE_NAME, "comparison.md", "junit.xml")
_HEADINGS = ("base", "ratio", "interval", "time", "peak", "error")
_MOST_NAMED = 4
_HOW_TO_ACCEPT = (
    "If a change is intended, give --accept ROUTINE, or its reason under [tool.gradgauge.accept]."
)


def print_comparison(console: Console, comparison: record.Comparison) -> None:
    table = plain_table(_title(comparison), "case", right=_HEADINGS)
    setting = None
    for change in _timed(comparison.changes):
        if setting != (setting := change.head.setting):
            heading = f"{setting.routine} {setting_label(setting)}{_place(comparison, change)}"
            table.add_row(Text(heading, "cyan"))
        table.add_row(
            f"  {change.head.variant}", *_cells(change), style="red" if change.regressions() else ""
        )
    console.print(table)
    for line in _packages(comparison):
        console.print(line, soft_wrap=True)
    for name, note in _notes(comparison.changes):
        console.print(f"{name}: {note}", soft_wrap=True)
    for name, text, causes in _regressions(comparison.changes):
        console.print(f"REGRESSION {name}: {text}", style="red", soft_wrap=True)
        for cause in causes:
            console.print(f"    {cause}", soft_wrap=True)
    console.print(conclusion(comparison), style="bold", soft_wrap=True)


def write_comparison(comparison: record.Comparison, folder: Path) -> None:
    texts = (comparison.to_json(), _markdown(comparison), _junit(comparison.changes))
    for name, text in zip(FILE_NAMES, texts, strict=True):
        write_atomically(folder / name, text)


def describe(regression: Regression) -> str:
    base, head = regression.base, regression.head
    if isinstance(base, str) or isinstance(head, str):
        return f"was {base}, now {head}: {regression.detail}"
    if regression.metric == "time":
        return _slower(head)
    if regression.metric == "mean_time":
        return f"{_slower(head)} in the mean, since some calls take much longer than the others"
    if regression.metric == "results":
        size = f" by {head:.3g} of their norm" * (head < WORST)
        return f"its results changed{size}: {regression.detail}"
    if regression.metric == "memory_growth":
        return f"each call keeps {figures.size((head - base) / GROWTH_CALLS)} more memory"
    if regression.metric == "tracked":
        before, now = (_value(value, regression.detail) for value in (base, head))
        return f"its value rose from {before} to {now}"
    if regression.metric == "fallbacks":
        return f"new operations without a kernel on the device: {regression.detail}"
    metric = METRICS[regression.metric]
    name = f"error ({regression.detail})" if regression.detail else label(metric.name, "")
    if metric.unit == "bytes":  # The rise may not show in three digits.
        return f"{name} rose by {metric.format(head - base)}"
    return f"{name} rose from {metric.format(base)} to {metric.format(head)}"


def conclusion(comparison: record.Comparison) -> str:
    changes, timed = comparison.changes, _timed(comparison.changes)
    regressed, further = sum(bool(c.regressions()) for c in timed), comparison.further_cases
    others = sum(bool(change.regressions()) for change in changes) - regressed
    text = f"No regression in {len(timed)} cases"
    text += f", nor in {further} further cases for accuracy." if further else "."
    if regressed or others:
        text = f"{regressed} of {len(timed)} cases regressed"
        text += f", and {others} of {further} further cases for accuracy." if further else "."
    elif why_not_compared(changes):
        text = f"No verdict: not all of the {len(timed)} cases could be compared."
    elif comparison.doubt:
        text = f"No verdict: {len(timed)} cases did not regress, but other benchmarks were not run."
    if spared := sum(OUT_OF_TIME in change.note for change in changes):
        text += f" Not checked in full, since the subject had regressed already: {spared}."
    if new := sum(change.is_new for change in timed):
        text += f" New, and so compared with nothing: {new}."
    if unchecked := sum(
        not c.head.checked for c in timed if c.head.setting.dtype and c.doubt != OUT_OF_TIME
    ):
        text += f" Accuracy is unchecked in {unchecked}."
    verdicts = Counter(
        change.time.verdict for change in timed if change.time and not change.tracked
    )
    if verdicts:
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
        text += f" Time: {counts}."
    if verdicts["inconclusive"] and not any(change.undecided for change in timed):
        text += "\nAn inconclusive case does not fail the gate; a larger --budget may settle it."
    if any(
        (c.doubt in (REMOVED, REWRITTEN) and not c.accepted)
        or any(r.metric in ("results", "tracked") for r in c.regressions())
        for c in changes
    ):
        text += f"\n{_HOW_TO_ACCEPT}"
    return text


def _title(comparison: record.Comparison) -> str:
    pythons = comparison.environments[0].get("pythons")
    base, head = (f" in {python}" for python in pythons) if pythons else ("", "")
    return f"{comparison.head}{head} against {comparison.base}{base}"


def _place(comparison: record.Comparison, change: Change) -> str:
    """Name the host and the card of a change, unless all cases had the same."""
    places = {(each.head.host, each.head.card) for each in _timed(comparison.changes)}
    spread = len({host for host, _ in places}) > 1 or len({card for _, card in places} - {None}) > 1
    return f" on {' '.join(filter(None, (change.head.host, change.head.card)))}" * spread


def _timed(changes: list[Change]) -> list[Change]:
    return [change for change in changes if not change.accuracy_only]


def _packages(comparison: record.Comparison) -> Iterator[str]:
    if (packages := comparison.packages) is None:
        return
    kinds = {
        "Packages that differ": [f"{n} {a} -> {b}" for n, (a, b) in packages.items() if a and b],
        "Only at the base": [f"{name} {a}" for name, (a, b) in packages.items() if not b],
        "Only at the head": [f"{name} {b}" for name, (a, b) in packages.items() if not a],
    }
    yield from (f"{title}: {', '.join(names)}." for title, names in kinds.items() if names)
    if not packages:
        yield "The two environments have the same packages."


def _regressions(changes: list[Change]) -> Iterator[tuple[str, str, list[str]]]:
    for change, regression, more in distinct_regressions(changes):
        found = change.causes.get(regression.metric, ())
        causes = [cause.describe(regression.metric) for cause in found]
        yield change.name, describe(regression) + _and_more(change, more), causes


def _notes(changes: list[Change]) -> Iterator[tuple[str, str]]:
    """Yield the notes of the changes, each kind once for each subject."""
    found: dict[object, list[tuple[Change, str]]] = {}
    for change in sorted(changes, key=lambda change: change.accuracy_only):
        quiet = change.accuracy_only and change.note.startswith(("still unchecked", "unchecked"))
        for note in filter(None, (change.note * (not quiet), change.warning, change.undecided)):
            # The benchmarks of a module that is skipped or does not import share one line.
            alike = not (change.head.setting.dtype or change.head.measurable)
            key = note if alike else (change.subject, note.partition(":")[0])
            found.setdefault(key, []).append((change, note))
    for (change, note), *others in found.values():
        yield change.name, note + _and_more(change, [other for other, _ in others])


def _and_more(first: Change, others: list[Change]) -> str:
    alike = all(change.subject == first.subject for change in others)
    settings = (change.head.setting for change in others)
    names = list(dict.fromkeys(each.workload if alike else each.routine for each in settings))
    listed = ", ".join(names[:_MOST_NAMED]) + " and others" * (len(names) > _MOST_NAMED)
    return f" (and in {len(others)} more case{'s' * (len(others) > 1)}: {listed})" * bool(others)


def _value(value: float, unit: str) -> str:
    wording = {"bytes": figures.size, "seconds": figures.seconds}.get(unit) if value > 0 else None
    return wording(value) if wording else f"{value:.6g} {unit}".removesuffix(" unit")


def _slower(ratio: float) -> str:
    return f"{ratio - 1:.1%} slower" if ratio < 10 else f"{ratio:,.0f} times slower"


def _cells(change: Change) -> list[str]:
    cells = [""] * 4
    if values := change.tracked:
        cells[0] = " -> ".join(dict.fromkeys(_value(each.value, each.unit) for each in values))
    elif time := change.time:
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
        sides = [side.metrics.get(metric) for side in (change.base, change.head)]
        if not (change.head.setting.dtype or any(sides)):
            sides = []
        cells.append(
            " -> ".join(dict.fromkeys(wording(side.value) if side else "n/a" for side in sides))
        )
    return cells


def _markdown(comparison: record.Comparison) -> str:
    changes = comparison.changes
    remarks = (*comparison.environments[0].get("notes", ()), *_packages(comparison))
    lines = [f"### gradgauge: {literal(_title(comparison))}", "", conclusion(comparison)]
    lines += [*map(literal, remarks), ""]
    for name, text, causes in _regressions(changes):
        lines += [
            f"- **{literal(name)}**: {literal(text)}",
            *(f"  - {with_code(x)}" for x in causes),
        ]
    lines += [f"- {literal(name)}: {literal(text)}" for name, text in _notes(changes)]
    rows = [("case", *_HEADINGS), ("---", *["--:"] * len(_HEADINGS))]
    rows += [(literal(c.name + _place(comparison, c)), *_cells(c)) for c in _timed(changes)]
    table = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join(
        [*lines, "", "<details><summary>All cases</summary>", "", *table, "", "</details>", ""]
    )


def _junit(changes: list[Change]) -> str:
    changes = [change for change in changes if change.regressions() or not change.accuracy_only]
    suite = ElementTree.Element("testsuite", name="gradgauge compare", tests=str(len(changes)))
    for change in changes:
        case = ElementTree.SubElement(
            suite,
            "testcase",
            classname=change.head.setting.routine,
            name=change.name + " (accuracy)" * change.accuracy_only,
        )
        if regressions := change.regressions():
            ElementTree.SubElement(
                case, "failure", message=_xml_text("; ".join(map(describe, regressions)))
            )
        elif cause := (change.doubt * (not change.accepted) or change.undecided):
            ElementTree.SubElement(case, "error", message=_xml_text(cause))
        elif not (change.comparable and change.head.checked) or (
            change.time and change.time.verdict == "inconclusive"
        ):
            ElementTree.SubElement(
                case, "skipped", message=_xml_text(change.note or "inconclusive")
            )
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("errors", str(len(suite.findall("*/error"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode")


def _xml_text(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
