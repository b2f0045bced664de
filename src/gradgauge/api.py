"""For notebooks and tests. These run in the calling process, so a crash is not contained."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradgauge.adhoc.contest import Contest, Target
from gradgauge.adhoc.functions import declare_function, examine_function
from gradgauge.adhoc.optimizers import declare_optimizer, examine_optimizer
from gradgauge.adhoc.tensor_files import read_tensors
from gradgauge.cases import Filters, select
from gradgauge.declarations.project import Project
from gradgauge.declarations.routine import FunctionRoutine, OptimizerRoutine, Routine
from gradgauge.declarations.suite import Suite
from gradgauge.devices import open_device
from gradgauge.errors import UsageError
from gradgauge.measurements import timing
from gradgauge.reports.findings import findings
from gradgauge.results.records import CaseResult
from gradgauge.results.rows import rows_of, to_table
from gradgauge.results.store import Run
from gradgauge.workers import measure as tasks
from gradgauge.workers.job import Job, Task

if TYPE_CHECKING:
    import pandas as pd

Names = str | Sequence[str]


def optimizer_routine(
    optimizer: Target, *, against: Target | None = None, options: Mapping[str, Any] | None = None
) -> OptimizerRoutine:
    """What `--optimizer` and `--against` declare."""
    contest = Contest(optimizer, against, options or {})
    with _torch_state_kept():
        return declare_optimizer(contest, examine_optimizer(contest))


def function_routine(
    function: Target,
    inputs: Mapping[str, Tensor] | str | os.PathLike[str],
    *,
    against: Target | None = None,
    options: Mapping[str, Any] | None = None,
) -> FunctionRoutine:
    """What `--function`, `--against` and `--inputs` declare."""
    contest = Contest(function, against, options or {})
    if isinstance(inputs, Mapping):
        tensors = {name: tensor.detach().cpu() for name, tensor in inputs.items()}
    else:
        tensors = read_tensors(Path(inputs))
    with _torch_state_kept():
        return declare_function(contest, examine_function(contest, tensors), tensors)


def measure(
    routine: Routine,
    *,
    quick: bool = True,
    variant: Names = (),
    workload: Names = (),
    dtype: Names = (),
    device: Names = (),
    threads: int | Names = (),
) -> "pd.DataFrame":
    """`gradgauge run` on one routine, as the table that `load` gives."""
    from gradgauge.results.environment import describe_environment  # asv's side does without it.

    counts = _listed(str(threads) if isinstance(threads, int) else threads)
    filters = Filters(
        (), _listed(variant), _listed(workload), _listed(dtype), _listed(device), counts, quick
    )
    budget = timing.QUICK if quick else timing.FULL
    results = _results(routine, filters, lambda job: tasks.measure(job, budget))
    described = {name: open_device(name).description() for name in filters.devices}
    run = Run(describe_environment(Project(Path(), Path.cwd()), described), results, complete=True)
    return to_table(rows_of(run))


def assert_accurate(
    routine: Routine,
    *,
    variant: Names = (),
    workload: Names = (),
    dtype: Names = (),
    device: Names = (),
    seed: int = 0,
) -> None:
    """`gradgauge verify` on one routine's subjects. Raises an AssertionError with its findings."""
    __tracebackhide__ = True
    subjects = _listed(variant) or [
        each.name for each in routine.variants if each.role == "subject"
    ]
    filters = Filters((), subjects, _listed(workload), _listed(dtype), _listed(device), hard=True)
    results = _results(routine, filters, lambda job: tasks.verify(job, seed))
    if all(result.status == "unavailable" for result in results):
        raise UsageError(f"no case could be measured: {results[0].reason}")
    lines = []
    for finding in findings(results):
        case = finding.example.setting
        arguments = {
            "variant": finding.example.variant,
            "workload": case.workload,
            "dtype": case.dtype,
        }
        replay = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        replay += f", device={case.device!r}" * (case.device != "cpu") + f", seed={seed}" * bool(
            seed
        )
        lines += [finding.heading, *finding.details(), f"  replay: assert_accurate(..., {replay})"]
    if lines:
        raise AssertionError("\n".join(lines))


def _listed(names: Names) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _results(routine: Routine, filters: Filters, task: Task) -> list[CaseResult]:
    for name in filters.devices:
        open_device(name)
    jobs = [
        Job(routine, group) for group in select(Suite(Path(), {routine.name: routine}), filters)
    ]
    with _torch_state_kept():
        for job in jobs:
            task(job)
    return [result for job in jobs for result in job.results.values()]


@contextmanager
def _torch_state_kept() -> Iterator[None]:
    threads, random_state = torch.get_num_threads(), torch.get_rng_state()
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_rng_state(random_state)
