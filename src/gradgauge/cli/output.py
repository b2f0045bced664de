"""The two consoles. Results go to standard output, and progress and errors to standard error."""

import errno
import os
import time
from functools import partial
from typing import Any

from rich import progress
from rich.console import Console

from gradgauge.core.errors import UsageError

INTERRUPTED = 130


class _Console(Console):
    """A console that goes quiet if its reader leaves early, as `head` does."""

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())

    def print(self, *objects: Any, **options: Any) -> None:
        try:
            super().print(*objects, **options)
        except OSError as error:
            self.on_broken_pipe()
            if not self.stderr and error.errno != errno.EINVAL:  # Windows's broken pipe.
                raise UsageError(f"cannot write to standard output: {error.strerror}") from None


# Names and reasons are text, whatever brackets and colons they hold.
console = _Console(markup=False, highlight=False, emoji=False)
if not console.is_terminal:  # A log has no width of its own, and 80 would fold the tables.
    console.width = max(console.width, 120)
errors = _Console(markup=False, highlight=False, emoji=False, stderr=True)
# These print a line without folding it, so that a path or a command in it can be copied.
show, warn = partial(console.print, soft_wrap=True), partial(errors.print, soft_wrap=True)


class Progress(progress.Progress):
    """Shows a bar in a terminal. In a log it prints one line for each new label."""

    def __init__(self, total: int, done: int) -> None:
        super().__init__(
            progress.BarColumn(20),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=errors,
            auto_refresh=False,  # A refreshing thread would compete with the timing.
            transient=True,
            disable=not errors.is_terminal,
        )
        self._task, self._total = self.add_task("", total=total, completed=done), total
        self._start, self._shown = time.monotonic(), set[str]()

    def show(self, label: str) -> None:
        self.update(self._task, advance=1, description=label, refresh=True)
        if self.disable and label not in self._shown:
            self._shown.add(label)
            place, seconds = self.tasks[0].completed, time.monotonic() - self._start
            warn(f"[{place}/{self._total}, {seconds:.0f} s] {label}")
