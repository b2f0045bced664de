"""`gradgauge audit`: running a script in a process of its own, and reporting on it."""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import typer

from gradgauge import _autoload
from gradgauge.cli.output import INTERRUPTED, console, warn
from gradgauge.core.errors import UsageError
from gradgauge.core.processes import Child, Janitor, describe_status
from gradgauge.declarations.project import find_project
from gradgauge.execution.worker import describe_device
from gradgauge.reports.audit import doubt
from gradgauge.reports.audit_folder import publish
from gradgauge.reproducing.scripts import remove_stored_commands
from gradgauge.results import store
from gradgauge.results.folder import RUN_FILES, claimed
from gradgauge.training import runner
from gradgauge.training.settings import Settings, names, step_range

_POLL_SECONDS, _SECONDS_TO_END = 1.0, 2.0
_SECONDS_TO_TERMINATE = 5.0
_STAND_IN = "npu-standin"


def audit(
    script: Path,
    arguments: list[str] | None,
    steps: str,
    out: Path,
    known: list[str] | None,
    save_inputs: list[str] | None,
    stop: bool,
    device: str | None,
) -> None:
    remove_stored_commands()
    if not script.is_file():
        raise UsageError(f"there is no script {script}. Give a Python file, without `python`.")
    if device is not None and (device := device.strip().lower()) != _STAND_IN:
        raise UsageError(f"the script chooses its own device; --device takes only {_STAND_IN}")
    if device:
        describe_device(device)
    if int(os.environ.get("WORLD_SIZE") or 1) > 1:  # Each process of a distributed job has its own.
        out /= f"rank{os.environ.get('RANK')}"
    find_project()  # A fault in its table would otherwise look like the script's.
    settings = Settings(str(out.absolute()), *step_range(steps), names(known), names(save_inputs))
    with (
        claimed(out, RUN_FILES, store.FORMAT, store.FORMAT_VERSION),
        Janitor() as janitor,
        _termination_noted() as terminated,
    ):
        so_far, complete = (Path(janitor.folder, f"{n}.json") for n in ("so_far", "complete"))
        job: dict[str, object] = {"command": [str(script), *(arguments or ())], "stop": stop}
        job |= {"settings": asdict(settings), "device": device}
        job |= {"so_far": str(so_far), "complete": str(complete)}
        variables = (_autoload.ENVIRONMENT if device else {}) | janitor.mark
        child = Child([sys.executable, runner.__file__, json.dumps(job)], variables)
        janitor.watch(child.pid)
        run, interrupted = None, False
        try:
            while not child.has_ended(_POLL_SECONDS):
                if run is None and complete.exists() and not child.has_ended(_SECONDS_TO_END):
                    run = _report(complete, out, "")
                    warn("The audit is done, and the script goes on. Ctrl-C ends it.")
        except KeyboardInterrupt:
            interrupted = True
            janitor.watch(child.pid)  # It has started children since.
            (_terminate if terminated else _interrupt)(child)
        broke = "" if interrupted else _why_it_broke(child.returncode)
        run = run or _report(complete if complete.exists() else so_far, out, broke)
        if not interrupted:  # What the script has left running on purpose is its own affair.
            janitor.spare()
    facts = run.environment["audit"]
    if any(result.fails_the_run for result in run.results):
        if broke:
            warn(f"gradgauge: {broke}")
        raise typer.Exit(1)
    if interrupted and facts.get("taken", 0) < settings.last:
        raise typer.Exit(INTERRUPTED)
    if reason := broke or _doubt(run):
        raise UsageError(reason)


def _report(file: Path, out: Path, broke: str) -> store.Run:
    run = store.read_run(file) if file.exists() else store.Run({"audit": {}})
    publish(run, out, console, broke or _doubt(run))
    return run


def _doubt(run: store.Run) -> str:
    found = doubt(run.environment["audit"], of_a_script=True)
    return found or ("" if run.complete else "the script ended in the middle of the audit")


@contextmanager
def _termination_noted() -> Iterator[list[int]]:
    """Make SIGTERM interrupt as Ctrl-C does, and give a list that records whether it came."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGTERM, note)
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, previous)


def _terminate(child: Child) -> None:
    """Send the script the signal that it would get without the audit, and give it time to act."""
    child.terminate()
    with suppress(KeyboardInterrupt):
        child.has_ended(_SECONDS_TO_TERMINATE)
    child.end()


def _interrupt(child: Child) -> None:
    """Wait for the script after Ctrl-C. A terminal has told it too, but a job runner has not."""
    try:
        if not child.has_ended(_SECONDS_TO_END) and not sys.stdin.isatty():
            child.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
        child.wait()
    except KeyboardInterrupt:
        child.end()


def _why_it_broke(status: int) -> str:
    how = "crashed" if status < 0 else "ended"
    return f"the script {how} with {describe_status(status)}" if status else ""
