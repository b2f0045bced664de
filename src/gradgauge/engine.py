"""Evaluating cases. The commands, the search, the gate, asv and pytest all come through here."""

import errno
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import torch

from gradgauge.cases import Group, Setting, thread_count
from gradgauge.core.errors import DeviceLost, Unavailable, explain
from gradgauge.core.forks import end_returning_forks
from gradgauge.core.tensors import storage_bytes
from gradgauge.core.torch_internals import unlimited_recompilation
from gradgauge.declarations.fingerprint import fingerprint
from gradgauge.declarations.routine import (
    FunctionRoutine,
    OptimizerRoutine,
    Routine,
    SamplerRoutine,
)
from gradgauge.declarations.variant import Variant
from gradgauge.declarations.workload import Workload
from gradgauge.devices import is_timed
from gradgauge.devices.base import Accelerator
from gradgauge.metrics import bandwidth, memory, timing, tracing
from gradgauge.metrics.definitions import METRICS, Observations
from gradgauge.numerics.checks import Check
from gradgauge.results.records import Result, Stage
from gradgauge.subjects.benchmark.declaring import BenchmarkRoutine
from gradgauge.subjects.benchmark.driver import BenchmarkDriver
from gradgauge.subjects.driver import Driver, Prepared
from gradgauge.subjects.function.copies import CopiesDriver
from gradgauge.subjects.function.driver import FunctionDriver
from gradgauge.subjects.operator.declaring import (
    DerivativeRoutine,
    FusedRoutine,
    OperationRoutine,
    RecordedRoutine,
)
from gradgauge.subjects.operator.derivative import DerivativeDriver
from gradgauge.subjects.operator.fused import FusedDriver
from gradgauge.subjects.operator.operation import OperationDriver
from gradgauge.subjects.optimizer.conformance import ConformanceDriver
from gradgauge.subjects.optimizer.driver import OptimizerDriver
from gradgauge.subjects.sampler import SamplerDriver

# Raise this when a change to the harness makes new figures unlike the stored ones.
_METHOD_VERSION = 1
_COMPARING = (
    "gradgauge.numerics.comparison",
    "gradgauge.numerics.judge",
    "gradgauge.numerics.noise",
    "gradgauge.numerics.draws",
    "gradgauge.core.tensors",
)
_STREAM = "streaming memory"  # No variant can have this name.

end_returning_forks()  # Whatever runs a subject imports this module.


def evaluate(
    routine: Routine,
    group: Group,
    metrics: Collection[str],
    *,
    thorough: bool = False,
    schedule: timing.Schedule | None = None,
    announce: Callable[[str | None], None] = lambda variant: None,
    visit: Callable[[Driver[Routine], Variant, Result], None] | None = None,
) -> list[Result]:
    """Measure a group of cases in this process, and give one result for each variant.

    An exception in a variant, the workload or the oracle becomes part of the results.

    Args:
        routine: The routine that the group is of.
        group: The cases. They share their inputs and their oracle, and are timed in turns.
        metrics: Names from `METRICS`. Accuracy is checked if "error" is among them.
        thorough: Whether to check all that `verify` does, beyond the results themselves.
        schedule: Takes the samples of time. Without one, nothing is timed.
        announce: Is told whose code runs next, or None for the workload's and the oracle's, so
            that another process knows whom to blame for a crash.
        visit: Gets each variant between its costs and its accuracy. The gate reads outputs so.
    """
    cases = _Cases(routine, group, metrics, announce)
    _use_threads(group.setting.threads)
    with cases.guard(None, "workload"):
        driver = open_driver(routine, group.setting, group.seed)
    if not any(cases.remaining()):
        return list(cases.results.values())
    # Bits are compared only where nothing is timed, and a time must be that of normal use.
    deterministic = not schedule and bool(visit or cases.wanted("accuracy"))
    with driver.device.in_use(deterministic=deterministic and driver.compares_bits):
        cases.start(driver)
        if schedule or cases.wanted("first call"):
            # Without metrics, the schedule is the gate's, which may only want profiles.
            timed = schedule if is_timed(group.setting.device) or not metrics else None
            driver.around(partial(_measure_costs, cases, driver, timed))
        for variant, result in cases.remaining() if visit else ():
            with cases.guard(variant.name):
                visit(driver, variant, result)  # type: ignore[misc]
        if cases.wanted("accuracy"):
            # Where time is measured, nothing else runs, so the oracle may have every core.
            _use_threads(thread_count("all") if schedule else group.setting.threads)
            failure = _consult_oracle(cases, driver)
            _use_threads(group.setting.threads)
            _check_accuracy(cases, driver, failure, thorough)
    return list(cases.results.values())


