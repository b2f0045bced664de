"""The parent's handle on a worker, which is a process that runs the code under test.

A worker that crashes or hangs gives a result like any other, and the command goes on. All requests
and replies are JSON. `gradgauge.execution.service` defines them.
"""

import json
import os
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from typing import Any, Protocol, Self

from gradgauge import _autoload, devices
from gradgauge.core import processes, pulse
from gradgauge.core.errors import UsageError
from gradgauge.devices.base import CARD_VARIABLE, absent
from gradgauge.execution import service
from gradgauge.execution.interpreters import relay_address
from gradgauge.execution.server import worker_context
from gradgauge.execution.tree import Tree
from gradgauge.source import Source

_POLL_SECONDS = 0.5


class WorkerLost(Exception):
    """The worker crashed or hung, or could not load the declarations."""


class Stop(Protocol):
    def is_set(self) -> bool: ...


@dataclass(frozen=True)
class Environment:
    """The code that a worker measures, and where it runs.

    A worker opens the device of its first case, and cannot use another afterwards.
    """

    source: Source = field(default_factory=Source)
    tree: Tree | None = None  # Where the measured packages come from, if not the installed ones.
    timeout: float = 180
    python: str | None = None  # The interpreter, if it is not this one.
    card: int = 0  # The one that a device's name stands for, unless the name has an index.

    def start(self, stop: Stop | None = None) -> "Worker":
        """Start a fresh worker. Another thread can set `stop` to interrupt a wait for it."""
        return (RelayedWorker if self.python else LocalWorker)(self, stop or threading.Event())

    def ask(self, activity: str, operation: str, **arguments: Any) -> Any:
        """Ask a worker of its own one question, because drivers and users' code can crash."""
        with self.start() as worker:
            try:
                return worker.ask(operation, **arguments)
            except WorkerLost as loss:
                raise UsageError(f"{activity} {loss}") from None


def describe_device(name: str, python: str | None = None) -> Any:
    """Return the device's description, or raise a UsageError that says why it cannot be used."""
    if devices.kind_of(name) == "cpu":
        return {}
    return Environment(python=python).ask(
        str(absent(name, "its driver")), "describe_device", name=name
    )


class Worker(ABC):
    _connection: Connection

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    @property
    @abstractmethod
    def activity(self) -> int:
        """The index of the variant that it was running, or one of the constants of `pulse`."""

    def ask(self, operation: str, **arguments: Any) -> Any:
        self.send(operation, **arguments)
        return self.receive()

    def send(self, operation: str, **arguments: Any) -> None:
        with suppress(OSError):  # `receive` will tell what became of it.
            self._connection.send_bytes(json.dumps([operation, arguments]).encode())

    def receive(self) -> Any:
        kind, content = self.reply()
        if kind == "answer":
            return content
        raise (UsageError if kind == "refusal" else WorkerLost)(content)

    @abstractmethod
    def reply(self) -> Sequence[Any]:
        """Wait for the next reply. A crash or a hang gives one of the kind "lost"."""


class RelayedWorker(Worker):
    """A worker in another interpreter, which is reached through that interpreter's relay."""

    def __init__(self, environment: Environment, stop: Stop) -> None:
        self._stop, self._activity = stop, pulse.LOADING
        self._connection = Client(relay_address(str(environment.python)))
        self.send("start", **asdict(environment) | {"python": None})

    @property
    def activity(self) -> int:
        return self._activity

    def reply(self) -> Sequence[Any]:
        while self._stop.is_set() or not self._connection.poll(_POLL_SECONDS):
            if self._stop.is_set():
                raise KeyboardInterrupt
        try:
            *reply, self._activity = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            return "refusal", "the process that starts the other interpreter's workers has ended"
        return list(reply)


class LocalWorker(Worker):
    """A worker that is forked from this process's server."""

    def __init__(self, environment: Environment, stop: Stop) -> None:
        context, scratch = worker_context(), processes.scratch_folder()
        self._timeout, self._stop = environment.timeout, stop
        self._pulse = context.RawArray("d", pulse.START)
        self._has_fixtures = bool((suites := environment.source.existing) and suites["pytest"])
        self._is_idle = False
        self._connection, theirs = context.Pipe()
        descriptor, name = tempfile.mkstemp(suffix=".log", dir=scratch)
        os.close(descriptor)
        self._log = Path(name)
        variables = os.environ | _autoload.ENVIRONMENT | {"TMPDIR": scratch}
        variables[CARD_VARIABLE] = str(environment.card)
        start = json.dumps({**asdict(environment), "variables": variables, "log": name})
        self._process = processes.start_fork(context, service.serve, start, theirs, self._pulse)
        theirs.close()

    def __exit__(self, *_: object) -> None:
        if self._has_fixtures and self._is_idle:  # They may hold more than files and processes.
            self._stop = threading.Event()  # A pool that has all its results has set the other.
            with suppress(WorkerLost, UsageError, KeyboardInterrupt):
                self.ask("close")
        processes.end_fork(self._process)
        self._connection.close()
        self._log.unlink(missing_ok=True)

    @property
    def activity(self) -> int:
        return int(self._pulse[pulse.ACTIVITY])

    def reply(self) -> Sequence[Any]:
        beats, heard = self._pulse[pulse.BEATS], time.monotonic()
        own, self._is_idle = self._pulse[pulse.PATIENCE], False
        ends: list[Any] = [self._connection, self._process.sentinel]
        while self._stop.is_set() or not wait(ends, _POLL_SECONDS):
            if self._stop.is_set():
                raise KeyboardInterrupt
            if self._pulse[pulse.BEATS] != beats:
                beats, heard = self._pulse[pulse.BEATS], time.monotonic()
            elif time.monotonic() - heard > (limit := own or self._timeout):
                whose = "its own timeout" if own else "see --timeout"
                return "lost", f"hung: no progress for {limit:g} s ({whose})"
            own = self._pulse[pulse.PATIENCE]
        with suppress(EOFError, OSError):
            if self._connection.poll():
                self._is_idle = True
                return list(json.loads(self._connection.recv_bytes()))
        return "lost", self._cause_of_death()

    def _cause_of_death(self) -> str:
        self._process.join(5)
        how = processes.describe_status(status := self._process.exitcode or 0)
        if status >= 0 and (words := processes.last_line(self._log)):
            return f"crashed: {how}; {words}"
        return f"crashed: {how}" + (", probably out of memory" if how == "SIGKILL" else "")
