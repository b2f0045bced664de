"""What to watch, as plain data."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gradgauge.core.errors import UsageError


@dataclass(frozen=True)
class Settings:
    out: str
    first: int = 1
    last: int = 3
    known: Sequence[str] = ()
    save_inputs: Sequence[str] = ()
    until_nan: bool = False  # Watch the first step that is not finite, in place of the chosen ones.


def step_range(steps: int | str | range) -> tuple[int, int]:
    """The first and the last optimizer step to watch, counted from 1."""
    first, last = 0, 0
    if isinstance(steps, range):
        first, last = steps.start if steps.step == 1 else 0, steps.stop - 1
    elif match := re.fullmatch(r"(?:(\d+)\s*(?:[-:\u2013]|\.\.)\s*)?(\d+)", str(steps).strip()):
        first, last = int(match[1] or 1), int(match[2])
    if not 1 <= first <= last:
        raise UsageError(
            "steps are a count such as 3, or a range such as 100-102, in which the first step is "
            f"1; got {steps!r}"
        )
    return first, last


def of_this_rank(out: Path) -> Path:
    """Return the folder of this process. Each rank of a distributed job has its own."""
    several = int(os.environ.get("WORLD_SIZE") or 1) > 1
    return out / f"rank{os.environ.get('RANK')}" if several else out


def names(given: str | Sequence[str] | None) -> list[str]:
    texts = [given] if isinstance(given, str) else given or ()
    return [part.strip() for text in texts for part in text.split(",") if part.strip()]
