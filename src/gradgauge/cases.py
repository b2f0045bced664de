"""Selecting the cases to measure, from the declarations and the user's filters."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TypeVar

from gradgauge.core.call import ALL_DTYPES
from gradgauge.core.errors import UsageError, unknown
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.workload import NO_DTYPE, Workload
from gradgauge.devices import is_card

_DTYPE_SPELLINGS = {
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("bf16", "bfloat"), "bfloat16"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("fp8", "float8", "e4m3", "float8_e4m3"), "float8_e4m3fn"),
    "e5m2": "float8_e5m2",
}
Item = TypeVar("Item")


@dataclass(frozen=True)
class Setting:
    """Everything that identifies a case, apart from its variant."""

    routine: str
    workload: str
    dtype: str
    device: str
    threads: int

    def __str__(self) -> str:
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        parts = self.routine, self.workload, self.dtype, self.device, threads
        return " ".join(filter(None, parts))


@dataclass(frozen=True)
class Group:
    """The cases that get the same inputs and are timed against each other."""

    setting: Setting
    variants: tuple[str, ...]
    seed: int = 0


@dataclass(frozen=True)
class Filters:
    """The user's choice of cases.

    Names may be shell patterns. Dtypes and threads replace the ones that are declared.
    """

    routines: Sequence[str] = ()
    variants: Sequence[str] = ()
    workloads: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    devices: Sequence[str] = ()
    threads: Sequence[str] = ()
    quick: bool = False
    # The hard inputs in place of the workloads for timing. Those are still found by name.
    hard: bool = False

    def __post_init__(self) -> None:
        """Take names as people type them: "bf16,fp16", "torch.float32", "NPU"."""
        for kind in ("routines", "variants", "workloads", "dtypes", "devices", "threads"):
            names = [part.strip() for name in getattr(self, kind) for part in name.split(",")]
            if kind == "dtypes":
                names = list(map(dtype_name, names))
            elif kind in ("devices", "threads"):
                names = list(map(str.lower, names))
            object.__setattr__(self, kind, tuple(dict.fromkeys(names)))


def dtype_name(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    if (name := _DTYPE_SPELLINGS.get(name, name)) not in ALL_DTYPES:
        raise unknown("dtype", text, ALL_DTYPES)
    return name


def select(declared: Mapping[str, Routine], filters: Filters) -> list[Group]:
    """Return the groups that pass the filters. A filter that matches nothing is a UsageError."""
    routines = [declared[name] for name in matching("routine", filters.routines, declared)]
    variants = matching("variant", filters.variants, (v.name for r in routines for v in r.variants))
    names = (workload.name for routine in routines for workload in _candidates(routine, filters))
    workloads = matching("workload", filters.workloads, names)
    groups = [
        group
        for device in filters.devices or ["cpu"]
        for routine in routines
        for workload in _candidates(routine, filters)
        if workload.name in workloads
        and (filters.workloads or not filters.quick or workload.tier == "quick")
        for group in _groups(routine, workload, variants, filters, device)
    ]
    if not groups:
        raise UsageError("no case passes all these filters at once; `gradgauge list` shows them")
    return groups


def take_shard(items: list[Item], shard: str | None, *, may_be_empty: bool = False) -> list[Item]:
    """Return the share "I/N" of the items. The N shares together hold each item once."""
    if shard is None:
        return items
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    index, count = map(int, match.groups()) if match else (0, 0)
    if not 1 <= index <= count:
        raise UsageError(f"--shard must be I/N with I from 1 to N, such as 2/4; got {shard!r}")
    if count > len(items) and not may_be_empty:
        raise UsageError(f"--shard {shard}: there is work for at most {len(items)} shards")
    return items[index - 1 :: count]


def by_device(groups: Iterable[Group]) -> dict[str, list[Group]]:
    shares: dict[str, list[Group]] = {}
    for group in groups:
        shares.setdefault(group.setting.device, []).append(group)
    return shares


def thread_count(text: str) -> int:
    if text == "all":
        affinity = getattr(os, "sched_getaffinity", None)
        return len(affinity(0)) if affinity else os.cpu_count() or 1
    if not text.isdecimal() or int(text) < 1:
        raise UsageError(f"threads must be a whole number from 1, or 'all'; got {text!r}")
    return int(text)


def usual_jobs(groups: Sequence[Group]) -> int:
    """Return how many workers may check accuracy at once: one a core, or one in all on a card."""
    if any(map(is_card, by_device(groups))):
        return 1
    return max(thread_count("all") // max((g.setting.threads for g in groups), default=1), 1)


def declared_combinations(workload: Workload) -> list[tuple[str, str]]:
    """Return the pairs of dtype and threads in which the workload is timed by default."""
    combinations = [(dtype, "1") for dtype in workload.dtypes]
    if workload.threaded:
        combinations.insert(1, (workload.dtypes[0], "all"))
    return combinations


def _candidates(routine: Routine, filters: Filters) -> Sequence[Workload]:
    if not filters.hard:
        return routine.workloads
    typed = set(map(_folded, filters.workloads))
    named = [w for w in routine.workloads if routine.hard and _folded(w.name) in typed]
    hard = {
        w.name: w for w in routine.hard_workloads if not w.on_request or _folded(w.name) in typed
    }
    return [*hard.values(), *(workload for workload in named if workload.name not in hard)]


def _groups(
    routine: Routine, workload: Workload, chosen: list[str], filters: Filters, device: str
) -> Iterator[Group]:
    if filters.hard and not filters.dtypes:
        usual = workload.usual_dtypes or routine.usual_dtypes
        filters = replace(filters, dtypes=(usual or ["float32"])[:1] if filters.quick else usual)
    for dtype, threads in _combinations(workload, filters, device):
        variants = tuple(
            variant.name
            for variant in routine.variants
            for named in [_folded(variant.name) in map(_folded, filters.variants)]
            if variant.name in chosen
            and variant.runs(workload, dtype, device, named=named)
            and (named or not (variant.slow and (filters.quick or threads > 1)))
            and not (filters.hard and variant.role == "reference")
        )
        if variants:
            yield Group(Setting(routine.name, workload.name, dtype, device, threads), variants)


def _combinations(workload: Workload, filters: Filters, device: str) -> list[tuple[str, int]]:
    pairs = declared_combinations(workload)[: 1 if filters.quick else None]
    if filters.hard:  # A regime's values may not fit another dtype.
        pairs = [(d, "1") for d in workload.dtypes if not filters.dtypes or d in filters.dtypes]
    elif filters.dtypes and workload.dtypes != NO_DTYPE:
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


def matching(kind: str, patterns: Sequence[str], names: Iterable[str]) -> list[str]:
    """Return the names that fit any pattern, or all if there is none. An exact spelling wins."""
    known, found = list(dict.fromkeys(names)), set()
    for pattern in patterns:
        exact = [name for name in known if name == pattern or fnmatchcase(name, pattern)]
        if not (
            fitting := exact or [n for n in known if fnmatchcase(_folded(n), _folded(pattern))]
        ):
            raise unknown(kind, pattern, known)
        found.update(fitting)
    return [name for name in known if name in found or not patterns]


def _folded(name: str) -> str:
    return name.lower().replace("-", "_")


def is_named(name: str, pattern: str, *, whole: bool) -> bool:
    """Tell whether a pattern of `--skip` names this check or workload.

    Unless `whole` is set, "second-derivative" also names "second derivative by x".
    """
    name, pattern = (re.sub(r"[^\w*?]+|_", " ", text.lower()).strip() for text in (name, pattern))
    return fnmatchcase(name, pattern) or (not whole and fnmatchcase(name, f"{pattern} *"))
