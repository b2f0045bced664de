"""Saving a recorded call that fails, so that it can be passed around without the training data.

The fault is first tried on generated values. If it shows there, the case goes under `cases/`.
Otherwise the real values are kept, under `private/`, which only the owner can read.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from gradgauge.cases import Group
from gradgauge.core.errors import UsageError
from gradgauge.core.files import PRIVATE, read_json, writing_privately
from gradgauge.reproducing.lookalikes import lookalikes
from gradgauge.reproducing.recorded import RecordedCall
from gradgauge.reproducing.saved_case import is_recorded, read_case, write_case
from gradgauge.reproducing.scripts import remove_stored_commands
from gradgauge.reproducing.shrinkable import RecordedInput
from gradgauge.reproducing.shrinking import Fault, shrink
from gradgauge.results.records import Result
from gradgauge.results.store import CASES, REPLAY

Announce = Callable[[str | None], None]
_SECONDS_TO_SHRINK = 60


def replay_and_shrink(path: Path, group: Group, out: Path, announce: Announce) -> Result:
    """Replay the saved case. If it fails, save the smallest case that does in the folder `out`."""
    remove_stored_commands()
    case = read_case(path)
    assert isinstance(case, RecordedCall)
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
            return _shrunk(*found, device, seconds, small_enough, announce)
    return cases[0], result


def save_case(case: RecordedCall, out: Path) -> Path:
    """Write the case to the folder inside `out` that suits its values, and return its path."""
    return write_case(case, out / (CASES if case.generated else PRIVATE))


def move_real_cases(out: Path) -> None:
    """Move the real values that earlier releases saved under `cases/` to the private folder."""
    for path in [*out.glob(f"{CASES}/*.json"), *out.glob(f"{REPLAY}/{CASES}/*.json")]:
        with suppress(UsageError, OSError):
            if is_recorded(stored := read_json(path)) and "generated" not in stored:
                with writing_privately(path.parents[1] / PRIVATE / path.name) as file:
                    file.write(path.read_bytes())
                path.unlink()


def _generated(
    case: RecordedCall, result: Result, device: str, announce: Announce
) -> Iterator[tuple[RecordedCall, Result]]:
    fault = Fault(result, share_kept=0)
    for call in () if case.generated else lookalikes(case.call):
        candidate = replace(case, call=call, generated=True)
        if fault.shows_in(outcome := candidate.evaluated(device, announce=announce)):
            yield replace(candidate, finding=outcome.reason), outcome


def _shrunk(
    case: RecordedCall,
    result: Result,
    device: str,
    seconds: float,
    small_enough: int,
    announce: Announce,
) -> tuple[RecordedCall, Result]:
    fault, end = Fault(result), time.monotonic() + seconds

    def still_fails(proposal: RecordedInput) -> bool:
        nonlocal case, result
        if shows := fault.shows_in(outcome := proposal.case.evaluated(device, announce=announce)):
            case, result = replace(proposal.case, finding=outcome.reason), outcome
        return shows

    def done() -> bool:
        return case.elements <= small_enough or time.monotonic() > end

    shrink(RecordedInput(case), still_fails, done)
    return case, result
