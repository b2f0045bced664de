"""The files that a run leaves in its folder."""

from collections.abc import Sequence
from pathlib import Path

import jinja2
import pandas as pd

from gradgauge.errors import UsageError
from gradgauge.reports import figures, findings, summary
from gradgauge.reports.accuracy_charts import drift_chart, regime_chart
from gradgauge.reports.charts import routine_chart
from gradgauge.results import store
from gradgauge.results.records import CaseResult
from gradgauge.results.table import to_table

TABLE_NAME, PAGE_NAME = "results.csv", "index.html"
RUN_FILES = (store.FILE_NAME, TABLE_NAME, PAGE_NAME)


def claim_folder(folder: Path, names: Sequence[str], kind: str, version: int) -> None:
    """Make sure that these files would replace only an earlier report. The first is its JSON."""
    present = [name for name in names if (folder / name).exists()]
    if present:
        try:
            store.read_document(folder / names[0], kind, version)
        except UsageError as error:
            raise UsageError(
                f"will not replace {folder / present[0]}: {error}. Choose another --out."
            ) from None
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from None


def write_data(run: store.Run, folder: Path) -> None:
    store.write_run(run, folder / store.FILE_NAME)
    store.write_atomically(folder / TABLE_NAME, to_csv(to_table([run])))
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
    return {"routines": routines, "charts": charts}


def _verify_content(run: store.Run) -> dict[str, object]:
    routines: dict[str, list[CaseResult]] = {}
    for result in run.results:
        routines.setdefault(result.setting.routine, []).append(result)
    charts = {name: (regime_chart(cases), drift_chart(cases)) for name, cases in routines.items()}
    return {"routines": routines, "charts": charts, "findings": findings, "figures": figures}


def to_csv(table: pd.DataFrame) -> str:
    """CSV in which a spreadsheet finds no formula."""
    defused = table.copy()
    for name in table.columns:
        if pd.api.types.is_string_dtype(table[name]):
            defused[name] = table[name].str.replace(r"^(?=[=+\-@\t\r])", "'", regex=True)
    return defused.to_csv(index=False, lineterminator="\n")


def templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("gradgauge.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
