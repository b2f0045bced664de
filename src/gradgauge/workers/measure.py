"""The tasks of `gradgauge run` and `gradgauge verify`, on every variant in a group."""

import statistics
from contextlib import nullcontext, suppress
from functools import cache, partial

from gradgauge.declarations.routine import Routine
from gradgauge.devices import Device
from gradgauge.measurements import bandwidth, memory, timing, tracing
from gradgauge.measurements.kinds import open_trial, series_version
from gradgauge.measurements.trial import Call, Trial
from gradgauge.results.records import CaseResult
from gradgauge.results.specimen import Specimen
from gradgauge.workers.job import Job

_STREAM = "streaming memory"  # No variant can have this name.


def measure(job: Job, budget: timing.Budget) -> None:
    with job.shared():
        trial = open_trial(job.routine, job.setting)
        for variant, result in job.remaining():
            with job.blaming(variant.name):
                measure_footprint(trial.prepare(variant), trial.device, result)
        check_accuracy(job, trial)

        inputs, timers = trial.describe_inputs(), {}
        for variant, result in job.remaining():
            result.inputs = inputs
            if trial.device.timed:
                with job.blaming(variant.name):
                    timers[variant.name] = timing.Timer(trial.prepare(variant), trial.device)
        traffic, device = _traffic(job.routine, trial) if timers else 0, trial.device
        del trial  # Every variant's tensors are alive at once now, so free the originals.
        if traffic:
            timers[_STREAM] = bandwidth.stream_timer(device)
        timing.sample_in_turns(
            timers, budget, lambda name: nullcontext() if name == _STREAM else job.blaming(name)
        )
        for variant, result in job.remaining() if timers else ():
            _record_time(timers[variant.name], result)
            if _STREAM in timers and variant.role != "reference":
                limit = bandwidth.STREAMED_BYTES / statistics.median(timers[_STREAM].samples)
                result.record("bandwidth", limit)
                result.record("bandwidth_share", traffic / result.metrics["time"].value / limit)
        _stamp_versions(job)


def verify(job: Job, seed: int) -> None:
    with job.shared():
        trial = open_trial(job.routine, job.setting, seed)
        for variant, result in job.remaining() if trial.device.finds_fallbacks else ():
            job.announce(variant.name)
            # The checks will tell whether it may raise here.
            with trial.device.watching_fallbacks() as fallbacks, suppress(Exception):
                tracing.trace(trial.prepare(variant).run, trial.device, runs=1)
            result.fallbacks = sorted(fallbacks) or None
        check_accuracy(job, trial, thorough=True)
        _stamp_versions(job)


def replay(job: Job, specimen: Specimen, path: str) -> None:
    job.routine = specimen.added_to(job.routine)
    verify(job, seed=0)
    for result in job.results.values():
        result.specimen = path


def check_accuracy(job: Job, trial: Trial[Routine], *, thorough: bool = False) -> None:
    checked = [pair for pair in job.remaining() if pair[0].role != "reference"]
    if checked:
        job.back_to_shared_work()
        trial.consult_oracle()
    for variant, result in checked:
        with job.blaming(variant.name):
            result.judge(trial.verdict(variant, thorough=thorough))
    trial.forget_oracle()


def measure_footprint(call: Call, device: Device, result: CaseResult) -> None:
    """Of a fresh call: its first time and its memory, and off the CPU what it dispatches."""
    with device.watching_fallbacks() as fallbacks:
        first_time = timing.time_once(call, device)
        counts = None if device.name == "cpu" else tracing.trace(call.run, device)
    if counts is not None:
        result.record("operations", counts.operations)
        result.record("host_syncs", counts.host_syncs)
        result.fallbacks = sorted(fallbacks) or None
    if device.timed:
        result.record("first_call_time", first_time)
        result.record("peak_memory", memory.peak_bytes(call, device))
    if call.state is not None:
        result.record("state_memory", memory.state_bytes(call.state()))


def _traffic(routine: Routine, trial: Trial[Routine]) -> int:
    if routine.traffic is None or memory.state_bytes(trial.inputs) < bandwidth.SMALLEST_INPUT:
        return 0
    return routine.traffic(**trial.inputs, **trial.options)


def _stamp_versions(job: Job) -> None:
    workload = job.routine.workload(job.setting.workload)
    version = cache(partial(series_version, job.routine, workload))
    for result in job.results.values():
        for name, metric in result.metrics.items():
            metric.version = version(name)


def _record_time(timer: timing.Timer, result: CaseResult) -> None:
    median, low, high = timing.median_interval(timer.samples)
    metric = result.record("time", median)
    metric.low, metric.high = low, high
    metric.samples, metric.calls_per_sample = timer.samples, timer.calls
