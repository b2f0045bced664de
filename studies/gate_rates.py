"""How often the gate cries wolf and how often it catches a planted change, beside other tools."""

import itertools
import multiprocessing
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from gradgauge.cases import Filters, select
from gradgauge.declarations.suite import load_suite
from gradgauge.declarations.thresholds import Thresholds
from gradgauge.execution.tree import Tree
from gradgauge.execution.worker import Environment
from gradgauge.gate.changes import why_not_compared
from gradgauge.gate.comparison import Gate, default_budget
from gradgauge.gate.trees import exported
from gradgauge.source import Source
from studies.planted_changes import ROUTINES, Repository, planted_repository
from studies.rival_gates import asv_continuous_fails, pytest_benchmark_fails

_SUBJECTS = list(itertools.product(ROUTINES, ("fused", "portable")))
_THRESHOLDS = {"2% slower": 0.01}
Count = Annotated[int, typer.Option(min=0)]


def gate_status(
    repository: Repository, trees: Mapping[str, Tree], change: str, routine: str, variant: str
) -> int:
    """The exit status of `gradgauge compare` on one subject.

    It leaves out the further cases for accuracy, which repeat exactly. All runs share the trees,
    so that each kernel is compiled once.
    """
    routines = load_suite(repository.project.suite).routines
    groups = select(routines, Filters([routine], [variant], quick=True))
    thresholds = Thresholds(time=_THRESHOLDS.get(change, Thresholds.time))
    project = replace(repository.project, thresholds=thresholds)
    environment = Environment(Source(str(project.suite)), timeout=300)
    gate = Gate(project, environment, routines, groups, len(groups), default_budget(groups))
    changes = gate.compare(trees["base"], trees[change])
    # A planted change counts as caught only in its own metric.
    metrics = {found.metric for each in changes for found in each.regressions()}
    if metrics & {"time"} if "slower" in change else metrics:
        return 1
    return 2 if why_not_compared(changes) else 0


def report(title: str, runs: int, status: Callable[[str, str], int]) -> None:
    counts, seconds = Counter[tuple[str, int]](), []
    for routine, variant in itertools.islice(itertools.cycle(_SUBJECTS), runs):
        start = time.monotonic()
        counts[variant, status(routine, variant)] += 1
        seconds.append(time.monotonic() - start)
    if runs:
        found = ", ".join(
            f"{name} exits {n}: {count}" for (name, n), count in sorted(counts.items())
        )
        times = f"median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s"
        print(f"{title:32} {runs} runs; {found}; {times}", flush=True)


def _rival(
    fails: Callable[[Repository, str, str], bool],
    repository: Repository,
    change: str,
    routine: str,
    variant: str,
) -> int:
    return fails(repository, change, routine)  # They take the portable subject.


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
    slower: Count = 100,
    slightly_slower: Count = 100,
    rivals: Count = 0,
) -> None:
    """Each count is a number of runs. `slower` is by 3%, and `slightly_slower` by 2%."""
    counts = {"unchanged": unchanged, "3% slower": slower, "2% slower": slightly_slower}
    others = {"asv continuous": asv_continuous_fails, "pytest-benchmark": pytest_benchmark_fails}
    with planted_repository() as repository, ExitStack() as stack:
        trees = {
            change: stack.enter_context(exported(repository.project, commit))
            for change, commit in repository.commits.items()
        }
        for count in busy:
            print(f"Beside {count} busy processes", flush=True)
            with busy_processes(count):
                for change, runs in counts.items():
                    report(change, runs, partial(gate_status, repository, trees, change))
                for (name, fails), change in itertools.product(others.items(), list(counts)[:2]):
                    report(f"{name}, {change}", rivals, partial(_rival, fails, repository, change))


if __name__ == "__main__":
    typer.run(main)
