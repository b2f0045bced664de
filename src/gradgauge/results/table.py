"""Results as one long table: a row for each metric of each case."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradgauge.errors import UsageError
from gradgauge.results.records import CORE_METRICS, UNITS, Metric
from gradgauge.results.store import FILE_NAME, Run, read_run

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = (
    "commit", "machine", "routine", "workload", "dtype", "device", "threads", "variant", "role",
    "metric", "value", "low", "high", "unit", "status", "reason", "version", "date", "dirty",
)  # fmt: skip


def load(*paths: str | os.PathLike[str]) -> "pd.DataFrame":
    """The results in these files, or in the `results.json` of these folders."""
    if not paths:
        raise UsageError("load needs the path of a results.json, or of its folder")
    files = [path / FILE_NAME if path.is_dir() else path for path in map(Path, paths)]
    return to_table(read_run(file) for file in dict.fromkeys(map(Path.resolve, files)))


def to_table(runs: Iterable[Run]) -> "pd.DataFrame":
    import pandas as pd  # Workers and asv's environments do without it.

    table = pd.DataFrame([row for run in runs for row in _rows(run)], columns=list(COLUMNS))
    return table.astype({"value": float, "low": float, "high": float})


def _rows(run: Run) -> Iterator[tuple[Any, ...]]:
    commit, machine, date, dirty = map(run.environment.get, ("commit", "machine", "date", "dirty"))
    for result in run.results:
        # A case that could not be measured still has rows, so that it cannot go missing unseen.
        missing = () if result.measurable else CORE_METRICS
        metrics = {name: Metric(math.nan, UNITS[name]) for name in missing} | result.metrics
        for name, metric in metrics.items():
            yield (
                commit, machine, *astuple(result.setting), result.variant, result.role,
                name, metric.value, metric.low, metric.high, metric.unit,
                result.status, result.reason, metric.version, date, dirty,
            )  # fmt: skip