def open_driver(routine: Routine, setting: Setting, seed: int = 0) -> Driver[Routine]:
    """Make the setting's inputs, and return the driver for this kind of routine."""
    if isinstance(routine, FunctionRoutine):
        copied = routine.workload(setting.workload).calling.copies > 1
        return (CopiesDriver if copied else FunctionDriver)(routine, setting, seed)
    if isinstance(routine, OptimizerRoutine):
        return (ConformanceDriver if routine.usage else OptimizerDriver)(routine, setting, seed)
    if isinstance(routine, BenchmarkRoutine):
        return BenchmarkDriver(routine, setting, seed)
    if isinstance(routine, OperationRoutine):
        return OperationDriver(routine, setting, seed)
    if isinstance(routine, FusedRoutine):
        return FusedDriver(routine, setting, seed)
    if isinstance(routine, DerivativeRoutine):
        return DerivativeDriver(routine, setting, seed)
    assert isinstance(routine, SamplerRoutine)
    return SamplerDriver(routine, setting, seed)


def _use_threads(count: int) -> None:
    # Setting even the present count changes how MKL splits its work, and so a script's bits.
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def series_version(routine: Routine, workload: Workload, metric: str) -> str:
    """Return a hash of all that defines a metric. Figures with another hash are a new series.

    It covers the inputs, the options and the method, and for the error also the oracle.
    """
    if isinstance(routine, RecordedRoutine | BenchmarkRoutine):  # No workload makes their inputs.
        return fingerprint(_METHOD_VERSION)
    gradients = getattr(routine, "gradients", ())
    parts = [_METHOD_VERSION, workload.make, workload.options, gradients]
    if workload.scenario.zero_grad == "to_none":
        parts.append("new gradient tensors")
    if metric == "error":
        parts += [routine.oracle, getattr(routine, "judge", None), workload.draws]
        if gradients:  # Their errors depend on the weights that the backward pass starts from.
            parts.append("upstream gradients in eighths")
    return fingerprint(*parts)


class _Cases:
    """The results of a group's cases, while they are being measured."""

    def __init__(
        self, routine: Routine, group: Group, metrics: Collection[str], announce: Any
    ) -> None:
        self._routine, self._announce = routine, announce
        self._card: Accelerator | None = None
        self.metrics = [METRICS[name] for name in metrics]
        self.results = {
            name: Result(group.setting, name, routine.variant(name).role, seed=group.seed)
            for name in group.variants
        }

    def start(self, driver: Driver[Routine]) -> None:
        self.seen = {name: Observations(driver.device) for name in self.results}
        self._card = driver.device if isinstance(driver.device, Accelerator) else None
        self._version = cache(partial(series_version, self._routine, driver.workload))
        for variant, result in self.remaining():
            result.extreme, result.size = driver.workload.extreme or None, driver.workload.size
            with self.guard(variant.name, "import"):
                if reason := variant.why_not_on(driver.device.name):
                    raise Unavailable(reason)
                driver.load(variant)
        if self.metrics and driver.metrics:
            self.metrics = [METRICS[name] for name in driver.metrics]
        self.metrics = [metric for metric in self.metrics if metric.applies(type(driver.device))]

    def wanted(self, phase: str) -> set[str]:
        return {metric.name for metric in self.metrics if metric.phase == phase}

    def remaining(self) -> Iterator[tuple[Variant, Result]]:
        """Yield the variants that have not raised so far, with their results."""
        for name, result in self.results.items():
            if result.measurable:
                yield self._routine.variant(name), result

    def read(self, name: str, phase: str) -> None:
        for metric in (metric for metric in self.metrics if metric.phase == phase):
            if (value := metric.measure(self.seen[name])) is not None:
                version = self._version("error" if metric.name == "error" else "time")
                self.results[name].record(metric.name, value).version = version

    @contextmanager
    def guard(self, variant: str | None, stage: Stage | None = None) -> Iterator[None]:
        """Let an exception in the block end this variant's case, or with None every case."""
        self._announce(variant)
        cause = ""
        try:
            with unlimited_recompilation():  # Each variation of the inputs may need its own graph.
                yield
        except (Exception, SystemExit) as error:
            if _is_no_fault_of_the_case(error):
                raise
            for _, result in self.remaining():
                if variant in (None, result.variant):
                    result.abandon(error, stage)
            cause = explain(error)
        if self._card:
            self._look_at(self._card, variant, cause)

    def _look_at(self, card: Accelerator, variant: str | None, cause: str) -> None:
        """Ask the card whether it has failed.

        It reports late, so this is needed without an exception.
        """
        if fault := card.fault():
            raise DeviceLost(
                f"{variant or 'the workload'} left {card.place} unusable: {cause or fault}"
            )
        if variant is not None:
            mode = {"deterministic": torch.are_deterministic_algorithms_enabled()}
            self.results[variant].card = card.place
            self.results[variant].switches = card.switches() | mode


