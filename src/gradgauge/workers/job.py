"""A group's results in the making."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gradgauge.cases import Group
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.variant import Variant
from gradgauge.results.records import CaseResult

SHARED_FAILURE = "in the workload or the oracle: "


class Job:
    def __init__(
        self,
        routine: Routine,
        group: Group,
        announce: Callable[[str | None], None] = lambda variant: None,
    ) -> None:
        self.routine, self.setting = routine, group.setting
        self.results = {
            name: CaseResult(group.setting, name, routine.variant(name).role)
            for name in group.variants
        }
        # Tells the supervisor whom to blame if the process dies or hangs next.
        self.announce = announce

    def remaining(self) -> Iterator[tuple[Variant, CaseResult]]:
        """The variants that have not raised so far."""
        for name, result in self.results.items():
            if result.measurable:
                yield self.routine.variant(name), result

    @contextmanager
    def blaming(self, variant: str) -> Iterator[None]:
        """An exception in here ends this variant's case, and no other."""
        self.announce(variant)
        try:
            yield
        except (Exception, SystemExit) as error:
            self.results[variant].abandon(error)

    @contextmanager
    def shared(self) -> Iterator[None]:
        """An exception in here, outside `blaming`, ends every case of the group."""
        self.back_to_shared_work()
        try:
            yield
        except Exception as error:
            for _, result in self.remaining():
                result.abandon(error, SHARED_FAILURE)

    def back_to_shared_work(self) -> None:
        self.announce(None)


# Fills in a job's results. It is sent to the worker, so it must be picklable.
Task = Callable[[Job], None]
