"""Holding results against the failures that a project knows of."""

import json
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gradgauge.cases import dtype_name, is_named
from gradgauge.core.errors import UsageError
from gradgauge.core.files import write_atomically
from gradgauge.declarations.known_failures import (
    EXCEPTION,
    TABLE,
    KnownFailure,
    read_known_failures,
)
from gradgauge.results.records import Result


def excuse(results: Iterable[Result], entries: Sequence[KnownFailure]) -> None:
    """Mark the results whose failures are all among the known ones."""
    for result in results:
        fitting = [entry for entry in entries if _covers(entry, result)]
        reasons = [
            next((entry.reason for entry in fitting if _names(entry, fault)), "")
            for fault in _faults(result)
        ]
        result.known = "; ".join(dict.fromkeys(reasons)) if reasons and all(reasons) else None


def now_passing(results: Sequence[Result], entries: Sequence[KnownFailure]) -> Iterator[str]:
    for entry in entries:
        covered = [result for result in results if _covers(entry, result)]
        failing = any(_names(entry, fault) for result in covered for fault in _faults(result))
        if not failing and (count := sum(result.checked for result in covered)):
            yield (
                f"A known failure now passes in all {count} of its cases here: {entry} "
                f"({entry.reason}). If no other case needs it, take it off the list."
            )


def as_entries(results: Iterable[Result]) -> str:
    """Return TOML entries for the failures that are not known yet, each as narrow as was seen."""
    found: dict[tuple[str, str], list[tuple[Result, str]]] = {}
    for result in (result for result in results if not result.known):
        for fault, reason in _faults(result).items():
            found.setdefault((result.setting.routine, fault), []).append((result, reason))
    tables = []
    for (routine, fault), cases in found.items():
        entry: dict[str, object] = {"routine": routine, "check": fault}
        for key in (
            ("workload", "dtype") if any(r.status != "unavailable" for r, _ in cases) else ()
        ):
            entry[key] = list(dict.fromkeys(getattr(result.setting, key) for result, _ in cases))
        entry["reason"] = cases[0][1]
        lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in entry.items())
        tables.append("\n".join([TABLE, *lines, ""]))
    return "\n".join(tables)


def append_entries(results: Iterable[Result], file: Path) -> tuple[KnownFailure, ...]:
    """Add the subjects' new failures to a pyproject.toml, and return the entries.

    The text that the file has stays as it is.
    """
    if not (text := as_entries(result for result in results if result.fails_the_run)):
        return ()
    old = file.read_bytes().decode() if file.exists() else ""
    new = "\n" * (not old.endswith("\n")) * bool(old) + "\n" * bool(old) + text
    whole = old + (new.replace("\n", "\r\n") if "\r\n" in old else new)
    try:
        tomllib.loads(whole.removeprefix("\ufeff"))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"cannot add to {file}, which would then not parse: {error}. Write each known failure "
            f"there under a heading {TABLE}"
        ) from None
    write_atomically(file.resolve(), whole)
    return read_known_failures(tomllib.loads(text)["tool"]["gradgauge"]["known_failures"])


def _faults(result: Result) -> dict[str, str]:
    if result.role != "subject":
        return {}
    if not result.measurable or result.blames_the_setup:
        return {EXCEPTION: result.reason}
    return {check.quantity: str(check) for check in result.checks if not check.passed}


def _covers(entry: KnownFailure, result: Result) -> bool:
    setting = result.setting
    return result.role == "subject" and all(
        not patterns or any(is_named(name, pattern, whole=True) for pattern in patterns)
        for name, patterns in (
            (setting.routine, entry.routine),
            (result.variant, entry.variant),
            (setting.workload, entry.workload),
            (setting.dtype, [dtype_name(name) for name in entry.dtype]),
        )
    )


def _names(entry: KnownFailure, fault: str) -> bool:
    return not entry.check or any(is_named(fault, each, whole=False) for each in entry.check)