def _measure_costs(
    cases: _Cases, driver: Driver[Routine], schedule: timing.Schedule | None
) -> None:
    """Measure each variant's first call, memory and counts, and then time all of them in turns."""
    device, timers = driver.device, {}
    counted = cases.wanted("first call") & {"operations", "host_syncs"}

    def clock(run: Callable[[], object]) -> float:
        return timing.time_once(Prepared(run), device)

    def start(variant: Variant, seen: Observations) -> None:
        checked = schedule and cases.wanted("accuracy") and variant.role != "reference"
        call = driver.prepare_checked(variant, clock) if checked else driver.prepare(variant)
        seen.prepared = call
        seen.first_call = call.first() if call.first else timing.time_once(call, device)

    for variant, result in cases.remaining():
        seen = cases.seen[variant.name]
        with cases.guard(variant.name):
            with device.watching_fallbacks() as fallbacks:
                if cases.wanted("retention"):
                    seen.held = memory.held_bytes(partial(start, variant, seen), device)
                else:
                    start(variant, seen)
                assert seen.prepared is not None
                seen.counts = tracing.trace(seen.prepared, device) if counted else None
            result.fallbacks = sorted(fallbacks) or None
            cases.read(variant.name, "retention")
            cases.read(variant.name, "first call")
            if schedule:
                anew = partial(driver.prepare, variant)
                timers[variant.name] = timing.Timer(seen.prepared, device, anew=anew)
                for name, part in driver.passes(variant).items() if driver.workload.size else ():
                    seen.passes[name] = timing.Timer(part, device)
                    timers[f"{variant.name} {name}"] = seen.passes[name]
        seen.prepared = None

    traffic = 0
    with cases.guard(None, "workload"):
        if cases.wanted("first call"):
            options = ", ".join(f"{name}={value!r}" for name, value in driver.options.items())
            inputs = driver.call.summary() | {"options": options}
            for _, result in cases.remaining():
                result.inputs = inputs
        large = storage_bytes(driver.call.inputs) >= bandwidth.smallest_input(device)
        if driver.routine.traffic and large and timers and "bandwidth" in cases.wanted("timing"):
            traffic = driver.routine.traffic(**driver.call.inputs, **driver.options)
            timers[_STREAM] = bandwidth.stream_timer(device)
    if schedule:
        schedule(timers, lambda n: nullcontext() if n == _STREAM else cases.guard(n.split()[0]))
        for variant, _ in cases.remaining():
            seen = cases.seen[variant.name]
            seen.timer, seen.traffic = timers[variant.name], traffic
            seen.stream = None if variant.role == "reference" else timers.get(_STREAM)
            with cases.guard(variant.name):
                cases.read(variant.name, "cold timing")
                seen.timer.conclude()  # It may let go of the inputs.
                cases.read(variant.name, "timing")
            seen.timer, seen.stream, seen.passes = None, None, {}  # The oracle needs their memory.


def _consult_oracle(cases: _Cases, driver: Driver[Routine]) -> Exception | None:
    """Compute the right answer, and return the exception if the oracle raised one."""
    if any(variant.role != "reference" for variant, _ in cases.remaining()):
        with cases.guard(None, "workload"):
            try:
                driver.consult_oracle()
            except Exception as error:
                if _is_no_fault_of_the_case(error) or isinstance(error, Unavailable):
                    raise
                return error
    return None


def _check_accuracy(
    cases: _Cases, driver: Driver[Routine], failure: Exception | None, thorough: bool
) -> None:
    for variant, result in cases.remaining():
        if variant.role == "reference":
            result.reason = "a reference does another job, so it is not compared with the oracle"
            continue
        with cases.guard(variant.name):
            if thorough and driver.device.finds_fallbacks and failure is None:
                # The checks will tell whether it may raise here.
                with driver.device.watching_fallbacks() as fallbacks, suppress(Exception):
                    tracing.trace(driver.prepare(variant), driver.device, runs=1)
                result.fallbacks = sorted(fallbacks) or None
            if failure is None:
                result.inputs = result.inputs or {"elements": driver.call.elements}
                result.judge(driver.checks(variant, thorough=thorough))
                if result.status == "failed" and variant.role == "subject":
                    result.hint = driver.routine.hint() or None
                cases.seen[variant.name].checks = result.checks
                cases.read(variant.name, "accuracy")
            elif driver.may_lie_outside_the_domain(variant):
                result.judge([Check.unchecked("value", f"the oracle raises {explain(failure)}")])
            else:
                driver.exercise(variant)  # Its own exception is a fault, with or without an oracle.
                result.abandon(failure, "oracle")


def _is_no_fault_of_the_case(error: BaseException) -> bool:
    """Tell whether the error is a full disk or gradgauge's own fault. Either ends the command."""
    modules = [str(f.f_globals.get("__name__")) for f, _ in traceback.walk_tb(error.__traceback__)]
    ours = all(
        module.startswith(("gradgauge.", "torch", "numpy", "contextlib")) for module in modules
    )
    comparing = ours and any(module in _COMPARING for module in modules)
    return comparing or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
