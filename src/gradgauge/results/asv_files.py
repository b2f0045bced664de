"""Reading any project's asv results as rows of our tables."""

import itertools
import math
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gradgauge.core.errors import UsageError
from gradgauge.core.files import read_json
from gradgauge.metrics.definitions import METRICS
from gradgauge.numerics.checks import WORST
from gradgauge.results.asv_history import INDEX_NAME
from gradgauge.results.tables import MOST_ROWS, Case, Origin, Row, cell

_FORMAT_VERSION = 2
_OUR_PARAMETERS = ["variant", "dtype", "device", "threads"]
# asv's memory figures are not tensor bytes, so they keep names of their own.
_KINDS = {
    "time": ("time", "s"),
    "timeraw": ("time", "s"),
    "peakmem": ("process_memory", "bytes"),
    "mem": ("object_memory", "bytes"),
}


def is_asv(document: dict[str, Any]) -> bool:
    return "commit_hash" in document and "results" in document


class AsvReader:
    """Reads the files of one history, and caches what they share."""

    def __init__(self) -> None:
        self._indexes: dict[Path, dict[str, Any]] = {}
        self._cases: dict[object, tuple[list[Case], str, str]] = {}

    def rows(self, file: Path, document: dict[str, Any]) -> Iterator[Row]:
        if (version := document.get("version")) != _FORMAT_VERSION:
            older = not isinstance(version, int) or version < _FORMAT_VERSION
            remedy = "Run `asv update` on a copy." if older else "Upgrade gradgauge."
            raise UsageError(
                f"{file} has asv's format version {version}, and this gradgauge reads "
                f"{_FORMAT_VERSION}. {remedy}"
            )
        machine, columns = document["params"], document["result_columns"]
        date = datetime.fromtimestamp((document.get("date") or 0) / 1000, UTC)
        origin = Origin(
            "asv", str(document["commit_hash"]), False, date.isoformat(timespec="seconds"),
            str(machine.get("machine") or file.parent.name),
            ", ".join(map(str, filter(None, [machine.get("cpu"), document.get("env_name")]))),
        )  # fmt: skip
        folder, cores = file.resolve().parent.parent, str(machine.get("num_cpu"))
        entries = {
            name: dict(zip(columns, stored or (), strict=False))
            for name, stored in document["results"].items()
        }
        declared = sum(math.prod(map(len, each.get("params") or ())) for each in entries.values())
        if declared > MOST_ROWS:
            raise UsageError(
                f"{file} declares {declared:,} combinations of parameters, which is over the limit "
                f"of {MOST_ROWS:,} figures"
            )
        for name, entry in entries.items():
            parameters = tuple(map(tuple, entry.get("params") or ()))
            if (key := (folder, name, parameters, cores)) not in self._cases:
                self._cases[key] = _describe(name, parameters, self._index(folder).get(name), cores)
            cases, metric, unit = self._cases[key]
            values, lows, highs = (
                entry.get(column) or [None] * len(cases)
                for column in ("result", "stats_ci_99_a", "stats_ci_99_b")
            )
            for case, value, low, high in zip(cases, values, lows, highs, strict=True):
                figure = cell(
                    metric, value, unit, low=low, high=high,
                    version=str(entry.get("version") or ""),
                )  # fmt: skip
                if metric == "error" and figure.value >= WORST:
                    reason = "a check failed, or the error is unbounded"
                    figure = figure._replace(status="failed", reason=reason)
                yield (*origin, *case, *figure)

    def _index(self, folder: Path) -> dict[str, Any]:
        """Read benchmarks.json, which has the units and the parameters' names.

        It may be missing.
        """
        if folder not in self._indexes:
            self._indexes[folder] = {}
            if (folder / INDEX_NAME).is_file():
                try:
                    self._indexes[folder] = dict(read_json(folder / INDEX_NAME))
                except (ValueError, TypeError):
                    return {}
        return self._indexes[folder]


def _describe(
    name: str, parameters: tuple[tuple[str, ...], ...], declared: Any, cores: str
) -> tuple[list[Case], str, str]:
    owner, _, function = name.rpartition(".")
    kind, _, rest = function.partition("_")
    names = (declared or {}).get("param_names") or []
    combinations = [[_unquoted(text) for text in each] for each in itertools.product(*parameters)]
    ours = [*_OUR_PARAMETERS, *["baseline"] * (rest == "relative_time")]
    fits = len(parameters) == len(ours) and names in ([], ours)
    if fits and kind == "track" and rest in METRICS and owner.count(".") == 1:
        routine, workload = owner.split(".")
        cases = [
            Case(
                routine,
                workload,
                dtype,
                device,
                _count(cores if threads == "all" else threads),
                variant,
                baseline="".join(baseline),
            )
            for variant, dtype, device, threads, *baseline in combinations
        ]
        return cases, rest, METRICS[rest].unit

    labels = (
        [f"{each}=" for each in names] if len(names) == len(parameters) else [""] * len(parameters)
    )
    cases = [
        Case(
            owner or function,
            function + (f"({', '.join(map(str.__add__, labels, each))})" if each else ""),
        )
        for each in combinations
    ]
    return cases, *_KINDS.get(kind, ("tracked", str((declared or {}).get("unit") or "")))


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == "'" else text


def _count(text: str) -> int | None:
    return int(text) if text.isdecimal() else None
