"""Auditing, recording and comparing training runs from Python."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from gradgauge.core.files import relative_name
from gradgauge.core.seeds import random_state_kept
from gradgauge.results import store
from gradgauge.results.diffs import Diff
from gradgauge.results.health import Health
from gradgauge.results.store import Run
from gradgauge.results.tables import Tables
from gradgauge.training.auditor import Auditor
from gradgauge.training.settings import Settings, names, of_this_rank, step_range

if TYPE_CHECKING:
    import pandas as pd
    from rich.console import Console

Names = str | Sequence[str]


@dataclass
class Audit:
    """What `audit` has found. It is filled in once the watched steps or the block have ended.

    Args:
        table: The table that `load` gives. The failures come first, by their error.
        failures: The names of the operations and Functions that failed, the worst first.
        doubt: Why it is no pass even without a failure, as when nothing was audited.

    >>> Audit().passed
    False
    """

    table: "pd.DataFrame | None" = None
    failures: list[str] = field(default_factory=list)
    doubt: str = "the audit has not ended"

    @property
    def passed(self) -> bool:
        return not self.failures and not self.doubt


@contextmanager
def audit(
    out: str | os.PathLike[str] = "reports/audit",
    *,
    steps: int | str | range = 3,
    known: Names = (),
    save_inputs: Names = (),
    until_nan: bool = False,
) -> Iterator[Audit]:
    """Replay every operation in this block in float64, as `gradgauge audit` does for a script.

    It prints what it finds and writes a report. A failure raises nothing, so training goes on.

    Args:
        out: The folder for the report and the saved cases.
        steps: How many optimizer steps to watch, or a range such as "100-102". The first step in
            the block is step 1.
        known: Names of Functions or operations that are inexact on purpose.
        save_inputs: Paths of modules, or "optimizer", whose real inputs to save for `--inputs`.
        until_nan: Run at full speed until a loss or a gradient is not finite, and audit that step.

    Yields:
        An `Audit`.

    >>> with audit() as found:  # doctest: +SKIP
    ...     train()
    >>> assert found.passed, found.failures  # doctest: +SKIP
    """
    from gradgauge.reports.audit import doubt  # asv's side does without these.
    from gradgauge.reports.audit_folder import publish
    from gradgauge.results.folder import RUN_FILES, claimed

    found, folder = Audit(), Path(out).absolute()
    settings = Settings(
        str(folder), *step_range(steps), names(known), names(save_inputs), until_nan
    )

    def deliver(run: Run) -> None:
        if run.complete:
            found.doubt = doubt(run.environment["audit"], of_a_script=False)
            failed = (result.setting.routine for result in run.results if result.fails_the_run)
            found.failures = list(dict.fromkeys(failed))
            console = _console()
            with random_state_kept():
                publish(run, Path(relative_name(folder)), console, found.doubt)
            found.table = Tables.of_run(run).public()
            console.print(*[f"No verdict: {found.doubt}.\n"] * bool(found.doubt), end="")

    with claimed(folder, RUN_FILES, store.FORMAT, store.FORMAT_VERSION), Auditor(settings, deliver):
        yield found


@dataclass
class Recording:
    """What `record` has made. It is filled in once the watched steps or the block have ended.

    Args:
        path: Its folder. `diff` takes either that or this object.
        health: What the run shows by itself.
        doubt: Why it cannot be compared, as when no step was taken.

    >>> Recording(Path("a")).doubt
    'the recording has not ended'
    """

    path: Path
    health: Health = field(default_factory=Health)
    doubt: str = "the recording has not ended"

    def __fspath__(self) -> str:
        return str(self.path)


@contextmanager
def record(
    out: str | os.PathLike[str] = "reports/recording",
    *,
    steps: int | str | range = 3,
    known: Names = (),
    save_inputs: Names = (),
) -> Iterator[Recording]:
    """Record the training in this block beside a float64 twin, as `gradgauge record` does.

    Args:
        out: The folder for the recording.
        steps: How many optimizer steps to watch, or a range such as "100-102". The first step in
            the block is step 1.
        known: Names of operations that are inexact on purpose. The twin takes their real results.
        save_inputs: Paths of modules, or "optimizer", whose real inputs to save for `--inputs`.

    Yields:
        A `Recording`.

    >>> with record("a") as recording:  # doctest: +SKIP
    ...     train()
    >>> assert not recording.health.never_move  # doctest: +SKIP
    """
    from gradgauge.reports import runs  # asv's side does without these.
    from gradgauge.results import recordings
    from gradgauge.training.recording.recorder import Recorder

    found, folder = Recording(Path(out)), of_this_rank(Path(out)).absolute()
    settings = Settings(str(folder), *step_range(steps), names(known), names(save_inputs))

    def deliver(recording: recordings.Stored) -> None:
        found.health, found.doubt = recording.health, runs.doubt(recording)
        runs.publish_recording(_console(), recording, Path(relative_name(folder)))
        _console().print(*[f"Not comparable: {found.doubt}.\n"] * bool(found.doubt), end="")

    with recordings.recording_into(folder), Recorder(settings, deliver):
        yield found


def diff(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
) -> Diff:
    """Compare two recordings and name the first place where they part, as `gradgauge diff` does.

    Args:
        a: The folder of a recording, usually of the trusted run.
        b: That of the run to compare with it.
        out: A folder for the report. By default, none is written.

    Returns:
        A `Diff`. Its text is what the command prints.

    Raises:
        UsageError: A recording is missing, interrupted, damaged or of another format.

    >>> found = diff("a", "b")  # doctest: +SKIP
    >>> assert found.passed, found  # doctest: +SKIP
    """
    from gradgauge.training.diffing.verdict import compare  # asv's side does without it.

    found = compare(Path(a), Path(b))
    if out is not None:
        from gradgauge.reports.diff_page import write_report

        write_report(found, Path(out))
    return found


def _console() -> "Console":
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False, stderr=True)
