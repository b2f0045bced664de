"""Benchmarks that were written for asv. asv's own `asv_runner` finds them and sets them up."""

import itertools
import math
import os
import pickle
import pkgutil
import re
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

from gradgauge.core import pulse
from gradgauge.core.errors import NOT_DECLARED, Unavailable, explain
from gradgauge.core.seeds import seed_everything
from gradgauge.core.tensors import storage_bytes
from gradgauge.declarations.fingerprint import fingerprint
from gradgauge.numerics.checks import WORST
from gradgauge.subjects.benchmark.definition import definition
from gradgauge.subjects.benchmark.runner import Benchmark, Entry, Imports, Runner
from gradgauge.subjects.driver import CALL_METRICS, Clock, Prepared

GENERATED = "asv_benchmarks("  # A module with this call has gradgauge's own routines.
_IMPLIED = ("setup", "setup_cache", "teardown", "params")
_LONGEST_VALUE = 40
_METRICS = {
    "time": CALL_METRICS,
    "timeraw": ("first_call_time",),
    "peakmem": ("process_memory", "peak_memory", "python_memory"),
}


class AsvRunner(Runner):
    name = "asv"

    @property
    def root(self) -> Path:
        return Path(self.suites["root"], str(self.suites["asv"])).resolve()

    def entries(self, imports: Imports) -> Iterator[Entry]:
        for module in _modules(self.root, self.root.name):
            reason, found = imports.begin(), {}
            try:
                found = {} if reason else _benchmarks(self.root, module)
            except (Exception, SystemExit) as error:
                reason = explain(error)
            if reason:
                yield self.broken(module, reason)
            for name, each in found.items():
                yield self.entry(module, name, _labels(each), _kind(each) == "peakmem")

    def load(self, entry: Entry, label: str) -> Benchmark:
        exists = entry["module"] in _modules(self.root, self.root.name)
        found = _benchmarks(self.root, entry["module"]).get(entry["name"]) if exists else None
        if found is None or label not in (labels := _labels(found)):
            raise Unavailable(NOT_DECLARED)
        found.set_param_idx(labels.index(label))
        return _Case(found, self)


class _Case(Benchmark):
    def __init__(self, benchmark: Any, runner: AsvRunner) -> None:
        self._benchmark, self._runner, self._kind = benchmark, runner, _kind(benchmark)
        self.definition = definition(benchmark.func, _IMPLIED)
        self.metrics = _METRICS.get(self._kind, ("tracked",))

    def run(self, measure: Callable[[Prepared], None], seed: int, clock: Clock) -> None:
        benchmark = self._benchmark
        attributes = getattr(getattr(benchmark.func, "__self__", None), "__dict__", {})
        before = dict(attributes)
        with chdir(self._folder()):
            try:
                benchmark.set_cache(self._cached())
                self._set_up(seed)
                try:
                    measure(self._work(seed))
                finally:
                    benchmark.do_teardown()
            finally:  # The next case gets the instance as it was made, and this one's data goes.
                benchmark.set_cache(None)
                attributes.clear()
                attributes.update(before)

    def _folder(self) -> Path:
        """As under asv, the benchmarks that share a `setup_cache` run in the folder that it had."""
        key = fingerprint(self._runner.suites["version"], self._benchmark.setup_cache_key)
        (folder := Path(tempfile.gettempdir(), f"asv-{key}")).mkdir(exist_ok=True)
        return folder

    def _cached(self) -> Any:
        """Return the result of `setup_cache`, which runs once for all workers of one side."""
        from filelock import FileLock

        if self._benchmark.setup_cache_key is None:
            return None
        pulse.allow(self._benchmark.setup_cache_timeout or self._timeout)
        file = Path("cache.pickle")
        with FileLock("cache.lock"):
            if not file.exists():
                seed_everything(0)
                try:
                    made = self._benchmark.do_setup_cache()
                except NotImplementedError as error:
                    raise Unavailable(f"its setup_cache skips it: {error!r}") from None
                file.write_bytes(pickle.dumps(made))
        return pickle.loads(file.read_bytes())

    @property
    def _timeout(self) -> float | None:
        seconds: float | None = self._benchmark.timeout or self._runner.suites["timeout"]
        return seconds

    def _set_up(self, seed: int) -> None:
        pulse.allow(self._timeout)
        seed_everything(seed)
        if self._benchmark.do_setup():
            raise Unavailable("its setup skips it")

    def _work(self, seed: int) -> Prepared:
        benchmark = self._benchmark
        function, arguments = benchmark.func, benchmark._build_params()
        skip = import_module("asv_runner.benchmarks.mark").SkipNotImplemented

        def run() -> Any:
            try:
                return function(*arguments)
            except skip as reason:
                raise Unavailable(f"it skips itself: {reason}") from None

        def refresh() -> None:
            benchmark.do_teardown()
            self._set_up(seed)

        def seconds_in_a_new_process() -> float:
            calls = max(benchmark.number, 1)
            return float(benchmark._get_timer(*arguments).timeit(calls) / calls)

        def figure() -> float:
            made = run()
            with mock.patch.object(benchmark, "func", return_value=made):
                found = _number(benchmark.do_run())
            return found + storage_bytes(made) if self._kind == "mem" else found  # asv misses them.

        return Prepared(
            run,
            refresh,
            # asv runs `setup` before every call, so a call may use up or change what it made.
            single_use=bool(benchmark._setups),
            reading={"time": None, "timeraw": seconds_in_a_new_process}.get(self._kind, figure),
            unit=benchmark.unit,
        )


