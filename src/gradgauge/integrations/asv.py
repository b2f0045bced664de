"""asv benchmarks, generated from a suite's declarations.

They are all `track_` benchmarks. asv's own timer would time an optimizer's allocating first step,
and its `peakmem_` is the size of the process.
"""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gradgauge import devices
from gradgauge.cases import Group, Setting, declared_combinations, take_shard, thread_count
from gradgauge.declarations.project import find_project
from gradgauge.declarations.routine import OptimizerRoutine, Routine
from gradgauge.declarations.suite import load_suite
from gradgauge.declarations.workload import Workload
from gradgauge.engine import evaluate, series_version
from gradgauge.errors import UsageError
from gradgauge.execution import preloaded  # noqa: F401  For asv's fork server.
from gradgauge.metrics import timing
from gradgauge.metrics.definitions import METRICS

_TRACKED = ("time", "peak_memory", "state_memory", "error", "operations", "host_syncs")
_TIMEOUT_SECONDS = 300
_COUNTS = ("operations", "host_syncs")


def asv_benchmarks(folder: str | Path) -> dict[str, Callable[..., Any]]:
    """Benchmarks named `<routine>.<workload>.track_<metric>`, for a module's globals.

    Only subjects are tracked: `asv continuous` would fail on a peer's noise as well.
    """
    tracked = find_project(Path(folder)).devices
    benchmarks = [
        _benchmark(routine, workload, metric, tracked)
        for routine in load_suite(Path(folder)).routines.values()
        if any(variant.role == "subject" for variant in routine.variants)
        for workload in routine.workloads
        if workload.tier != "large"
        for metric in _TRACKED
        if metric != "state_memory" or isinstance(routine, OptimizerRoutine)
        if metric not in _COUNTS or workload.tier == "quick"
        if any(_is_tracked(metric, device) for device in tracked)
    ]
    return {f"track_{index}": benchmark for index, benchmark in enumerate(benchmarks)}


def selectors(folder: str | Path, device: str, shard: str) -> list[str]:
    """Patterns for `asv run --bench` that choose one runner's share of the benchmarks."""
    every = map(vars, asv_benchmarks(folder).values())
    names = [each["benchmark_name"] for each in every if device in each["params"][2]]
    if not names:
        raise UsageError(f"asv tracks no device {device!r}; add it to [tool.gradgauge] devices")
    return [
        f"^{re.escape(name)}\\(.*{re.escape(repr(device))}" for name in take_shard(names, shard)
    ]


def _is_tracked(metric: str, device: str) -> bool:
    """On the stand-in, only the counts are worth a series."""
    kind = devices.KINDS[devices.kind_of(device)]
    return METRICS[metric].applies(kind) and (kind.timed or metric in _COUNTS)


def _benchmark(
    routine: Routine, workload: Workload, metric: str, tracked: Sequence[str]
) -> Callable[..., Any]:
    def track(variant: str, dtype: str, device: str, threads: str) -> Any:
        setting = Setting(routine.name, workload.name, dtype, device, thread_count(threads))
        schedule = timing.FULL if metric == "time" else None
        (result,) = evaluate(routine, Group(setting, (variant,)), [metric], schedule=schedule)
        if result.status == "error" or result.blames_the_setup:
            raise RuntimeError(" at ".join(filter(None, (result.reason, result.location))))
        if (reading := result.metrics.get(metric)) is None:
            return math.nan  # To asv, skipped.
        if reading.samples:  # From this form asv keeps their median and statistics.
            return {"samples": reading.samples, "number": 1}
        # asv has no floor of its own: it would call a rise from 0 to 1e-16 a regression.
        return max(reading.value, result.noise_floor)

    subjects = [variant.name for variant in routine.variants if variant.role == "subject"]
    wanted = declared_combinations(workload)
    if metric in _COUNTS:
        wanted = wanted[:1]
    elif metric != "time":
        wanted = [(dtype, threads) for dtype, threads in wanted if threads == "1"]
    dtypes, threads = (list(dict.fromkeys(axis)) for axis in zip(*wanted, strict=True))
    params = [subjects, dtypes, [name for name in tracked if _is_tracked(metric, name)], threads]
    vars(track).update(
        benchmark_name=f"{routine.name}.{workload.name}.track_{metric}",
        pretty_source=f"gradgauge run --routine {routine.name} --workload {workload.name}",
        params=params,
        param_names=["variant", "dtype", "device", "threads"],
        skip_params=[
            (variant, dtype, device, count)
            for variant, dtype, device, count in itertools.product(*params)
            if (dtype, count) not in wanted
            or (device != "cpu" and count != "1")
            or not routine.variant(variant).runs(workload, dtype, device)
        ],
        unit=METRICS[metric].unit,
        version=series_version(routine, workload, metric),
        timeout=_TIMEOUT_SECONDS,
    )
    return track
