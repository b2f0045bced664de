"""Saving a recorded call that fails, so that it can be passed around without the training data.

The fault is first tried on generated values. If it shows there, the case goes under `cases/`.
Otherwise the real values are kept, under `private/`, which only the owner can read.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from gradgauge.cases import Group
from gradgauge.core.errors import UsageError
from gradgauge.core.files import PRIVATE, read_json, writing_privately
from gradgauge.numerics.checks import WORST
from gradgauge.reproducing.cutting import is_same_fault, shrink_recorded
from gradgauge.reproducing.lookalikes import lookalikes
from gradgauge.reproducing.recorded import FORMAT, RecordedCall, decode_recorded, write_recorded
from gradgauge.reproducing.scripts import remove_stored_commands
from gradgauge.results.records import Result
from gradgauge.results.store import CASES, REPLAY

Announce = Callable[[str | None], None]
_SECONDS_TO_SHRINK = 60


def replay_and_shrink(path: Path, group: Group, out: Path, announce: Announce) -> Result:
    """Replay the saved case. If it fails, save the smallest case that does in the folder `out`."""
    remove_stored_commands()
    case = decode_recorded(path, read_json(path))
    torch.set_num_threads(group.setting.threads)
    small, result = case_to_save([case], group.setting.device, _SECONDS_TO_SHRINK, 0, announce)
    if result.status == "failed":
        result.saved_case = str(save_case(small, out))
    return replace(result, setting=group.setting, inputs={"elements": small.elements})


def case_to_save(
    cases: Sequence[RecordedCall],
    device: str,
    seconds: float,
    small_enough: int,
    announce: Announce = lambda variant: None,
) -> tuple[RecordedCall, Result]:
    """Return a small form of the first case that fails again, and its result.

    It has generated values if the same fault shows on those. If no case fails again, the first is
    returned as it is.
    """
    for case in cases:
        result = case.evaluated(device, announce=announce)
        if result.status == "failed":
            found = next(_generated(case, result, device, announce), (case, result))
            return shrink_recorded(*found, device, seconds, small_enough, announce)
    return cases[0], result


def save_case(case: RecordedCall, out: Path) -> Path:
    """Write the case to the folder inside `out` that suits its values, and return its path."""
    return write_recorded(case, out / (CASES if case.generated else PRIVATE))


def move_real_cases(out: Path) -> None:
    """Move the real values that earlier releases saved under `cases/` to the private folder."""
    for path in [*out.glob(f"{CASES}/*.json"), *out.glob(f"{REPLAY}/{CASES}/*.json")]:
        with suppress(UsageError, OSError):
            stored = read_json(path)
            if (
                isinstance(stored, dict)
                and stored.get("format") == FORMAT
                and "generated" not in stored
            ):
                with writing_privately(path.parents[1] / PRIVATE / path.name) as file:
                    file.write(path.read_bytes())
                path.unlink()


def _generated(
    case: RecordedCall, result: Result, device: str, announce: Announce
) -> Iterator[tuple[RecordedCall, Result]]:
    fault = result.decisive_check
    assert fault is not None
    for call in () if case.generated else lookalikes(case.call):
        candidate = replace(case, call=call, generated=True)
        found = (outcome := candidate.evaluated(device, announce=announce)).decisive_check
        # Values outside the domain give NaN, which is another fault than an inexact result.
        if (
            found
            and is_same_fault(found, fault, 1)
            and (found.bound_used < WORST) == (fault.bound_used < WORST)
        ):
            yield replace(candidate, finding=outcome.reason), outcome
