"""Routines for the benchmarks that a project has. Declaring them imports none of its code."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module

from gradgauge.core.call import Call
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.variant import Variant
from gradgauge.declarations.workload import NO_DTYPE, Workload
from gradgauge.subjects.benchmark.for_asv import AsvRunner
from gradgauge.subjects.benchmark.runner import Entry, Runner, RunnerName, Suites

_FOR_PYTEST = "gradgauge.subjects.benchmark.for_pytest"  # Only some projects have pytest.


@dataclass(frozen=True)
class _Parameters(Workload):
    """One combination of a benchmark's parameters. Its name may be any text."""

    def __post_init__(self) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class BenchmarkRoutine(Routine):
    """A benchmark of asv's or a test of pytest-benchmark's. It makes its own inputs."""

    entry: Entry
    suites: Suites

    def __post_init__(self) -> None:
        pass  # Its name may be any text.

    @cached_property
    def hard_workloads(self) -> list[Workload]:
        return []

    @property
    def needs_a_fresh_worker(self) -> bool:
        return self.entry["fresh_worker"]


def declare_benchmarks(suites: Suites) -> Iterator[BenchmarkRoutine]:
    for entry in suites["entries"]:
        yield BenchmarkRoutine(
            name=entry["name"],
            oracle=Call,
            variants=[Variant(entry["runner"], Call, role="subject")],
            workloads=[_Parameters(x, lambda _: Call(), dtypes=NO_DTYPE) for x in entry["cases"]],
            entry=entry,
            suites=suites,
        )


def runner(name: RunnerName, suites: Suites) -> Runner:
    if name == "asv":
        return AsvRunner(suites)
    made: Runner = import_module(_FOR_PYTEST).PytestRunner(suites)
    return made


def tear_down_fixtures() -> None:
    if module := sys.modules.get(_FOR_PYTEST):
        module.close()
