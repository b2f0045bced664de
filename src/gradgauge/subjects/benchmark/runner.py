"""What asv's benchmarks and pytest-benchmark's tests have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, TypedDict

from gradgauge.core import pulse
from gradgauge.numerics.checks import Check
from gradgauge.subjects.driver import Clock, Prepared

RunnerName = Literal["asv", "pytest"]


class Entry(TypedDict):
    """One benchmark as plain data. A module that does not import is listed as one too."""

    runner: RunnerName
    module: str
    name: str
    cases: list[str]  # One label for each combination of its parameters.
    fresh_worker: bool  # Whether each case needs a process of its own.
    is_new: bool  # Whether the base's own suite lacks it.
    broken: dict[str, str]  # Why the module does not import, for each `version` in which it fails.


class Suites(TypedDict):
    """Where a project's benchmarks are, and which ones were found there."""

    root: str  # The other paths are relative to this folder.
    asv: str | None  # asv's `benchmark_dir`.
    timeout: float | None  # asv's `default_benchmark_timeout`.
    pytest: list[str]  # The arguments for pytest.
    entries: list[Entry]
    version: str  # A name for the code and the suite of one side.
    packages: list[str]  # The code under test.


class Benchmark(ABC):
    """One case of a benchmark."""

    definition: str  # A hash of its code.
    metrics: tuple[str, ...]

    @abstractmethod
    def run(self, measure: Callable[[Prepared], None], seed: int, clock: Clock) -> None:
        """Set the case up, give its work to `measure`, and tear it down.

        Raises:
            Unavailable: The benchmark skips this case.
        """

    def check(self, seed: int) -> list[Check]:
        """Return the benchmark's own verdict on the results, if it has one."""
        return []


@dataclass(frozen=True)
class Runner(ABC):
    """Finds and loads the benchmarks of one tool. Both import the user's code."""

    name: ClassVar[RunnerName]
    suites: Suites

    @abstractmethod
    def entries(self, imports: "Imports") -> Iterator[Entry]: ...

    @abstractmethod
    def load(self, entry: Entry, label: str) -> Benchmark:
        """Return one case, or raise Unavailable if this version of the suite lacks it."""

    def entry(self, module: str, name: str, cases: list[str], fresh_worker: bool = False) -> Entry:
        return Entry(
            runner=self.name, module=module, name=name, cases=cases, fresh_worker=fresh_worker,
            is_new=False, broken={},
        )  # fmt: skip

    def broken(self, module: str, reason: str) -> Entry:
        return self.entry(module, module, [""]) | {"broken": {self.suites["version"]: reason}}


@dataclass
class Imports:
    """Numbers the modules of a listing, so that another worker can avoid one that hangs or crashes.

    Args:
        lost: What became of earlier workers, by the number of the module that they were in.
    """

    lost: Mapping[int, str]
    count: int = 0

    def begin(self) -> str:
        """Announce the next module. Return why it must not be imported, or nothing."""
        pulse.beat(number := self.count)
        self.count += 1
        return self.lost.get(number, "")
