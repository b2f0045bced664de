"""One side of a comparison: a version of the code, and the suite that declares its subjects."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

from gradgauge.cases import Filters, Group, Setting
from gradgauge.core.errors import Unavailable
from gradgauge.declarations.routine import Routine
from gradgauge.execution.pool import Pool
from gradgauge.execution.worker import Environment, WorkerLost
from gradgauge.results.records import Result

Subject = tuple[str, str]  # The names of its routine and its variant.
Case = tuple[Setting, str]


class Side:
    """Runs requests in workers that import one version of the code.

    A side uses the working tree's suite where it can. It falls back on its version's own suite for
    a subject that was renamed, or if the working tree's suite imports something that it lacks.
    """

    def __init__(
        self, environment: Environment, routines: Mapping[str, Routine], filters: Filters
    ) -> None:
        assert environment.tree is not None
        self.tree, self._routines, self._usual = environment.tree, routines, environment
        source, usual, own = environment.source, None, None
        self._own = replace(environment, source=replace(source, suite=self.tree.suite or ""))
        if not (source.optimizer or source.function):
            usual = own = _subjects(environment, filters)
            if self.tree.commit:
                own = _subjects(self._own, filters) if self.tree.suite else None
        self._reached, self._declared = usual, own

    @property
    def declared(self) -> dict[Subject, Setting | None] | None:
        """The subjects of this version's own suite, each with a case if the filters choose one."""
        if self._declared is None:
            return None
        return {
            key: each["case"] and Setting(**each["case"]) for key, each in self._declared.items()
        }

    def uses_its_own_suite(self, subject: Subject) -> bool:
        return _exists(self._declared, subject) and not _exists(self._reached, subject)

    def environment(self, subject: Subject) -> Environment:
        return self._own if self.uses_its_own_suite(subject) else self._usual

    @contextmanager
    def working_on(
        self, groups: Sequence[Group], request: Mapping[str, Any], jobs: int = 1
    ) -> Iterator[Iterator[Result]]:
        """Start the work and give an iterator over its results, so both sides can run at once."""
        shares: dict[bool, list[Group]] = {}
        absent = []
        for group in groups:
            kinds: dict[bool, list[str]] = {}
            for name in group.variants:
                if self._lacks(subject := (group.setting.routine, name)):
                    absent.append(result := Result(group.setting, name, "subject"))
                    result.abandon(Unavailable("this version does not declare it"))
                else:
                    kinds.setdefault(self.uses_its_own_suite(subject), []).append(name)
            for own, names in kinds.items():
                shares.setdefault(own, []).append(replace(group, variants=tuple(names)))
        with ExitStack() as stack:
            pools = [
                stack.enter_context(
                    Pool(self._own if own else self._usual, self._routines, share, request, jobs)
                )
                for own, share in shares.items()
            ]
            yield chain(absent, (each for pool in pools for batch in pool for each in batch))

    def results(
        self, groups: Sequence[Group], request: Mapping[str, Any], jobs: int = 1
    ) -> dict[Case, Result]:
        """Run the request on these groups, and wait for all the results."""
        with self.working_on(groups, request, jobs) as results:
            return by_case(results)

    def _lacks(self, subject: Subject) -> bool:
        known = self._declared if self._reached is None else self._reached
        if known is None or self.uses_its_own_suite(subject):
            return False
        return subject not in known or self._reached is None


def by_case(results: Iterator[Result]) -> dict[Case, Result]:
    return {(result.setting, result.variant): result for result in results}


def as_groups(cases: Sequence[Case]) -> list[Group]:
    variants: dict[Setting, dict[str, None]] = {}
    for setting, variant in cases:
        variants.setdefault(setting, {})[variant] = None
    return [Group(setting, tuple(names)) for setting, names in variants.items()]


def _subjects(environment: Environment, filters: Filters) -> dict[Subject, Any] | None:
    """Return the subjects that a worker finds, or None if its suite does not load."""
    with environment.start() as worker:
        try:
            entries = worker.ask("subjects", filters=asdict(filters))
        except WorkerLost:
            return None
    return {tuple(entry["key"]): entry for entry in entries}


def _exists(subjects: dict[Subject, Any] | None, subject: Subject) -> bool:
    return bool(subjects and subject in subjects and subjects[subject]["exists"])
