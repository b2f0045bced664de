"""results.json, which docs/results.md describes."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from gradgauge.cases import Setting
from gradgauge.errors import UsageError, describe
from gradgauge.grading.checks import Check
from gradgauge.results.records import CaseResult, Metric

FORMAT, FORMAT_VERSION = "gradgauge-results", 1
FILE_NAME = "results.json"


@dataclass
class Run:
    environment: dict[str, Any]
    results: list[CaseResult] = field(default_factory=list)
    # False until every selected case has been measured.
    complete: bool = False
    command: str = "run"


def write_run(run: Run, path: Path) -> None:
    document = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "command": run.command,
        "complete": run.complete,
        "environment": run.environment,
        "cases": [encode_case(result) for result in run.results],
    }
    write_atomically(path, json.dumps(document, allow_nan=False))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON, or is cut short: {error}") from None


def read_document(path: Path, kind: str, newest_version: int) -> dict[str, Any]:
    """One of our JSON files, of this format and no newer than this version."""
    return check_format(path, read_json(path), kind, newest_version)


def check_format(path: Path, document: Any, kind: str, newest_version: int) -> dict[str, Any]:
    if not isinstance(document, dict) or document.get("format") != kind:
        raise UsageError(f"{path} is not a {kind.replace('-', ' ')} file")
    if document.get("format_version") not in range(1, newest_version + 1):
        raise UsageError(
            f"{path} has format version {document.get('format_version')}, and this gradgauge "
            f"reads up to {newest_version}. Upgrade gradgauge."
        )
    return document


def read_run(path: Path) -> Run:
    return decode_run(path, read_document(path, FORMAT, FORMAT_VERSION))


def decode_run(path: Path, document: dict[str, Any]) -> Run:
    try:
        results = [decode_case(case) for case in document["cases"]]
        command = document.get("command", "run")
        return Run(dict(document["environment"]), results, document["complete"], command)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{path} is damaged: {describe(error)}") from None


def claim_folder(folder: Path, names: Sequence[str], kind: str, version: int) -> None:
    """Make sure that these files would replace only an earlier report. The first is its JSON."""
    present = [name for name in names if (folder / name).exists()]
    if present:
        try:
            read_document(folder / names[0], kind, version)
        except UsageError as error:
            raise UsageError(
                f"will not replace {folder / present[0]}: {error}. Choose another --out."
            ) from None
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from None


def write_atomically(path: Path, text: str) -> None:
    """Whenever the process ends, the file holds either its old text or the whole new one."""
    unfinished = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        unfinished.write_text(text, encoding="utf-8", errors="replace", newline="")
        unfinished.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        unfinished.unlink(missing_ok=True)


def encode_case(result: CaseResult) -> dict[str, Any]:
    case = asdict(result, dict_factory=lambda items: {k: v for k, v in items if v is not None})
    return {**case.pop("setting"), **case}


def decode_case(case: dict[str, Any]) -> CaseResult:
    return CaseResult(
        _build(Setting, case),
        case["variant"],
        case["role"],
        case["status"],
        case["reason"],
        {name: _build(Metric, metric) for name, metric in case["metrics"].items()},
        [_build(Check, check) for check in case["checks"]],
        case.get("seed", 0),
        case.get("specimen"),
        case.get("imported"),
        case.get("fallbacks"),
        case.get("flags"),
        case.get("inputs"),
    )


def _build(record: Any, stored: dict[str, Any]) -> Any:
    # Keys may be added without a new format version, so pass over the unknown ones.
    return record(**{key.name: stored[key.name] for key in fields(record) if key.name in stored})
