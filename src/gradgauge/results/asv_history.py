"""Merging asv results folders whose runners each measured some of the benchmarks."""

import json
from pathlib import Path
from typing import Any

from gradgauge.core.errors import UsageError
from gradgauge.core.files import read_json, write_atomically

INDEX_NAME = "benchmarks.json"


def merge_histories(folders: list[Path], out: Path) -> int:
    """Add the folders' results to `out`, and return the number of files.

    On error nothing changes.
    """
    merged: dict[Path, dict[str, Any]] = {}
    for folder in (out, *folders):
        for file in sorted([*folder.glob(INDEX_NAME), *folder.glob("*/*.json")]):
            name, document = file.relative_to(folder), _read(file)
            if name in merged and "result_columns" in document:
                _add_results(merged[name], document, file)
            else:  # Of the list of benchmarks, a machine and a comparison, the latest stands.
                merged[name] = document
    for name, document in merged.items():
        write_atomically(out / name, json.dumps(document))
    return len(merged)


def _read(file: Path) -> dict[str, Any]:
    document = read_json(file)
    if not isinstance(document, dict) or not {"version", "format"} & document.keys():
        raise UsageError(f"{file} is not one of asv's files")
    return document


def _add_results(into: dict[str, Any], document: dict[str, Any], file: Path) -> None:
    if into["result_columns"] != document["result_columns"]:
        raise UsageError(f"{file} was written by another version of asv")
    if (theirs := document.get("params", {}).get("cpu")) != (
        ours := into.get("params", {}).get("cpu")
    ):
        raise UsageError(
            f"{file} is from the processor {theirs}, and its machine's other results from {ours}. "
            "Give each model of processor a machine name of its own."
        )
    for name, row in document["results"].items():
        # As text, since a skipped case is NaN, which equals nothing.
        if json.dumps(into["results"].setdefault(name, row)) != json.dumps(row):
            raise UsageError(f"{file}: {name} has another result already; the shards overlap")
    into["durations"] = into.get("durations", {}) | document.get("durations", {})
