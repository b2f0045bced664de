"""How often the gate cries wolf and how often it catches a planted change, beside other tools."""

import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated

import typer

from gradgauge.cases import Filters, select
from gradgauge.declarations.suite import load_suite
from gradgauge.execution.worker import Environment
from gradgauge.gate.comparison import Gate, default_budget, subjects_of
from gradgauge.gate.trees import exported
from gradgauge.sources.source import Source
from studies.planted_changes import ROUTINES, Repository, planted_repository
from studies.rival_gates import asv_continuous_fails, pytest_benchmark_fails

_METRICS = {"1 MB more": "peak_memory", "ten times the error": "error"}
Count = Annotated[int, typer.Option(min=0)]


def gate_fails(repository: Repository, change: str, routine: str) -> bool:
    """What `gradgauge compare` does, less the start of its process. No name means all routines."""
    suite = load_suite(repository.project.suite)
    # One routine runs without its kernels, which each of hundreds of runs would compile anew.
    filters = Filters([routine], ["portable"], quick=True) if routine else Filters(quick=True)
    groups = subjects_of(suite.routines, select(suite.routines, filters))
    cases = sum(len(group.variants) for group in groups)
    environment = Environment(Source(str(suite.folder)), timeout=300)
    gate = Gate(
        repository.project, environment, suite.routines, groups, cases, default_budget(groups)
    )
    with (
        exported(repository.project, repository.commits["base"]) as base,
        exported(repository.project, repository.commits[change]) as head,
    ):
        changes = gate.compare(base, head)
    # A planted change counts as caught only in its own metric.
    sought = _METRICS.get(change, "time" if "slower" in change else None)
    return any(sought in (None, found.metric) for each in changes for found in each.regressions())


def report(
    title: str, runs: int, fails: Callable[[str], bool], routines: tuple[str, ...] = ROUTINES
) -> None:
    failed, seconds = 0, []
    for routine in itertools.islice(itertools.cycle(routines), runs):
        start = time.monotonic()
        failed += fails(routine)
        seconds.append(time.monotonic() - start)
    if runs:
        print(
            f"{title:48} failed {failed:3} of {runs:3}; "
            f"median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s",
            flush=True,
        )


def _spin() -> None:
    while True:
        pass


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    processes = [multiprocessing.Process(target=_spin, daemon=True) for _ in range(count)]
    for process in processes:
        process.start()
    try:
        yield
    finally:
        for process in processes:
            process.kill()


def main(
    busy: Annotated[list[int], typer.Option(help="Busy processes; repeatable.")] = [0, 2],  # noqa: B006
    unchanged: Count = 200,
    whole: Count = 10,
    slower: Count = 100,
    slightly_slower: Count = 40,
    larger: Count = 10,
    rivals: Count = 10,
) -> None:
    """Each count is a number of runs, of one routine unless `whole`."""
    counts = {
        "unchanged": unchanged,
        "5% slower": slower,
        "3% slower": slightly_slower,
        "2% slower": slightly_slower,
    }
    with planted_repository() as repository:
        for count in busy:
            print(f"Beside {count} busy processes", flush=True)
            with busy_processes(count):
                for change, runs in counts.items():
                    report(f"gradgauge, {change}", runs, partial(gate_fails, repository, change))
                for change in ("unchanged", "5% slower"):
                    every_routine = partial(gate_fails, repository, change)
                    report(f"gradgauge, whole gate, {change}", whole, every_routine, ("",))
                for change in ("1 MB more", "ten times the error"):
                    report(
                        f"gradgauge, {change}",
                        larger,
                        partial(gate_fails, repository, change),
                        ("conjugate_gradient",),
                    )
                for name, fails in (
                    ("asv continuous", asv_continuous_fails),
                    ("pytest-benchmark", pytest_benchmark_fails),
                ):
                    for change in ("unchanged", "5% slower"):
                        report(f"{name}, {change}", rivals, partial(fails, repository, change))


if __name__ == "__main__":
    typer.run(main)
