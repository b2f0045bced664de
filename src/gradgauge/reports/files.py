"""The files that a run leaves in its folder."""

from pathlib import Path

import jinja2
import pandas as pd

from gradgauge.reports import figures, findings, sides, summary
from gradgauge.reports.accuracy_charts import drift_chart, regime_chart
from gradgauge.reports.charts import routine_chart
from gradgauge.results import store
from gradgauge.results.records import CaseResult
from gradgauge.results.rows import rows_of, to_table

TABLE_NAME, PAGE_NAME = "results.csv", "index.html"
_FORMULA = tuple("=+-@\t\r")
RUN_FILES = (store.FILE_NAME, TABLE_NAME, PAGE_NAME)


def write_data(run: store.Run, folder: Path) -> None:
    store.write_run(run, folder / store.FILE_NAME)
    store.write_atomically(folder / TABLE_NAME, to_csv(to_table(rows_of(run))))
    (folder / PAGE_NAME).unlink(missing_ok=True)  # It shows the earlier run.


def write_page(run: store.Run, folder: Path) -> None:
    content = _verify_content(run) if run.command == "verify" else _run_content(run)
    problems = [result for result in run.results if result.fails_the_run]
    template = templates().get_template(f"{run.command}.html")
    page = template.render(run=run, problems=problems, summary=summary, **content)
    store.write_atomically(folder / PAGE_NAME, page)


def _run_content(run: store.Run) -> dict[str, object]:
    routines = summary.by_routine(run.results)
    charts = {name: routine_chart(groups) for name, groups in routines.items()}
    pairings = sides.pairings(to_table(rows_of(run)), [run])
    return {"routines": routines, "charts": charts, "pairings": pairings, "sides": sides}


def _verify_content(run: store.Run) -> dict[str, object]:
    routines: dict[str, list[CaseResult]] = {}
    for result in run.results:
        routines.setdefault(result.setting.routine, []).append(result)
    charts = {name: (regime_chart(cases), drift_chart(cases)) for name, cases in routines.items()}
    return {"routines": routines, "charts": charts, "findings": findings, "figures": figures}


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
    return jinja2.Environment(
        loader=jinja2.PackageLoader("gradgauge.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
