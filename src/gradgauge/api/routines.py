"""Declaring, measuring and checking routines from Python."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradgauge.cases import Filters, select
from gradgauge.core.errors import UsageError
from gradgauge.core.seeds import random_state_kept
from gradgauge.core.tensor_files import as_inputs, read_inputs
from gradgauge.declarations.project import Project, find_project
from gradgauge.declarations.routine import FunctionRoutine, OptimizerRoutine, Routine
from gradgauge.devices import Device, open_device
from gradgauge.engine import evaluate
from gradgauge.metrics import timing
from gradgauge.metrics.definitions import ACCURACY, USUAL
from gradgauge.results import known, store
from gradgauge.results.records import Result, why_not_vouched
from gradgauge.results.store import Run
from gradgauge.results.tables import Tables
from gradgauge.subjects.driver import SKIPPED
from gradgauge.subjects.function import kernelbench
from gradgauge.subjects.function.declaring import declare_function
from gradgauge.subjects.function.examining import examine_function
from gradgauge.subjects.function.subject import Function
from gradgauge.subjects.optimizer.declaring import declare_optimizer
from gradgauge.subjects.targets import Target, Targets

if TYPE_CHECKING:
    import pandas as pd

Names = str | Sequence[str]


def optimizer_routine(
    optimizer: Target,
    *,
    against: Target | None = None,
    options: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    skip: Names = (),
) -> OptimizerRoutine:
    """Declare a routine for any optimizer, as `--optimizer` does.

    The optimizer is not imported or run until one of the routine's cases is.

    Args:
        optimizer: The class under test, a function that takes a `model` and returns the optimizer,
            or "module:name" of either.
        against: A trusted one. Its float64 run gives the right answer. Without one, a wrong
            formula passes, and only the rounding and the behaviour of `optimizer` are checked.
        options: Keyword arguments for both. Other values are tried for all the remaining ones.
        tolerance: The error that is allowed, as a share of the distance travelled.
        skip: Names of checks or workloads to leave out, such as "gradients".

    Returns:
        A routine for `assert_accurate` and `measure`, or for a suite.

    >>> options = {"weight_decay": 0}
    >>> optimizer_routine(torch.optim.AdamW, against=torch.optim.Adam, options=options).name
    'AdamW'
    """
    targets = Targets(optimizer, against, options or {}, tolerance=tolerance)
    return replace(declare_optimizer(targets, {}), skip=tuple(_listed(skip)))


def function_routine(
    function: Target | Sequence[Target],
    inputs: Mapping[str, Any] | Sequence[Any] | Tensor | Target | os.PathLike[str] | None = None,
    *,
    against: Target | None = None,
    options: Mapping[str, Any] | None = None,
    valid: Target | None = None,
    sweep: Mapping[str, Sequence[int]] | None = None,
    tolerance: float | None = None,
    skip: Names = (),
) -> FunctionRoutine:
    """Declare a routine for any function or module, as `--function` does.

    Hard values, shapes, options, memory layouts and ways of calling are derived from one example.

    Args:
        function: The function or `nn.Module` under test, "module:name", or the path of a file in
            KernelBench's form. A list gives several implementations.
        inputs: Its arguments by name or in order, the path of a file that holds them, or a function
            that takes sizes by name and returns them. If any tensor is marked `requires_grad`, only
            the marked ones are differentiated. A KernelBench problem brings its own.
        against: A trusted function. Its float64 run gives the right answer. Without one, only the
            rounding of `function` is checked.
        options: Keyword arguments for both.
        valid: Takes any of the inputs and options by name, and tells whether they make sense.
        sweep: The name of one size and its values, which `measure` then takes.
        tolerance: The error that is allowed, as a share of each result's norm. By default, it is
            what rounding explains.
        skip: Names of checks or workloads to leave out, such as "second derivative".

    Returns:
        A routine for `assert_accurate` and `measure`, or for a suite.

    >>> silu = torch.nn.functional.silu
    >>> function_routine(lambda x: x * x.sigmoid(), {"x": torch.randn(8)}, against=silu).gradients
    ('x',)
    """
    several = [function] if isinstance(function, str) or callable(function) else function
    if not several or len(sweep or "1") != 1:
        raise UsageError("give at least one function, and sweep over one size at most")
    if isinstance(inputs, os.PathLike) and kernelbench.names_code(inputs):
        inputs = str(inputs)
    (first, *others), against, given = kernelbench.completed(several, against, inputs)
    if isinstance(given, str | os.PathLike) and not kernelbench.names_code(given):
        given = read_inputs(Path(given))
    elif not (isinstance(given, str) or callable(given)):
        given = as_inputs(given, "`inputs`")
    targets = Targets(first, against, options or {}, tolerance=tolerance, others=others)
    with _torch_state_kept():
        usage = examine_function(Function(targets, given, valid), *(sweep or {}).items())
    routine = declare_function(Function(targets, given, valid, usage))
    return replace(routine, skip=tuple(_listed(skip)))


def measure(
    routine: Routine,
    *,
    quick: bool = True,
    variant: Names = (),
    workload: Names = (),
    dtype: Names = (),
    device: Names = (),
    threads: int | Names = (),
    out: str | os.PathLike[str] | None = None,
) -> "pd.DataFrame":
    """Measure the time, memory and error of a routine, as `gradgauge run` does.

    Args:
        routine: What to measure.
        quick: Take only the small workloads, and sample for a quarter as long.
        variant: Names or patterns to choose by. By default, all are taken.
        workload: The same, for workloads.
        dtype: Dtypes to use in place of the declared ones.
        device: Devices to use in place of the CPU.
        threads: Thread counts to use in place of the declared ones.
        out: A folder for the report, which for a sweep has its table and its chart.

    Returns:
        The table that `load` gives, with a row for each metric of each case.

    >>> table = measure(function_routine(torch.tanh, {"input": torch.randn(64, 100)}))
    >>> table.query("metric == 'time'").unit.item()
    's'
    """
    from gradgauge.results.environment import describe_environment  # asv's side does without it.

    counts = _listed(str(threads) if isinstance(threads, int) else threads)
    filters = Filters(
        (), _listed(variant), _listed(workload), _listed(dtype), _listed(device), counts, quick
    )
    results = _results(routine, filters, USUAL, schedule=timing.QUICK if quick else timing.FULL)
    described = {name: open_device(name).description() for name in filters.devices}
    run = Run(describe_environment(Project(Path(), Path.cwd()), described), results, complete=True)
    if out is not None:
        from gradgauge.reports.files import write_report
        from gradgauge.results.folder import RUN_FILES, RunFolder, claimed

        with claimed(Path(out), RUN_FILES, store.FORMAT, store.FORMAT_VERSION):
            RunFolder(Path(out), run).save()
            write_report(run, Tables.of_run(run), Path(out), why_not_vouched(results))
    return Tables.of_run(run).public()


def assert_accurate(
    routine: Routine,
    *,
    variant: Names = (),
    workload: Names = (),
    dtype: Names = (),
    device: Names = (),
    seed: int = 0,
    quick: bool = False,
    skip: Names = (),
) -> list[str]:
    """Check the accuracy of a routine's subjects, as `gradgauge verify` does. Use it in a test.

    A case that could not be checked gives a warning, and so does a failure that the nearest
    pyproject.toml lists as known.

    Args:
        routine: What to check.
        variant: Names or patterns to choose by. By default, the subjects are taken.
        workload: The same, for workloads. By default, all the hard inputs.
        dtype: Dtypes to check. By default, the routine's usual ones.
        device: Devices to use in place of the CPU.
        seed: The seed of the inputs.
        quick: Take one dtype, and leave out long axes, long runs and pairs of options.
        skip: Names of checks or workloads to leave out.

    Returns:
        How sharp the pass was: for each quantity, a line with the faults that would have failed.
        A last line says what was assumed of a function's inputs, and what was never varied.

    Raises:
        AssertionError: A variant is wrong. The message lists each cause.
        UsageError: A variant has no case that could be checked, or the oracle raised.

    >>> x, silu = torch.randn(8, 50), torch.nn.functional.silu
    >>> routine = function_routine(lambda x: x * x.sigmoid(), {"x": x}, against=silu)
    >>> assert_accurate(routine)[0]  # doctest: +ELLIPSIS
    '..., float32, value: a gain of ...% or one element ...% off would have failed'
    """
    from gradgauge.reports import findings  # asv's side does without pandas.

    __tracebackhide__ = True
    routine = replace(routine, skip=(*routine.skip, *_listed(skip)))
    filters = Filters(
        (), _listed(variant), _listed(workload), _listed(dtype), _listed(device), (), quick, True
    )
    subjects = [each for each in routine.variants if each.role == "subject"]
    able = [each for each in subjects if not all(map(each.why_not_on, filters.devices or ["cpu"]))]
    filters = replace(
        filters, variants=filters.variants or [each.name for each in able or subjects]
    )
    results = _results(routine, filters, ACCURACY, seed=seed, thorough=True)
    # A peer that was chosen by name must pass too.
    results = [replace(result, role="subject") for result in results]
    known.excuse(results, entries := find_project().known_failures)
    tables = Tables.of_run(Run({}, results))
    if any(result.fails_the_run for result in results):
        lines = []
        for finding in findings.findings(tables, tables.cases):
            case = finding.example
            keys = ["variant", "workload", "dtype"]
            keys += ["device"] * bool(device) + ["seed"] * bool(seed)
            replay = ", ".join(f"{name}={getattr(case, name)!r}" for name in keys)
            details = (*finding.details(), f"replay: assert_accurate(..., {replay})")
            if (
                finding.needs_extreme_values
                and (title := f"Failed {findings.EXTREME}:") not in lines
            ):
                lines.append(title)
            lines += [finding.heading, *(f"  {line}" for line in details)]
        raise AssertionError("\n".join([*lines, routine.note]).strip())
    if doubt := why_not_vouched(results):
        raise UsageError(doubt)
    checks, metrics = tables.checks, tables.metrics
    remarked = checks.case_id[(checks.remark != "") | (checks.why_unchecked == SKIPPED)]
    notable = metrics[metrics.case_id.isin(remarked) | (metrics.status != "ok")]
    for line in (*findings.omissions(tables.where(notable)), *known.now_passing(results, entries)):
        warnings.warn(line, stacklevel=2)
    return [line for _, line in findings.sharpness(tables)] + [routine.note] * bool(routine.note)


def _listed(given: Names) -> Sequence[str]:
    return [given] if isinstance(given, str) else given


def _results(
    routine: Routine, filters: Filters, metrics: Any, seed: int = 0, **how: Any
) -> list[Result]:
    used = [open_device(name) for name in filters.devices]
    groups = [replace(group, seed=seed) for group in select({routine.name: routine}, filters)]
    with _torch_state_kept(*used):
        return [result for group in groups for result in evaluate(routine, group, metrics, **how)]


@contextmanager
def _torch_state_kept(*devices: Device) -> Iterator[None]:
    threads = torch.get_num_threads()
    states = {device: device.random_state() for device in devices}
    try:
        with random_state_kept(), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        for device, state in states.items():
            if not device.fault():
                device.set_random_state(state)
