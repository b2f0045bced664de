"""Starting, awaiting and ending child processes. No other module does any of these itself.

A tool such as git or pip is `run` to its end. Anything that runs the user's code may hang, crash or
start processes of its own, and the command that started it may be killed before it can clean up.
So such a child belongs to a `Janitor`, which is a small process that outlives the command just long
enough to end the others and remove their temporary folder.

Workers are forks of a server that has imported torch already, since that import takes seconds.
"""

import json
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.util
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from gradgauge.core import janitor

# A socket's path has at most 103 bytes, and ours adds 51 to the temporary folder's.
_LONGEST_FOLDER = 52
_SECONDS_TO_SAVE = 4
# Set for a child that shares the temporary folder and the janitor of the command that started it.
LENT = "GRADGAUGE_LENT_SCRATCH"


class Finished(NamedTuple):
    status: int
    out: str
    err: str


def run(
    command: Sequence[str],
    stdin: str = "",
    variables: Mapping[str, str] | None = None,
    folder: str | None = None,
) -> Finished:
    """Run a tool to its end. It raises OSError if there is no such program."""
    done = subprocess.run(
        command, input=os.fsencode(stdin), env=variables, cwd=folder, capture_output=True
    )
    return Finished(done.returncode, os.fsdecode(done.stdout), done.stderr.decode(errors="replace"))


def ask_python(python: str, source: str) -> Any:
    """Run `source` in another interpreter, and return the JSON on the last line that it prints.

    It raises OSError or ValueError if there is no such answer.
    """
    with tempfile.TemporaryDirectory() as empty:  # No file of the user's may shadow a module.
        lines = run([python, "-c", source], folder=empty).out.strip()
    return json.loads(lines.rpartition("\n")[2])


def describe_status(status: int) -> str:
    """Return words such as "exit status 3", or the name of the signal that ended a process."""
    return f"exit status {status}" if status >= 0 else signal.Signals(-status).name


class Child(subprocess.Popen[bytes]):
    """A program that runs beside this one.

    Args:
        command: The program and its arguments.
        variables: What to add to this process's environment.
        log: With a file for its errors, the child is a service. It talks through pipes, and does
            not get the terminal's Ctrl-C. Without one, it shares this process's terminal.
    """

    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        log: IO[bytes] | int | None = None,
    ) -> None:
        pipe = None if log is None else subprocess.PIPE
        environment = {**os.environ, **variables}
        streams: dict[str, Any] = {"stdin": pipe, "stdout": pipe, "stderr": log, "bufsize": 0}
        super().__init__(command, env=environment, start_new_session=log is not None, **streams)

    def has_ended(self, seconds: float) -> bool:
        """Wait at most so long for it to end."""
        with suppress(subprocess.TimeoutExpired):
            self.wait(seconds)
        return self.returncode is not None

    def end(self) -> None:
        self.kill()
        self.wait()


class Janitor:
    """A temporary folder, and a process that cleans up when this one closes it or dies.

    It ends every process that has inherited its `mark`, and those that it was told to `watch`.
    """

    def __init__(self) -> None:
        too_long = os.name == "posix" and len(os.fsencode(tempfile.gettempdir())) > _LONGEST_FOLDER
        self.folder = tempfile.mkdtemp(prefix="gradgauge-", dir="/tmp" if too_long else None)
        self.mark = {janitor.MARK: self.folder}
        command = [sys.executable, "-P", janitor.__file__, self.folder]
        self._process = Child(command, {}, subprocess.DEVNULL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def watch(self, pid: int) -> None:
        """Have this process ended with all of its descendants, whatever environment they have."""
        import psutil  # A worker in another environment may lack it.

        with suppress(psutil.Error):  # The janitor cannot trace them once their parent has ended.
            for process in ((parent := psutil.Process(pid)), *parent.children(recursive=True)):
                self._tell(process.pid)

    def spare(self) -> None:
        """Leave all the processes running."""
        self._tell(janitor.SPARE)

    def _tell(self, line: object) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(f"{line}\n".encode())


def run_logged(command: Sequence[str], owner: Janitor, log: Path, seconds: float) -> int | None:
    """Run a command in the janitor's folder. Return its status, or None if it had to be ended."""
    with log.open("wb") as file:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        child = subprocess.Popen(command, cwd=owner.folder, env=os.environ | owner.mark, **streams)
    try:
        return child.wait(max(seconds, 0))
    except subprocess.TimeoutExpired:
        child.terminate()  # It then saves what it has.
        with suppress(subprocess.TimeoutExpired):
            child.wait(_SECONDS_TO_SAVE)
        child.kill()
        return None


@cache
def scratch_folder() -> str:
    """Return a folder that goes when this process ends, as do all children started from now on."""
    if lent := os.environ.get(LENT):
        return lent
    own = Janitor()
    os.environ.update(own.mark)
    # After multiprocessing's own clean-up, which has priority -100.
    multiprocessing.util.Finalize(None, own.__exit__, exitpriority=-200)
    return own.folder


def fork_server(preloaded: list[str]) -> Any:
    """Start a server that imports these modules, and return the context that forks from it."""
    folder = scratch_folder()
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(preloaded)
    # For the server's socket, and for the folder that importing torch 2.7's compiler makes.
    usual, variable = tempfile.tempdir, os.environ.get("TMPDIR")
    tempfile.tempdir = os.environ["TMPDIR"] = folder
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        tempfile.tempdir = usual
        del os.environ["TMPDIR"]
        os.environ.update({"TMPDIR": variable} if variable else {})
    return context


def start_fork(context: Any, work: Callable[..., None], *arguments: Any) -> BaseProcess:
    """Run `work(*arguments)` in a new process of a `multiprocessing` context."""
    process: BaseProcess = context.Process(target=work, args=arguments)
    process.start()
    return process


def run_forks(work: Callable[[int], None], count: int) -> int:
    """Run `work(rank)` in so many forks of this process. Return the first status that is not 0.

    The first that fails ends the others, which might otherwise wait for it.
    """
    running: dict[Any, BaseProcess] = {}
    try:
        for rank in range(count):
            fork = start_fork(multiprocessing.get_context("fork"), work, rank)
            running[fork.sentinel] = fork
        while running:
            (ended := running.pop(wait(list(running))[0])).join()
            if ended.exitcode:
                return ended.exitcode
        return 0
    finally:
        for each in running.values():
            end_fork(each)


def end_fork(process: BaseProcess) -> None:
    """End a process of `multiprocessing`, and the process group that it leads, if any."""
    with suppress(OSError, AttributeError):  # Windows has no groups.
        if process.pid:
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def last_line(log: Path) -> str:
    """Return a child's last words, which are usually the exception that ended it."""
    return log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
