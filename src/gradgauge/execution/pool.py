"""Sending groups of cases to several workers, and replacing a worker that crashes or hangs."""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from gradgauge.cases import Group
from gradgauge.core import pulse
from gradgauge.declarations.routine import Routine
from gradgauge.execution.worker import Environment, Worker, WorkerLost
from gradgauge.results.records import Result, Stage, decode

_STAGES: dict[int, Stage] = {pulse.LOADING: "suite", pulse.SHARED_WORK: "workload"}
_IDLE_SECONDS = 1.0


@dataclass
class _Stop:
    """Interrupts a job's worker when the pool stops, or when its group is no longer wanted."""

    of_the_pool: threading.Event
    wanted: Callable[[Group], bool]
    group: Group | None = None

    def is_set(self) -> bool:
        return self.of_the_pool.is_set() or not (self.group is None or self.wanted(self.group))


@dataclass
class Pool:
    """A context manager that starts work when it is entered. Iterate over it for the results."""

    environment: Environment
    routines: Mapping[str, Routine]
    groups: Sequence[Group]
    request: Mapping[str, Any]  # An `operation` of the service, and its arguments.
    jobs: int = 1
    fresh_workers: bool = False  # One for each group, as timing needs.
    starting: Callable[[Group], None] = lambda group: None
    cards: int = 1  # The jobs take one each, from the environment's on.
    files: dict[str, str] = field(default_factory=dict)  # Digests of the user's, as imported.
    # A group that is not wanted when its turn comes, or no longer while it runs, has no results.
    wanted: Callable[[Group], bool] = lambda group: True

    def __enter__(self) -> Self:
        self._stop, self._claimed = threading.Event(), dict[int, int]()
        self._done: queue.SimpleQueue[Any] = queue.SimpleQueue()
        jobs = range(min(self.jobs, len(self.groups)))
        self._threads = [threading.Thread(target=self._work, args=(job,)) for job in jobs]
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def __iter__(self) -> Iterator[list[Result]]:
        """Yield each group's results, and an empty list for each second without any."""
        left = len(self.groups)
        while left:
            done: Any = []
            with suppress(queue.Empty):
                done = self._done.get(timeout=_IDLE_SECONDS)
                left -= 1
            if isinstance(done, BaseException):
                raise done
            yield done

    def _work(self, job: int) -> None:
        # Each job starts at its own part of the list, so that they compile different kernels.
        count, worker, device = len(self.groups), None, None
        first = job * count // min(self.jobs, count)
        environment = replace(self.environment, card=self.environment.card + job % self.cards)
        stop = _Stop(self._stop, self.wanted)
        try:
            with ExitStack() as stack:
                for index in (*range(first, count), *range(first)):
                    if self._claimed.setdefault(index, job) != job:
                        continue
                    stop.group = group = self.groups[index]
                    self.starting(group)
                    routine, results = self.routines[group.setting.routine], dict[str, Result]()
                    fresh = self.fresh_workers or routine.needs_a_fresh_worker
                    # The others start again without a lost variant, to be timed together.
                    while left := [name for name in group.variants if name not in results]:
                        if not self.wanted(group):
                            break
                        if worker is None or fresh or device != group.setting.device:
                            stack.close()
                            worker = stack.enter_context(environment.start(stop))
                        device = group.setting.device  # A process has room for one accelerator.
                        found, lost = self._ask(worker, replace(group, variants=tuple(left)))
                        results |= {result.variant: result for result in found}
                        worker = None if lost else worker
                    self._done.put([results[name] for name in group.variants if name in results])
        except BaseException as error:
            self._done.put(error)

    def _ask(self, worker: Worker, group: Group) -> tuple[list[Result], bool]:
        try:
            answer = worker.ask(**self.request, group=asdict(group))
        except KeyboardInterrupt:
            if self._stop.is_set():
                raise
            return [], True
        except WorkerLost as loss:
            routine, stage = self.routines[group.setting.routine], _STAGES.get(worker.activity)
            names = group.variants if stage else [group.variants[worker.activity]]
            lost = [
                Result(group.setting, n, routine.variant(n).role, seed=group.seed) for n in names
            ]
            for result in lost:
                result.abandon(str(loss), stage)
            return lost, True
        self.files = self.files | answer["files"]
        return list(map(decode, answer["results"])), False
