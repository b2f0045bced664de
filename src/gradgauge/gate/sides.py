"""One side of a comparison: a version of the code, and the suite that declares its subjects."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

from gradgauge.cases import Filters, Group, Setting
from gradgauge.core.errors import NOT_DECLARED, Unavailable
from gradgauge.core.files import digest
from gradgauge.declarations.routine import Routine
from gradgauge.execution.pool import Pool
from gradgauge.execution.worker import Environment, WorkerLost
from gradgauge.results.records import Result
from gradgauge.subjects.benchmark.declaring import BenchmarkRoutine

Subject = tuple[str, str]  # The names of its routine and its variant.
Case = tuple[Setting, str]


class Side:
    """Runs requests in workers that import one version of the code.

    A side uses the working tree's suite where it can. It falls back on its version's own suite for
    a subject that was renamed, or if the working tree's suite imports something that it lacks.
    A group that is no longer `wanted` gets no results.
    """

    def __init__(
        self,
        environment: Environment,
        routines: Mapping[str, Routine],
        filters: Filters,
        wanted: Callable[[Group], bool],
    ) -> None:
        assert environment.tree is not None
        self.tree, self._routines, self._wanted = environment.tree, routines, wanted
        self.usual = with_usual_suites(environment)
        source, usual, own = environment.source, None, None
        self._own = with_own_suites(environment) or self.usual
        self._own = replace(
            self._own, source=replace(self._own.source, suite=self.tree.suite or "")
        )
        if source.suite and not (source.optimizer or source.function):
            usual = own = _subjects(environment, filters)
            if self.tree.commit and not _are_alike(source.suite, self.tree.suite):
                own = _subjects(self._own, filters) if self.tree.suite else None
        self._reached, self._declared = usual, own
        self._own_benchmarks: set[Case] = set()

    @property
    def declared(self) -> dict[Subject, Setting | None] | None:
        """The subjects of this version's own suite, each with a case if the filters choose one."""
        if self._declared is None:
            return None
        return {
            key: each["case"] and Setting(**each["case"]) for key, each in self._declared.items()
        }

    def is_a_benchmark(self, case: Case) -> bool:
        return isinstance(self._routines.get(case[0].routine), BenchmarkRoutine)

    def uses_its_own_suite(self, case: Case) -> bool:
        if self.is_a_benchmark(case):
            return case in self._own_benchmarks
        subject = case[0].routine, case[1]
        return _exists(self._declared, subject) and not _exists(self._reached, subject)

    def environment(self, case: Case) -> Environment:
        return self._environment(self.uses_its_own_suite(case), self.is_a_benchmark(case))

    def _environment(self, own: bool, benchmarks: bool) -> Environment:
        """A worker loads only one kind of suite, so that a fault in one spares the other."""
        chosen = self._own if own else self.usual
        left_out: dict[str, Any] = {"suite": ""} if benchmarks else {"existing": None}
        return replace(chosen, source=replace(chosen.source, **left_out))

    def retry_with_its_own_suite(
        self, found: dict[Case, Result], request: Mapping[str, Any]
    ) -> None:
        """Replace the results of the benchmarks that fail here with those of this version's own.

        A benchmark declares nothing, so only running it shows whether it fits a version.
        """
        failed = [
            case
            for case, result in found.items()
            if self.is_a_benchmark(case) and result.status != "ok"
            if result.status != "error" or result.exception  # A hang would only take as long again.
        ]
        if self.tree.root:
            self._own_benchmarks.update(failed)
            found |= self.results(as_groups(failed), request)

    @contextmanager
    def working_on(
        self, groups: Sequence[Group], request: Mapping[str, Any], jobs: int = 1
    ) -> Iterator[Iterator[Result]]:
        """Start the work and give an iterator over its results, so both sides can run at once."""
        shares: dict[tuple[bool, bool], list[Group]] = {}
        absent = []
        for group in groups:
            kinds: dict[tuple[bool, bool], list[str]] = {}
            for name in group.variants:
                if self._lacks(case := (group.setting, name)):
                    absent.append(result := Result(group.setting, name, "subject"))
                    result.abandon(Unavailable(NOT_DECLARED))
                else:
                    kind = self.uses_its_own_suite(case), self.is_a_benchmark(case)
                    kinds.setdefault(kind, []).append(name)
            for kind, names in kinds.items():
                shares.setdefault(kind, []).append(replace(group, variants=tuple(names)))
        with ExitStack() as stack:
            pools = [
                stack.enter_context(
                    Pool(
                        self._environment(*kind),
                        self._routines,
                        share,
                        request,
                        jobs,
                        wanted=self._wanted,
                    )
                )
                for kind, share in shares.items()
            ]
            yield chain(absent, (each for pool in pools for batch in pool for each in batch))

    def results(
        self, groups: Sequence[Group], request: Mapping[str, Any], jobs: int = 1
    ) -> dict[Case, Result]:
        """Run the request on these groups, and wait for all the results."""
        with self.working_on(groups, request, jobs) as results:
            return by_case(results)

    def _lacks(self, case: Case) -> bool:
        known = self._declared if self._reached is None else self._reached
        if known is None or self.is_a_benchmark(case) or self.uses_its_own_suite(case):
            return False
        return (case[0].routine, case[1]) not in known or self._reached is None


def with_usual_suites(environment: Environment) -> Environment:
    """Return the environment in which a version runs the working tree's benchmarks."""
    tree, suites = environment.tree, environment.source.existing
    if not (tree and suites):
        return environment
    suites = suites | {"version": tree.name, "packages": list(tree.packages)}
    return replace(environment, source=replace(environment.source, existing=suites))


def with_own_suites(environment: Environment) -> Environment | None:
    """Return the one in which it runs its own, unless it is the working tree or has none."""
    tree, source = environment.tree, with_usual_suites(environment).source
    if not (tree and tree.root and source.existing):
        return None
    suites = source.existing | {"root": tree.root, "version": f"{tree.name} own"}
    return replace(environment, source=replace(source, existing=suites))


def _are_alike(first: str | Path, second: str | Path | None) -> bool:
    """Whether two files or folders hold the same code."""

    def code(path: Path) -> dict[Path, str]:
        files = path.rglob("*.py") if path.is_dir() else [path]
        return {file.relative_to(path): digest(file) for file in files}

    return second is not None and code(Path(first)) == code(Path(second))


def by_case(results: Iterator[Result]) -> dict[Case, Result]:
    return {(result.setting, result.variant): result for result in results}


def as_groups(cases: Sequence[Case]) -> list[Group]:
    variants: dict[Setting, dict[str, None]] = {}
    for setting, variant in cases:
        variants.setdefault(setting, {})[variant] = None
    return [Group(setting, tuple(names)) for setting, names in variants.items()]


def _subjects(environment: Environment, filters: Filters) -> dict[Subject, Any] | None:
    """Return the subjects that a worker finds, or None if its suite does not load."""
    with replace(environment, source=replace(environment.source, existing=None)).start() as worker:
        try:
            entries = worker.ask("subjects", filters=asdict(filters))
        except WorkerLost:
            return None
    return {tuple(entry["key"]): entry for entry in entries}


def _exists(subjects: dict[Subject, Any] | None, subject: Subject) -> bool:
    return bool(subjects and subject in subjects and subjects[subject]["exists"])
