"""Running a training script in a process of its own, under an audit or a recording."""

import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from gradgauge import _autoload
from gradgauge.cli.output import warn
from gradgauge.core.errors import UsageError
from gradgauge.core.processes import Child, Janitor, describe_status
from gradgauge.execution.worker import describe_device
from gradgauge.training import runner
from gradgauge.training.settings import Settings, names, of_this_rank, step_range

_POLL_SECONDS, _SECONDS_TO_END = 1.0, 2.0
_SECONDS_TO_TERMINATE = 5.0
_STAND_IN = "npu-standin"
Found = TypeVar("Found")


class Ended(NamedTuple, Generic[Found]):
    found: Found
    broke: str  # Why, if the script has failed.
    interrupted: bool


@dataclass
class Script:
    """The options that `audit` and `record` share."""

    script: Path
    arguments: list[str] | None
    steps: str
    out: Path
    known: list[str] | None
    save_inputs: list[str] | None
    stop: bool
    device: str | None

    def __post_init__(self) -> None:
        if not self.script.is_file():
            raise UsageError(
                f"there is no script {self.script}. Give a Python file, without `python`."
            )
        if self.device is not None:
            self.device = self.device.strip().lower()
            if self.device != _STAND_IN:
                raise UsageError(
                    f"the script chooses its own device; --device takes only {_STAND_IN}"
                )
            describe_device(self.device)
        self.out = of_this_rank(self.out)
        listed = names(self.known), names(self.save_inputs)
        self.settings = Settings(str(self.out.absolute()), *step_range(self.steps), *listed)

    def run(self, noun: str, report: Callable[[Path, str], Found]) -> Ended[Found]:
        """Run the script to its end, under the watcher that has this `noun`.

        `report` is called once, as soon as the watcher is done. It gets the newest file that the
        watcher has delivered, which may not exist, and the reason if the script has failed by then.
        """
        with Janitor() as janitor, _termination_noted() as terminated:
            so_far, complete = (Path(janitor.folder, f"{n}.json") for n in ("so_far", "complete"))
            job: dict[str, object] = {"command": [str(self.script), *(self.arguments or ())]}
            job |= {"watcher": noun, "settings": asdict(self.settings), "device": self.device}
            job |= {"stop": self.stop, "so_far": str(so_far), "complete": str(complete)}
            variables = (_autoload.ENVIRONMENT if self.device else {}) | janitor.mark
            child = Child([sys.executable, runner.__file__, json.dumps(job)], variables)
            found, interrupted = list[Found](), False
            try:
                while not child.has_ended(_POLL_SECONDS):
                    if not found and complete.exists() and not child.has_ended(_SECONDS_TO_END):
                        found.append(report(complete, ""))
                        warn(f"The {noun} is done, and the script goes on. Ctrl-C ends it.")
            except KeyboardInterrupt:
                interrupted = True
                janitor.watch(child.pid)
                (_terminate if terminated else _interrupt)(child)
            broke = "" if interrupted else _why_it_broke(child.returncode)
            found = found or [report(complete if complete.exists() else so_far, broke)]
            if not interrupted:  # What the script has left running on purpose is its own affair.
                janitor.spare()
        return Ended(found[0], broke, interrupted)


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
    """Send the script the signal that it would get without gradgauge, and give it time to act."""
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
