"""asv benchmarks, generated from a suite's declarations.

They are all `track_` benchmarks. asv's own timer would time an optimizer's allocating first step,
and its `peakmem_` is the size of the process.

asv runs each benchmark in a process of its own for each combination of parameters. The first to
need a workload's figures measures all of its subjects and metrics, as `gradgauge run` would, and
leaves them for the others in the folder that asv keeps for a `setup_cache`.
"""

import itertools
import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradgauge import devices
from gradgauge.cases import Group, Setting, declared_combinations, take_shard, thread_count
from gradgauge.core.errors import UsageError
from gradgauge.core.files import read_json, write_atomically
from gradgauge.core.processes import run_forks
from gradgauge.declarations.fingerprint import fingerprint
from gradgauge.declarations.project import find_project
from gradgauge.declarations.routine import OptimizerRoutine, Routine
from gradgauge.declarations.suite import load_suite
from gradgauge.declarations.variant import Variant
from gradgauge.declarations.workload import Workload
from gradgauge.engine import evaluate, series_version
from gradgauge.execution import preloaded  # noqa: F401  For asv's fork server.
from gradgauge.metrics import memory, timing
from gradgauge.metrics.definitions import METRICS
from gradgauge.numerics.checks import WORST
from gradgauge.results.records import Result, decode, encode

_RELATIVE = "relative_time"
_TRACKED = ("time", _RELATIVE, "peak_memory", "state_memory", "error", "operations", "host_syncs")
_TIMEOUT_SECONDS = 900
_SHARED = Path("gradgauge-shared-results")
_COUNTS = ("operations", "host_syncs")


def asv_benchmarks(folder: str | Path) -> dict[str, Callable[..., Any]]:
    """Return asv's benchmarks for the suite in `folder`, to be put into a module's globals.

    They are named `<routine>.<workload>.track_<metric>`. Only subjects are tracked, because `asv
    continuous` would fail on a peer's noise as well.
    """
    project = find_project(Path(folder))
    # asv sets this in its own environments, where the working tree must not pose as a commit. With
    # `-E existing` it installs nothing.
    in_place = "ASV_ENV_DIR" not in os.environ
    sources = (project.root / project.source,) if project.root and in_place else ()
    tracked = project.devices
    benchmarks = [
        _benchmark(routine, workload, metric, tracked)
        for routine in load_suite(Path(folder), sources).routines.values()
        if any(variant.role == "subject" for variant in routine.variants)
        for workload in routine.workloads
        if workload.tier != "large"
        for metric in _TRACKED
        if metric != "state_memory" or isinstance(routine, OptimizerRoutine)
        if metric != _RELATIVE or baseline_of(routine, workload)
        if _combinations(workload, metric)
        if any(_is_tracked(metric, device) for device in tracked)
    ]
    return {f"track_{index}": benchmark for index, benchmark in enumerate(benchmarks)}


def selectors(folder: str | Path, device: str, shard: str) -> list[str]:
    """Return the patterns for `asv run --bench` that choose one runner's share."""
    every = map(vars, asv_benchmarks(folder).values())
    names = [each["benchmark_name"] for each in every if device in each["params"][2]]
    if not names:
        raise UsageError(f"asv tracks no device {device!r}; add it to [tool.gradgauge] devices")
    # A workload's benchmarks share one measurement, so they go to one runner.
    workloads = take_shard(list(dict.fromkeys(name.rpartition(".")[0] for name in names)), shard)
    chosen = (name for name in names if name.rpartition(".")[0] in workloads)
    return [f"^{re.escape(name)}\\(.*{re.escape(repr(device))}" for name in chosen]


def baseline_of(routine: Routine, workload: Workload) -> Variant | None:
    """Return the variant that `relative_time` divides by, if there is one.

    It is the first peer or reference that runs on every device. One from outside the measured
    packages is preferred, since no commit can change it.
    """

    def package(variant: Variant) -> str:
        target = variant.target
        name = target if isinstance(target, str) else str(getattr(target, "__module__", ""))
        return re.split("[.:]", name)[0]

    measured = {package(variant) for variant in routine.variants if variant.role == "subject"}
    others = (v for v in routine.variants if v.role != "subject" and not (v.slow or v.devices))
    fitting = (v for v in others if v.runs(workload, workload.dtypes[0], "cpu"))
    return min(fitting, key=lambda variant: package(variant) in measured, default=None)


def _is_tracked(metric: str, device: str) -> bool:
    """The stand-in has no times of its own, so only its counts are tracked."""
    kind = devices.KINDS[devices.kind_of(device)]
    return METRICS[metric].applies(kind) and (kind.timed or metric in _COUNTS)


def _tracked_error(result: Result) -> float:
    """asv stores no status beside a number, so a failure that no error shows becomes `WORST`."""
    if any(not check.passed and check.error is None for check in result.checks):
        return WORST
    if (reading := result.metrics.get("error")) is None and not result.checked:
        return math.nan
    # asv has no floor of its own: it would call a rise from 0 to 1e-16 a regression.
    return max(reading.value if reading else 0.0, result.noise_floor)


