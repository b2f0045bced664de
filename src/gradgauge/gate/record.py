"""Reading, writing and merging comparison.json, whose format docs/gate.md describes."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gradgauge.core.errors import UsageError
from gradgauge.core.files import decoding, read_json
from gradgauge.declarations.thresholds import Thresholds
from gradgauge.gate.changes import Change, why_not_compared
from gradgauge.gate.sequential import Estimate
from gradgauge.results import comparison_files
from gradgauge.results.causes import Cause
from gradgauge.results.records import decode, decode_check, encode, encode_check
from gradgauge.results.store import require_every_shard

FORMAT, FORMAT_VERSION = comparison_files.FORMAT, comparison_files.FORMAT_VERSION
FILE_NAME = "comparison.json"
_PLAIN_KEYS = ("mean_log_ratios", "accuracy_only", "fixed", "accepted", "doubt", "remark")


@dataclass(frozen=True)
class Revision:
    label: str
    commit: str | None

    def __str__(self) -> str:
        plain = self.commit is None or self.commit.startswith(self.label)
        return self.label if plain else f"{self.label} ({str(self.commit)[:8]})"


@dataclass(frozen=True)
class Comparison:
    base: Revision
    head: Revision
    changes: list[Change]
    # One for each run that contributed, with its `shard` and `devices`.
    environments: list[dict[str, Any]]

    @property
    def further_cases(self) -> int:
        """How many cases were checked for accuracy alone, also those not among `changes`."""
        return sum(each.get("further_cases", 0) for each in self.environments)

    @property
    def doubt(self) -> str:
        """Why it is no pass even without a regression, or nothing."""
        not_run = (each["not_run"] for each in self.environments if "not_run" in each)
        return why_not_compared(self.changes) or next(not_run, "")

    @property
    def packages(self) -> dict[str, list[str | None]] | None:
        """The base's and the head's version of each package in which two interpreters differ."""
        return self.environments[0].get("packages")

    def to_json(self) -> str:
        document = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "base": asdict(self.base),
            "head": asdict(self.head),
            "environments": self.environments,
            "cases": [_encode(change) for change in self.changes],
        }
        return json.dumps(document, allow_nan=False)


def read_comparison(path: Path) -> Comparison:
    with decoding(path, read_json(path), FORMAT, FORMAT_VERSION) as document:
        base, head = (Revision(**document[side]) for side in ("base", "head"))
        changes = list(map(_decode, document["cases"]))
        return Comparison(base, head, changes, document["environments"])


def merge_comparisons(parts: list[Comparison]) -> Comparison:
    """Join the shards of one comparison. Raise a UsageError if one is missing or they overlap."""
    if len({(part.base.commit, part.head.commit) for part in parts}) > 1:
        raise UsageError("these comparisons are not of the same two commits")
    if len({json.dumps(part.packages) for part in parts}) > 1:
        raise UsageError("these comparisons are not of the same two environments")
    changes: dict[object, Change] = {}
    for change in (change for part in parts for change in part.changes):
        if changes.setdefault(change.key, change) != change:
            raise UsageError(f"{change.name} was measured twice; the shards overlap")
    environments = {json.dumps(each): each for part in parts for each in part.environments}
    require_every_shard(environments.values())
    ordered = sorted(changes.values(), key=lambda change: str(change.head.setting))
    return Comparison(parts[0].base, parts[0].head, ordered, list(environments.values()))


def _encode(change: Change) -> dict[str, Any]:
    later = {name: getattr(change, name) for name in _PLAIN_KEYS} | {
        "mean_time": change.mean_time and asdict(change.mean_time),
        "difference": change.difference and encode_check(change.difference),
        "warning": change.warning,
        "causes": {name: list(map(asdict, found)) for name, found in change.causes.items()},
    }
    return {
        "name": change.name,
        "regressions": [asdict(regression) for regression in change.regressions()],
        "note": "mended" if change.note == "fixed" else change.note,  # As version 1 spells it.
        "time": change.time and asdict(change.time),
        "log_ratios": change.log_ratios,
        "base_seconds": change.base_seconds,
        "thresholds": asdict(change.thresholds),
        "base": encode(change.base),
        "head": encode(change.head),
    } | {name: value for name, value in later.items() if value}


def _decode(case: dict[str, Any]) -> Change:
    return Change(
        decode(case["base"]),
        decode(case["head"]),
        Thresholds(**case["thresholds"]),
        case["log_ratios"],
        case["base_seconds"],
        case["time"] and Estimate(**case["time"]),
        mean_time=Estimate(**case["mean_time"]) if "mean_time" in case else None,
        difference=decode_check(case["difference"]) if "difference" in case else None,
        causes={
            name: [Cause(**x) for x in found] for name, found in case.get("causes", {}).items()
        },
        **{name: case[name] for name in _PLAIN_KEYS if name in case},
    )
