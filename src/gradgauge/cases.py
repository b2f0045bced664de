"""From declarations and filters to the cases to measure."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TypeVar

from gradgauge.declarations.names import DTYPES
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.suite import Suite
from gradgauge.declarations.workload import Workload
from gradgauge.errors import UsageError, unknown

Item = TypeVar("Item")


@dataclass(frozen=True)
class Setting:
    """All of a case but its variant."""

    routine: str
    workload: str
    dtype: str
    device: str
    threads: int

    def __str__(self) -> str:
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        return f"{self.routine} {self.workload} {self.dtype} {self.device} {threads}"


@dataclass(frozen=True)
class Group:
    """The cases that get the same inputs and are timed against each other."""

    setting: Setting
    variants: tuple[str, ...]


@dataclass(frozen=True)
class Filters:
    """Names may be shell patterns. Dtypes and threads replace the ones that are declared."""

    routines: Sequence[str] = ()
    variants: Sequence[str] = ()
    workloads: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    devices: Sequence[str] = ()
    threads: Sequence[str] = ()
    quick: bool = False
    # The hard inputs in place of the workloads for timing. Those are still found by name.
    hard: bool = False


def select(suite: Suite, filters: Filters) -> list[Group]:
    """The groups that pass the filters. A filter that matches nothing is a UsageError."""
    _require_matches("routine", filters.routines, suite.routines)
    routines = [r for r in suite.routines.values() if _matches(r.name, filters.routines)]
    _require_matches("variant", filters.variants, (v.name for r in routines for v in r.variants))
    names = (workload.name for routine in routines for workload in _candidates(routine, filters))
    _require_matches("workload", filters.workloads, names)
    for dtype in filters.dtypes:
        if dtype not in DTYPES:
            raise unknown("dtype", dtype, DTYPES)
    groups = [
        group
        for device in dict.fromkeys(filters.devices or ["cpu"])
        for routine in routines
        for group in _groups(routine, filters, device)
    ]
    if not groups:
        raise UsageError("no case passes all these filters at once; `gradgauge list` shows them")
    return groups


def take_shard(items: list[Item], shard: str | None) -> list[Item]:
    """The share "I/N" of the items. The N shares hold each item once."""
    if shard is None:
        return items
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    index, count = map(int, match.groups()) if match else (0, 0)
    if not 1 <= index <= count:
        raise UsageError(f"--shard must be I/N with I from 1 to N, such as 2/4; got {shard!r}")
    if count > len(items):
        raise UsageError(f"--shard {shard}: there is work for at most {len(items)} shards")
    return items[index - 1 :: count]


def thread_count(text: str) -> int:
    if text == "all":
        affinity = getattr(os, "sched_getaffinity", None)
        return len(affinity(0)) if affinity else os.cpu_count() or 1
    if not text.isdecimal() or int(text) < 1:
        raise UsageError(f"threads must be a whole number from 1, or 'all'; got {text!r}")
    return int(text)


def declared_combinations(workload: Workload) -> list[tuple[str, str]]:
    """The dtypes and threads that the workload finds worth their time."""
    combinations = [(dtype, "1") for dtype in workload.dtypes]
    if workload.threaded:
        combinations.insert(1, (workload.dtypes[0], "all"))
    return combinations


def _candidates(routine: Routine, filters: Filters) -> Sequence[Workload]:
    if not filters.hard:
        return routine.workloads
    named = [w for w in routine.workloads if routine.hard and w.name in filters.workloads]
    return [*routine.hard_workloads, *named]


def _groups(routine: Routine, filters: Filters, device: str) -> Iterator[Group]:
    if filters.hard and not filters.dtypes:
        filters = replace(filters, dtypes=routine.usual_dtypes)
    for workload in _candidates(routine, filters):
        if not _matches(workload.name, filters.workloads):
            continue
        if filters.quick and not filters.workloads and workload.tier != "quick":
            continue
        for dtype, threads in _combinations(workload, filters, device):
            variants = tuple(
                variant.name
                for variant in routine.variants
                if _matches(variant.name, filters.variants)
                and variant.runs(workload, dtype, device)
                and (
                    not (variant.slow and (filters.quick or threads > 1))
                    or variant.name in filters.variants
                )
                and not (filters.hard and variant.role == "reference")
            )
            if variants:
                yield Group(Setting(routine.name, workload.name, dtype, device, threads), variants)


def _combinations(workload: Workload, filters: Filters, device: str) -> list[tuple[str, int]]:
    pairs = declared_combinations(workload)[: 1 if filters.quick else None]
    if filters.hard:  # A regime's values may not fit another dtype.
        pairs = [(d, "1") for d in workload.dtypes if not filters.dtypes or d in filters.dtypes]
    elif filters.dtypes:
        pairs = [
            pair
            for dtype in filters.dtypes
            for pair in [pair for pair in pairs if pair[0] == dtype] or [(dtype, "1")]
        ]
    if device != "cpu":
        pairs = [(dtype, "1") for dtype, _ in pairs]
    elif filters.threads:
        pairs = [(dtype, threads) for dtype, _ in pairs for threads in filters.threads]
    return list(dict.fromkeys((dtype, thread_count(threads)) for dtype, threads in pairs))


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(fnmatchcase(name, pattern) for pattern in patterns)


def _require_matches(kind: str, patterns: Sequence[str], names: Iterable[str]) -> None:
    known = list(names)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in known):
            raise unknown(kind, pattern, known)