def _combinations(workload: Workload, metric: str) -> list[tuple[str, str]]:
    """Return the pairs of dtype and threads in which a metric is tracked."""
    wanted = declared_combinations(workload)
    if metric in _COUNTS:
        return wanted[: workload.tier == "quick"]
    return [pair for pair in wanted if pair[1] == "1" or metric in ("time", _RELATIVE)]


def _make_the_shared_folder() -> None:
    """asv calls this once for each commit, in a new folder where it then runs the benchmarks."""
    _SHARED.mkdir()


def _shared_results(
    folder: Path, routine: Routine, workload: Workload, place: tuple[str, str, str], variant: str
) -> dict[str, Result]:
    """Return the results of a variant and of those timed beside it, measuring them if no one has.

    If the joint measurement has crashed or hung, each subject is measured alone.
    """
    dtype, device, threads = place
    setting = Setting(routine.name, workload.name, dtype, device, thread_count(threads))
    metrics = [
        name
        for name in _TRACKED
        if _is_tracked(name, device) and (dtype, threads) in _combinations(workload, name)
    ]
    subjects = (v for v in routine.variants if v.role == "subject")
    names = [each.name for each in subjects if each.runs(workload, dtype, device)]
    baseline, others = baseline_of(routine, workload), []
    if baseline and "time" in metrics and baseline.runs(workload, dtype, device):
        others = [baseline.name]  # Only its time is needed, so it is not checked.
        variants = [replace(v, role="reference") if v is baseline else v for v in routine.variants]
        routine = replace(routine, variants=variants)

    def measure(chosen: list[str], file: Path) -> None:
        schedule = timing.PAIRED if "time" in metrics else None
        results = evaluate(
            routine, Group(setting, (*chosen, *others)), metrics, schedule=schedule,
            visit=lambda *_: memory.keep_freed_memory(),  # After timing, for the oracle.
        )  # fmt: skip
        write_atomically(file, json.dumps(list(map(encode, results))))

    together, alone = (
        folder / fingerprint(workload.name, routine.name, place, x) for x in ("", variant)
    )
    if not (tried := together.with_suffix(".tried")).exists():
        tried.touch()
        # Another subject's crash must not end this benchmark. Only asv's processes can be forked,
        # since a fork of one that has computed on several threads waits for those forever.
        if sys.platform == "linux" and _SHARED.is_dir():
            run_forks(lambda rank: measure(names, together), 1)
        else:
            measure(names, together)
    if not (together.exists() or alone.exists()):
        measure([variant], alone)
    stored = read_json(together if together.exists() else alone)
    return {result.variant: result for result in map(decode, stored)}


def _benchmark(
    routine: Routine, workload: Workload, metric: str, tracked: Sequence[str]
) -> Callable[..., Any]:
    baseline = baseline_of(routine, workload) if metric == _RELATIVE else None

    def track(variant: str, dtype: str, device: str, threads: str, *others: str) -> Any:
        with tempfile.TemporaryDirectory() as own:  # Outside asv, nothing is shared.
            folder = _SHARED.resolve() if _SHARED.is_dir() else Path(own)
            found = _shared_results(folder, routine, workload, (dtype, device, threads), variant)
        result, against = found[variant], [found[name] for name in others if name in found]
        if result.status == "error" or result.blames_the_setup:
            raise RuntimeError(" at ".join(filter(None, (result.reason, result.location))))
        if others:
            times = [
                x.metrics["time"].samples or [] for x in (result, *against) if "time" in x.metrics
            ]
            return {"samples": timing.paired_ratios(*times), "number": 1} if times[1:] else math.nan
        if metric == "error":
            return _tracked_error(result)
        if (reading := result.metrics.get(metric)) is None:
            return math.nan  # To asv, skipped.
        if reading.samples:  # From this form asv keeps their median and statistics.
            return {"samples": reading.samples, "number": 1}
        return reading.value

    subjects = [variant.name for variant in routine.variants if variant.role == "subject"]
    wanted = _combinations(workload, metric)
    dtypes, threads = (list(dict.fromkeys(axis)) for axis in zip(*wanted, strict=True))
    params = [subjects, dtypes, [name for name in tracked if _is_tracked(metric, name)], threads]
    names, version = (
        ["variant", "dtype", "device", "threads"],
        series_version(routine, workload, metric),
    )
    if baseline:
        params, names = [*params, [baseline.name]], [*names, "baseline"]
        version = fingerprint(version, baseline)
    vars(track).update(
        benchmark_name=f"{routine.name}.{workload.name}.track_{metric}",
        pretty_source=f"gradgauge run --routine {routine.name} --workload {workload.name}",
        params=params,
        param_names=names,
        skip_params=[
            (variant, dtype, device, count, *others)
            for variant, dtype, device, count, *others in itertools.product(*params)
            if (dtype, count) not in wanted
            or (device != "cpu" and count != "1")
            or not all(routine.variant(n).runs(workload, dtype, device) for n in (variant, *others))
        ],
        unit=METRICS[metric].unit,
        version=version,
        timeout=_TIMEOUT_SECONDS,
        setup_cache=_make_the_shared_folder,
    )
    return track
