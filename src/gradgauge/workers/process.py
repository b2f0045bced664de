"""A child process whose death or silence is an answer, not a disaster."""

import faulthandler
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

from gradgauge import _autoload

# Imported once by the fork server. None of them starts a thread pool or touches a device.
_PRELOADED = ["gradgauge.cli", "torch._dynamo", "numba"]
_POLL_SECONDS = 0.5
# A socket's path has at most 103 bytes, and the fork server's adds 32 to its folder's.
_LONGEST_SOCKET_FOLDER = 71
_SOCKET_FOLDER_LOCK = threading.Lock()


class WorkerLost(Exception):
    """The worker crashed or hung."""


class Channel:
    """The worker's end."""

    def __init__(self, connection: Connection, pulse: Any) -> None:
        self._connection, self._pulse = connection, pulse

    def send(self, message: object) -> None:
        self._connection.send(message)

    def receive(self) -> Any:
        return self._connection.recv()

    def beat(self, activity: int) -> None:
        """Show signs of life. Through shared memory, so as not to wake the parent mid-timing."""
        self._pulse[0] += 1
        self._pulse[1] = activity


class Worker:
    """The parent's end. Runs `body(channel)` in a fresh process.

    `setup` runs there first, before `body` is unpickled. `stop` interrupts a wait from another
    thread.
    """

    def __init__(
        self,
        body: Callable[[Channel], None],
        timeout: float,
        *,
        setup: Callable[[], None] | None = None,
        stop: threading.Event | None = None,
    ) -> None:
        context = _context()
        self._timeout, self._stop = timeout, stop or threading.Event()
        self._pulse = context.RawArray("q", [0, -1])
        self._connection, theirs = context.Pipe()
        descriptor, name = tempfile.mkstemp(prefix="gradgauge-", suffix=".log")
        os.close(descriptor)
        self._log = Path(name)
        # Pickled by hand, so that the worker unpickles it, and imports user code, under its log.
        environment = dict(os.environ) | _autoload.ENVIRONMENT
        arguments = (setup, pickle.dumps(body), theirs, self._pulse, name, environment)
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()
        self._log.unlink(missing_ok=True)

    @property
    def activity(self) -> int:
        """What the worker last said that it was doing."""
        return int(self._pulse[1])

    def send(self, message: object) -> None:
        try:
            self._connection.send(message)
        except OSError:
            raise WorkerLost(self._cause_of_death()) from None

    def receive(self) -> Any:
        beats, heard = self._pulse[0], time.monotonic()
        while self._stop.is_set() or not wait(
            [self._connection, self._process.sentinel], _POLL_SECONDS
        ):
            if self._stop.is_set():
                raise KeyboardInterrupt
            if self._pulse[0] != beats:
                beats, heard = self._pulse[0], time.monotonic()
            elif time.monotonic() - heard > self._timeout:
                raise WorkerLost(f"hung: no progress for {self._timeout:g} s (see --timeout)")
        try:
            if self._connection.poll():
                return self._connection.recv()
        except (EOFError, OSError):
            pass
        raise WorkerLost(self._cause_of_death())

    def _cause_of_death(self) -> str:
        self._process.join(5)
        code = self._process.exitcode or 0
        if code >= 0:
            lines = self._log.read_text(errors="replace").strip().splitlines()
            return f"crashed: exit status {code}" + "".join(
                f"; {line[:300]}" for line in lines[-1:]
            )
        name = signal.Signals(-code).name
        return f"crashed: {name}" + (", probably out of memory" if name == "SIGKILL" else "")


def _context() -> Any:
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    _choose_socket_folder()
    return context


def _choose_socket_folder() -> None:
    """multiprocessing keeps the first temporary folder that it makes, however long its path."""
    with _SOCKET_FOLDER_LOCK:
        usual = tempfile.gettempdir()
        if len(os.fsencode(usual)) > _LONGEST_SOCKET_FOLDER:
            tempfile.tempdir = "/tmp"
            try:
                multiprocessing.util.get_temp_dir()
            finally:
                tempfile.tempdir = usual


def _serve(
    setup: Callable[[], None] | None,
    body: bytes,
    connection: Connection,
    pulse: Any,
    log: str,
    environment: dict[str, str],
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    os.environ.clear()  # The fork server's own dates from when it started.
    os.environ.update(environment)
    with Path(log).open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    faulthandler.enable(2)
    if sys.platform == "linux":  # Or a library's named semaphores would outlive a killed worker.
        multiprocessing.set_start_method("fork", force=True)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    if setup is not None:
        setup()
    pickle.loads(body)(Channel(connection, pulse))


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
