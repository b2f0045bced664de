"""The files that a run leaves in its folder."""

from pathlib import Path

from gradgauge.core.files import write_atomically
from gradgauge.reports import overview, sweeps
from gradgauge.reports.dashboard.site import single_file
from gradgauge.reports.spreadsheets import to_csv
from gradgauge.results import known
from gradgauge.results.folder import KNOWN_NAME, PAGE_NAME, SWEEP_NAME, TABLE_NAME
from gradgauge.results.store import Run
from gradgauge.results.tables import Tables


def write_report(run: Run, tables: Tables, folder: Path, doubt: str) -> None:
    """Write the table and the page. `doubt` says why a run without failures is still no pass."""
    write_atomically(folder / TABLE_NAME, to_csv(tables.public()))
    library = run.command == "verify" and overview.is_a_library(tables.cases)
    if library and (entries := known.as_entries(run.results)):
        write_atomically(folder / KNOWN_NAME, entries)
    if len(swept := sweeps.swept(tables.cases)):
        write_atomically(folder / SWEEP_NAME, sweeps.chart(swept))
    write_atomically(folder / PAGE_NAME, single_file(run, tables, folder, doubt))
