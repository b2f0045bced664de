"""asv benchmarks, generated from a suite's declarations.

They are all `track_` benchmarks. asv's own timer would time an optimizer's allocating first step,
and its `peakmem_` is the size of the process.
"""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numba  # noqa: F401  Here the fork server imports these, once for all benchmarks.
import torch._dynamo  # noqa: F401

from gradgauge import devices
from gradgauge.cases import Setting, declared_combinations, take_shard, thread_count
from gradgauge.declarations.project import find_project
from gradgauge.declarations.routine import OptimizerRoutine, Routine
from gradgauge.declarations.suite import load_suite
from gradgauge.declarations.variant import Variant
from gradgauge.declarations.workload import Workload
from gradgauge.errors import Unavailable, UsageError
from gradgauge.measurements import memory, timing, tracing
from gradgauge.measurements.kinds import open_trial, series_version
from gradgauge.measurements.trial import Call, Trial
from gradgauge.results.records import case_error, noise_floor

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
        for metric in _METRICS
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
    """Counts mean nothing on the CPU, and on the stand-in nothing else does."""
    return device != "cpu" if metric in _COUNTS else devices.is_timed(device)


def _benchmark(
    routine: Routine, workload: Workload, metric: str, tracked: Sequence[str]
) -> Callable[..., Any]:
    take, unit = _METRICS[metric]

    def track(variant: str, dtype: str, device: str, threads: str) -> Any:
        setting = Setting(routine.name, workload.name, dtype, device, thread_count(threads))
        try:
            return take(open_trial(routine, setting), routine.variant(variant))
        except Unavailable:
            return math.nan  # To asv, skipped.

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
        unit=unit,
        version=series_version(routine, workload, metric),
        timeout=_TIMEOUT_SECONDS,
    )
    return track


def _time(trial: Trial[Routine], variant: Variant) -> dict[str, Any]:
    timer = timing.Timer(trial.prepare(variant), trial.device)
    timing.sample_in_turns({variant.name: timer}, timing.FULL)
    # From this form asv keeps the samples' median and statistics, as for its own timings.
    return {"samples": timer.samples, "number": 1}


def _warm_call(trial: Trial[Routine], variant: Variant) -> Call:
    call = trial.prepare(variant)
    call.run()
    return call


def _peak_memory(trial: Trial[Routine], variant: Variant) -> int:
    return memory.peak_bytes(_warm_call(trial, variant), trial.device)


def _state_memory(trial: Trial[Routine], variant: Variant) -> int:
    state = _warm_call(trial, variant).state
    assert state is not None
    return memory.state_bytes(state())


def _count(name: str, trial: Trial[Routine], variant: Variant) -> int:
    return int(getattr(tracing.trace(_warm_call(trial, variant).run, trial.device), name))


def _error(trial: Trial[Routine], variant: Variant) -> float:
    trial.consult_oracle()
    checks = trial.check(variant)
    # asv has no floor of its own: it would call a rise from 0 to 1e-16 a regression.
    return max(case_error(checks), noise_floor(checks))


_METRICS: dict[str, tuple[Callable[[Trial[Routine], Variant], Any], str]] = {
    "time": (_time, "seconds"),
    "peak_memory": (_peak_memory, "bytes"),
    "state_memory": (_state_memory, "bytes"),
    "error": (_error, "relative"),
    "operations": (partial(_count, "operations"), "count"),
    "host_syncs": (partial(_count, "host_syncs"), "count"),
}
