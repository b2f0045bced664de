"""Profiling the cases that have regressed, once every verdict is in."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from gradgauge.cases import Group
from gradgauge.declarations.project import Project
from gradgauge.gate.causes import Version, find_causes
from gradgauge.gate.changes import Change, Regression
from gradgauge.gate.pairs import SideLost, fresh_pair
from gradgauge.gate.sides import Side
from gradgauge.metrics.definitions import GROWTH_CALLS
from gradgauge.metrics.profiling import Measure, Profile

# What to profile for each kind of regression. Where the difference is not in that measure, only
# the numbers of calls are compared.
_MEASURES: dict[str, Measure] = {
    "time": "time",
    "peak_memory": "peak",
    "memory_growth": "kept",
    "state_memory": "kept at first",
    "retained_memory": "kept at first",
    "python_memory": "python",
    "process_memory": "python",
}
_COUNTED = ("results", "error", "tracked", "operations", "host_syncs")
# One pair's memory layout can make a part look slower. Further pairs are taken while time is left.
_PAIRS, _SECONDS_FOR_FURTHER_PAIRS = 3, 5.0


def explain(
    changes: list[Change], base: Side, head: Side, project: Project, say: Callable[[str], None]
) -> None:
    """Store the causes of the regressions in their changes."""
    wanted = [(change, regression) for change in changes for regression in _explicable(change)]
    if wanted:
        say("Profiling what has regressed")
    profiles = [(list[Profile](), list[Profile]()) for _ in wanted]
    deadline = time.monotonic() + _SECONDS_FOR_FURTHER_PAIRS
    for number in range(_PAIRS):
        jobs: dict[object, list[int]] = {}
        for index, (change, regression) in enumerate(wanted):
            if not number or (regression.metric == "time" and time.monotonic() < deadline):
                own = (side.uses_its_own_suite(change.case) for side in (base, head))
                kind = change.head.setting.device, head.is_a_benchmark(change.case), *own
                jobs.setdefault(kind, []).append(index)
        for left in jobs.values():
            while left:  # A case that cannot be profiled gets no causes, and the others a new pair.
                case = wanted[left[0]][0].case
                environments = base.environment(case), head.environment(case)
                with suppress(SideLost), fresh_pair(*environments) as pair:
                    while left:
                        change, regression = wanted[index := left.pop(0)]
                        group = Group(change.head.setting, (change.head.variant,))
                        for turn in pair.profiles(group, _MEASURES.get(regression.metric, "kept")):
                            for own_profiles, profile in zip(profiles[index], turn, strict=True):
                                own_profiles.append(profile)
    for (change, regression), (before, now) in zip(wanted, profiles, strict=True):
        if before:
            older, newer = (
                Version(before, _folders(base, project)),
                Version(now, _folders(head, project)),
            )
            causes = find_causes(older, newer, _difference(change, regression))
            change.causes[regression.metric] = causes


def _explicable(change: Change) -> Iterator[Regression]:
    if change.comparable and not change.accuracy_only:
        regressions = {regression.metric: regression for regression in change.regressions()}
        if "results" in regressions:
            regressions.pop("error", None)
        # A figure that is taken in another process, as by `timeraw_`, has no calls to see here.
        if change.head.metrics.keys() != {"first_call_time"}:
            yield from (x for name, x in regressions.items() if name in (*_MEASURES, *_COUNTED))


def _difference(change: Change, regression: Regression) -> float | None:
    if regression.metric not in _MEASURES:
        return None
    rise = float(regression.head) - float(regression.base)
    if regression.metric == "time":
        return rise * statistics.median(change.base_seconds)
    return rise / GROWTH_CALLS if regression.metric == "memory_growth" else rise


def _folders(side: Side, project: Project) -> dict[str, str]:
    tree, suites = side.tree, side.usual.source.existing
    roots = (tree.root, suites and suites["root"], str(project.root))
    own = {tree.suite: project.suite.name} if tree.suite and project.suite else {}
    return own | {tree.folder: project.source} | {x: "." for x in roots if x and x != tree.folder}
