"""Running a task on every group, whatever happens to the workers."""

import re
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace
from functools import partial
from threading import Event

from gradgauge import devices
from gradgauge.cases import Group
from gradgauge.declarations.suite import Suite
from gradgauge.results.records import CaseResult
from gradgauge.workers.job import SHARED_FAILURE, Job, Task
from gradgauge.workers.process import Channel, Worker, WorkerLost

DEFAULT_TIMEOUT = 300.0
_SHARED_WORK = -1


def run_groups(
    suite: Suite,
    groups: Iterable[Group],
    task: Task,
    timeout: float,
    *,
    per_worker: int = 1,
    setup: Callable[[], None] | None = None,
    stop: Event | None = None,
) -> Generator[list[CaseResult], None, None]:
    """Each group's results in turn. A worker takes `per_worker` groups, then makes way."""
    waiting = deque(groups)
    lost: dict[str, CaseResult] = {}
    while waiting:
        with Worker(partial(_work, suite, task), timeout, setup=setup, stop=stop) as worker:
            device = waiting[0].setting.device
            for _ in range(min(per_worker, len(waiting))):
                group = waiting[0]
                if group.setting.device != device:  # A process has room for one accelerator.
                    break
                survivors = replace(
                    group, variants=tuple(v for v in group.variants if v not in lost)
                )
                try:
                    results = _ask(worker, survivors)
                except WorkerLost as loss:
                    # The others start again without it, so that they are still timed together.
                    lost |= _casualties(suite, survivors, worker.activity, loss)
                    break
                yield [(results | lost)[name] for name in group.variants]
                waiting.popleft()
                lost = {}


def _ask(worker: Worker, group: Group) -> dict[str, CaseResult]:
    if not group.variants:
        return {}
    worker.send(group)
    results: dict[str, CaseResult] = worker.receive()
    return results


def _casualties(
    suite: Suite, group: Group, activity: int, loss: WorkerLost
) -> dict[str, CaseResult]:
    shared = activity == _SHARED_WORK
    reason = f"{SHARED_FAILURE}{loss}" if shared else str(loss)
    routine = suite.routines[group.setting.routine]
    return {
        name: CaseResult(group.setting, name, routine.variant(name).role, "error", reason)
        for name in (group.variants if shared else [group.variants[activity]])
    }


def _work(suite: Suite, task: Task, channel: Channel) -> None:
    while True:
        group: Group = channel.receive()
        job = Job(suite.routines[group.setting.routine], group, partial(_announce, channel, group))
        task(job)
        if not devices.is_timed(group.setting.device):  # torch's messages would call it an NPU.
            for result in job.results.values():
                result.reason = re.sub(r"\bnpu\b(:0)?(?!-)", group.setting.device, result.reason)
        channel.beat(_SHARED_WORK)
        channel.send(job.results)


def _announce(channel: Channel, group: Group, variant: str | None) -> None:
    channel.beat(_SHARED_WORK if variant is None else group.variants.index(variant))
