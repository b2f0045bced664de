"""Results go to standard output; progress and errors to standard error."""

import signal
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

# Names and reasons are text, whatever brackets and colons they hold.
console = Console(markup=False, highlight=False, emoji=False)
if not console.is_terminal:  # A log has no width of its own, and 80 would fold the tables.
    console.width = max(console.width, 120)
errors = Console(markup=False, highlight=False, emoji=False, stderr=True)

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], labels: Sequence[str]) -> Iterator[Item]:
    """Show each item's label while it is being made: on a bar, or in a log a line at a time."""
    columns = (
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # No refreshing thread, which would compete with the timing.
    bar = Progress(
        *columns, console=errors, auto_refresh=False, transient=True, disable=not errors.is_terminal
    )
    source, start, shown = iter(items), time.monotonic(), None
    with bar:
        task = bar.add_task("", total=len(labels))
        for done, label in enumerate(labels):
            bar.update(task, completed=done, description=label, refresh=True)
            if bar.disable and label != shown:
                errors.print(
                    f"[{done + 1}/{len(labels)}, {time.monotonic() - start:.0f} s] {label}",
                    soft_wrap=True,
                )
                shown = label
            yield next(source)


@contextmanager
def termination_as_interrupt() -> Iterator[None]:
    """Treat SIGTERM, with which CI cancels a job, like Ctrl-C."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
