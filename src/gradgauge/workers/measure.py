"""The tasks of `gradgauge run` and `gradgauge verify`, on every variant in a group."""

from functools import cache, partial

from gradgauge.declarations.routine import Routine
from gradgauge.measurements import memory, timing
from gradgauge.measurements.kinds import open_trial, series_version
from gradgauge.measurements.trial import Call, Trial
from gradgauge.results.records import CaseResult
from gradgauge.results.specimen import Specimen
from gradgauge.workers.job import Job


def measure(job: Job, budget: timing.Budget) -> None:
    with job.shared():
        trial = open_trial(job.routine, job.setting)
        for variant, result in job.remaining():
            with job.blaming(variant.name):
                measure_first_call_and_memory(trial.prepare(variant), trial.device, result)
        check_accuracy(job, trial)
        timers = {}
        for variant, _ in job.remaining():
            with job.blaming(variant.name):
                timers[variant.name] = timing.Timer(trial.prepare(variant), trial.device)
        del trial  # Every variant's tensors are alive at once now, so free the originals.
        timing.sample_in_turns(timers, budget, job.blaming)

        for variant, result in job.remaining():
            _record_time(timers[variant.name], result)
        _stamp_versions(job)


def verify(job: Job, seed: int) -> None:
    with job.shared():
        check_accuracy(job, open_trial(job.routine, job.setting, seed), thorough=True)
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
            result.judge((trial.check_thoroughly if thorough else trial.check)(variant))
    trial.forget_oracle()


def measure_first_call_and_memory(call: Call, device: str, result: CaseResult) -> None:
    result.record("first_call_time", timing.time_once(call, device))
    result.record("peak_memory", memory.peak_bytes(call, device))
    if call.state is not None:
        result.record("state_memory", memory.state_bytes(call.state()))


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
