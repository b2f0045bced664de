"""A worker's part in comparing the results of two versions.

The head's worker saves its inputs and results in files. The base's worker runs on the same inputs,
and judges the difference.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gradgauge import engine
from gradgauge.cases import Group
from gradgauge.core.call import Call
from gradgauge.declarations.fingerprint import fingerprint
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.variant import Variant
from gradgauge.numerics.checks import Check
from gradgauge.results.records import Result
from gradgauge.results.watching import INSTALLED, PACKAGE
from gradgauge.subjects import versions
from gradgauge.subjects.benchmark.driver import BenchmarkDriver
from gradgauge.subjects.driver import Driver
from gradgauge.subjects.fixes import without_the_fix


def record_digest(driver: Driver[Routine], variant: Variant, result: Result) -> None:
    """Store a digest of the variant's outputs in its result."""
    with suppress(Exception):  # The checks will tell whether it may raise here.
        result.outputs = versions.digest(driver.outputs(variant))


def record_digest_and_state(driver: Driver[Routine], variant: Variant, result: Result) -> None:
    """Store the digest, and the size of an optimizer's state, which an option may change."""
    record_digest(driver, variant, result)
    if result.outputs and driver.state_per_weight is not None:
        result.record("state_per_weight", driver.state_per_weight)


def record_digest_and_files(driver: Driver[Routine], variant: Variant, result: Result) -> None:
    """Store the digest, and the names of the files whose code computed the outputs."""
    if isinstance(driver, BenchmarkDriver):  # It has no outputs, and may be slow to run again.
        result.executed = sorted({*_imported_files()})
        return
    with _watching() as files:
        record_digest(driver, variant, result)
    result.executed = sorted(files | set(_files_behind(variant)))


RECORDS = {"digest and state": record_digest_and_state, "digest and files": record_digest_and_files}


def save(folder: Path, routine: Routine, group: Group, **how: Any) -> list[Result]:
    """Save the group's inputs and each variant's outputs in `folder`, for `compare` to read."""

    def visit(driver: Driver[Routine], variant: Variant, result: Result) -> None:
        torch.save(versions.compute(driver, variant), _file(folder, group, variant.name))
        if not (file := _file(folder, group)).exists():
            parts = [dict(part) for part in vars(driver.call).values()]
            torch.save([parts, _options(routine, group)], file)

    return engine.evaluate(routine, group, (), visit=visit, **how)


def compare(
    folder: Path, limits: dict[str, list[Any]], routine: Routine, group: Group, **how: Any
) -> list[Result]:
    """Compare with the other version's outputs, on the inputs that it had.

    Each result's first check is of the whole difference. If that fails, a second check is of the
    part that a fix in the same commit would not explain.
    """
    parts, options = _load(_file(folder, group))
    alike = options == _options(routine, group)
    workload = replace(routine.workload(group.setting.workload), make=lambda _: Call(*parts))

    def visit(driver: Driver[Routine], variant: Variant, result: Result) -> None:
        if not alike:
            result.judge([Check.unchecked("results", "the two versions get different options")])
            return
        head = _load(_file(folder, group, variant.name))
        threshold, own_errors, room = limits[case_name(group, variant.name)]
        base = versions.Base(driver, variant, head.exact, threshold, own_errors)
        checks = [base.difference(head)]
        if not checks[0].passed:
            checks.append(base.difference(without_the_fix(base, head, room)))
        result.judge(checks)

    on_theirs = replace(routine, workloads=[workload], hard=())
    return engine.evaluate(on_theirs, group, (), visit=visit, **how)


def case_name(group: Group, variant: str) -> str:
    return f"{group.setting} {variant}"


def _file(folder: Path, group: Group, variant: str = "") -> Path:
    return folder / f"{fingerprint(case_name(group, variant))}.pt"


def _load(file: Path) -> Any:
    return torch.load(file, weights_only=False)  # The other worker has just written it.


def _options(routine: Routine, group: Group) -> str:
    """The options of an optimizer's hard inputs come from its signature, which may change."""
    workload = routine.workload(group.setting.workload)
    return repr(workload.scenario) + repr(workload.options) * workload.generated


@contextmanager
def _watching() -> Iterator[set[str]]:
    files, usual = set[str](), sys.getprofile()
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    try:
        yield files
    finally:
        sys.setprofile(usual)


def _imported_files() -> Iterator[str]:
    """Yield the file of each module, and for an installed one the name of its package."""
    for name, module in list(sys.modules.items()):
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            package = name.partition(".")[0]
            if package not in sys.stdlib_module_names:
                yield PACKAGE + package if file.startswith(INSTALLED) else file


def _files_behind(variant: Variant) -> Iterator[str]:
    """Yield the files that define a variant, since compiled or inherited code runs none of them."""
    target: Callable[..., Any] = variant.resolved()
    while isinstance(target, partial):
        target = target.func
    parts: list[object] = [target]
    if isinstance(variant.target, str):
        parts.append(sys.modules[variant.target.partition(":")[0]])
    if variant.needs:
        parts.append(sys.modules[variant.needs])
    if inspect.isfunction(target):
        names = inspect.getclosurevars(target)
        used = (*names.globals.values(), *names.nonlocals.values())
        parts += [part for part in used if not inspect.isfunction(part)]
    modules = (inspect.getmodule(part) for part in parts)
    return (file for module in modules if (file := getattr(module, "__file__", None)))
