"""The files that a run leaves in its folder."""

from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from gradgauge.files import write_atomically
from gradgauge.metrics import figures
from gradgauge.reports import audit, device_comparison, findings, overview, summary
from gradgauge.reports.accuracy_charts import drift_chart, regime_chart, training_chart
from gradgauge.reports.charts import routine_chart
from gradgauge.results import known
from gradgauge.results.folder import KNOWN_NAME, PAGE_NAME, TABLE_NAME
from gradgauge.results.store import Run
from gradgauge.results.tables import Tables

_FORMULA = tuple("=+-@\t\r")


def write_report(run: Run, tables: Tables, folder: Path, doubt: str) -> None:
    """The table and the page. `doubt` says why a run without failures is still no pass."""
    write_atomically(folder / TABLE_NAME, to_csv(tables.public()))
    cases = tables.cases
    routines = {name: tables.where(rows) for name, rows in _by_routine(tables.metrics)}
    content: dict[str, Any] = {"routines": routines}
    if run.command == "audit":
        content = {"audit": audit}
    elif run.command == "verify":
        library = content["library"] = overview.is_a_library(cases)
        content["charts"] = {
            n: [*(() if library else (regime_chart(t.cases), drift_chart(t))), training_chart(t)]
            for n, t in routines.items()
        }
        if library and (entries := known.as_entries(run.results)):
            write_atomically(folder / KNOWN_NAME, entries)
    else:
        content["charts"] = {name: routine_chart(each.cases) for name, each in routines.items()}
        content["comparisons"] = device_comparison.compare_devices(tables)
    failures = findings.findings(tables, cases[cases.role == "subject"])
    template = templates().get_template(f"{run.command}.html")
    page = template.render(
        environment=run.environment, command=run.command, complete=run.complete, tables=tables,
        failures=failures, doubt=doubt, out=folder, **content,
    )  # fmt: skip
    write_atomically(folder / PAGE_NAME, page)


def _by_routine(table: pd.DataFrame) -> Any:
    return table.groupby("routine", sort=False)


def to_csv(table: pd.DataFrame) -> str:
    """CSV in which a spreadsheet finds no formula."""
    defused = {}
    for name, column in table.select_dtypes(exclude=["number", "bool"]).items():
        risky = [
            text for text in column.unique() if isinstance(text, str) and text.startswith(_FORMULA)
        ]
        if risky:
            defused[str(name)] = column.replace({text: f"'{text}" for text in risky})
    return table.assign(**defused).to_csv(index=False, lineterminator="\n")


def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gradgauge.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        overview=overview,
        figures=figures,
        summary=summary,
        findings=findings,
        device_comparison=device_comparison,
    )
    return environment
