"""A worker's signs of life, by which its parent tells slow work from a hang.

They lie in shared memory, so that giving one wakes no other process during a timing. Outside a
worker nobody reads them.
"""

from typing import Any

BEATS, ACTIVITY, PATIENCE = range(3)
# Two activities. Any other is the index of the variant that runs, or of the module being imported.
LOADING, SHARED_WORK = -2, -1
START = (0.0, LOADING, 0.0)

_cells: Any = list(START)


def attach(cells: Any) -> None:
    global _cells
    _cells = cells


def beat(activity: int | None = None) -> None:
    """Show that the work goes on, and say what it is if that has changed."""
    _cells[BEATS] += 1
    if activity is not None:
        _cells[ACTIVITY] = activity


def allow(seconds: float | None) -> None:
    """Set how long the next beat may take. With None, the parent's own limit holds."""
    _cells[PATIENCE] = seconds or 0.0
    beat()