def _number(result: Any) -> float:
    value = statistics.median(result["samples"]) if isinstance(result, dict) else result
    if value is None or math.isnan(value := float(value)):
        raise Unavailable(f"it returns {value}, which is no result")
    return max(min(float(value), WORST), -WORST)


def _kind(benchmark: Any) -> str:
    """Return "time", "timeraw", "mem", "peakmem" or "track". A plugin's kind is like the last."""
    return type(benchmark).__name__.removesuffix("Benchmark").lower()


def _labels(benchmark: Any) -> list[str]:
    """Name each combination of the parameters, in asv's order and alike in every process."""
    axes = [
        [f"{name}={_shortened(value)}" for value in values]
        for name, values in zip(benchmark.param_names, benchmark.params, strict=True)
    ]
    labels, seen = [], Counter[str]()
    for label in map(" ".join, itertools.product(*axes)):
        seen[label] += 1
        labels.append(label + f" #{seen[label]}" * (seen[label] > 1))
    return labels


def _shortened(value: str) -> str:
    text = " ".join(re.sub(r" at 0x[0-9a-fA-F]+", "", value).split())
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


@cache
def _modules(folder: Path, package: str) -> list[str]:
    """Return the names of a package and of all modules in it, without importing any."""
    names = [package] * folder.is_dir()
    for module in pkgutil.iter_modules([str(folder)]):
        name, file = f"{package}.{module.name}", folder / f"{module.name}.py"
        if module.ispkg:
            names += _modules(folder / module.name, name)
        elif not (file.is_file() and GENERATED.encode() in file.read_bytes()):
            names.append(name)
    return names


@lru_cache(maxsize=1)  # The instances of a module's classes may hold much data.
def _benchmarks(root: Path, module: str) -> dict[str, Any]:
    discovery = _discovery(root)
    seed_everything(0)  # A module may make random data, which both sides must share.
    # asv_runner would import the whole suite, and give up at the first module that raises.
    with mock.patch.object(discovery, "disc_modules", return_value=[import_module(module)]):
        return {each.name: each for each in discovery.disc_benchmarks(str(root))}


@cache
def _discovery(root: Path) -> Any:
    discovery = import_module("asv_runner.discovery")
    discovery.update_sys_path(str(root))
    os.environ.update(ASV="true", ASV_CONF_DIR=str(root.parent), ASV_ENV_DIR=sys.prefix)
    return discovery
