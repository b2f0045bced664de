"""Reading any mix of stored results into one table."""

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradgauge.core.errors import UsageError, describe
from gradgauge.core.files import DAMAGE, PRIVATE, read_json
from gradgauge.results import comparison_files, diffs, recordings, store
from gradgauge.results.asv_files import AsvReader, is_asv
from gradgauge.results.asv_history import INDEX_NAME
from gradgauge.results.pytest_files import is_pytest_benchmark, pytest_rows
from gradgauge.results.tables import MOST_ROWS, Row, Tables, rows_of

if TYPE_CHECKING:
    import pandas as pd

MOST_BYTES = 500_000_000
# What lies beside results, and holds none.
_COMPANIONS = (INDEX_NAME, "machine.json", recordings.FILE_NAME)


def load(*paths: str | os.PathLike[str]) -> "pd.DataFrame":
    """Read results of gradgauge, asv and pytest-benchmark into one table.

    A result that is given twice counts once. A file that cannot be read is left out with a
    warning; if none can be read, that is a UsageError.

    Args:
        *paths: Files and folders, in any mix.

    Returns:
        A DataFrame with a row for each metric of each case. docs/results.md lists its columns.

    >>> load("reports/latest").query("metric == 'time'")  # doctest: +SKIP
    """
    tables, _, problems = collect(map(Path, paths))
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return tables.public()


def collect(paths: Iterable[Path]) -> tuple[Tables, list[diffs.Diff], list[str]]:
    """Return the files' tables, their diffs of runs, and a problem for each that was left out."""
    problems: list[str] = []
    files = list(
        {file.resolve(): file for path in paths for file in _files(path, problems)}.values()
    )
    if sum(file.stat().st_size for file in files if file.is_file()) > MOST_BYTES:
        raise _too_much(f"{MOST_BYTES / 1e6:,.0f} MB")
    rows: dict[Row, None] = {}
    checks: dict[Row, dict[str, Any]] = {}
    asv, compared = AsvReader(), list[diffs.Diff]()
    for file in files:
        try:
            rows.update(dict.fromkeys(_rows(file, asv, checks, compared)))
        except UsageError as error:
            problems.append(str(error))
        except (*DAMAGE, OSError) as error:
            problems.append(f"{file} is damaged: {describe(error)}")
        if len(rows) > MOST_ROWS:
            raise _too_much(f"{MOST_ROWS:,} figures")
    if not (rows or compared):
        raise UsageError("; ".join(problems) or "there are no results in the paths that were given")
    return Tables.of(rows, checks), compared, problems


def _files(path: Path, problems: list[str]) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(_json_files(path))
    if all(file.name in _COMPANIONS for file in files):
        problems.append(f"{path} holds no results")
    return files


def _json_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        # Not into a run's saved cases or replays, asv's site, or a tool's own folders.
        is_site = {"asv.js", "index.json"} <= set(names)
        passed_over = (*store.SUBFOLDERS, PRIVATE) if store.FILE_NAME in names else ()
        folders[:] = [
            name
            for name in folders
            if not is_site and name not in passed_over and (name == ".benchmarks" or name[0] != ".")
        ]
        yield from (Path(parent, name) for name in names if name.endswith(".json") and not is_site)


def _rows(
    file: Path, asv: AsvReader, checks: dict[Row, dict[str, Any]], compared: list[diffs.Diff]
) -> list[Row]:
    document: Any = read_json(file)
    if isinstance(document, dict):
        if document.get("format") == store.FORMAT:
            rows, own_checks = rows_of(store.decode_run(file, document))
            checks |= own_checks
            return rows
        if document.get("format") == comparison_files.FORMAT:
            return list(comparison_files.comparison_rows(file, document))
        if document.get("format") == diffs.FORMAT:
            compared.append(diffs.decoded(file, document))
            return []
        if is_asv(document):
            return list(asv.rows(file, document))
        if is_pytest_benchmark(document):
            return list(pytest_rows(document))
        if file.name in _COMPANIONS:
            return []
    raise UsageError(f"{file} is not a gradgauge results file, nor asv's or pytest-benchmark's")


def _too_much(limit: str) -> UsageError:
    return UsageError(f"these results are over the limit of {limit}. Give fewer paths at a time.")
