"""One report for all the ranks of a distributed audit, beside the folder that each rank has."""

import os
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from gradgauge.results import store
from gradgauge.results.store import Run

_PATIENCE_SECONDS, _POLL_SECONDS = 60, 0.2
_COUNTS = ("checked", "unchecked", "repeats", "flops", "checked_flops")


def gathered(out: Path, since: float) -> Run | None:
    """Wait for this host's other ranks, and return the joint run of all that have ended.

    Only files written after `since` count, since older ones are of another job.
    """
    expected = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ["WORLD_SIZE"])
    end = time.monotonic() + _PATIENCE_SECONDS
    while len(files := _fresh(out, since)) < expected and time.monotonic() < end:
        time.sleep(_POLL_SECONDS)
    runs = {int(file.parent.name.removeprefix("rank")): store.read_run(file) for file in files}
    return joined(runs) if runs else None


def is_reported(out: Path, run: Run, since: float) -> bool:
    """Tell whether another rank has written the report on all of these ranks already."""
    file = out / store.FILE_NAME
    if not (file.exists() and file.stat().st_mtime > since):
        return False
    reported = store.read_run(file).environment.get("audit", {}).get("ranks", ())
    return set(run.environment["audit"]["ranks"]) <= set(reported)


def _fresh(out: Path, since: float) -> list[Path]:
    return [f for f in out.glob(f"rank[0-9]*/{store.FILE_NAME}") if f.stat().st_mtime > since]


def joined(runs: dict[int, Run]) -> Run:
    """Return the ranks' results as one run. A failure comes first, and names its rank."""
    first, results, counts = runs[min(runs)], [], Counter[str]()
    for rank, run in sorted(runs.items()):
        counts.update({key: run.environment["audit"].get(key, 0) for key in _COUNTS})
        for result in run.results:
            setting = replace(result.setting, workload=f"rank {rank} {result.setting.workload}")
            results.append(
                replace(result, setting=setting, site=(result.site or {}) | {"rank": rank})
            )
    facts = first.environment["audit"] | dict(counts) | {"ranks": sorted(runs)}
    facts["problems"] = [
        f"on rank {rank}, {problem}"
        for rank, run in sorted(runs.items())
        for problem in run.environment["audit"]["problems"]
    ]
    notes = [note for run in runs.values() for note in run.environment["notes"]]
    environment = first.environment | {"audit": facts, "notes": list(dict.fromkeys(notes))}
    # A NaN that one rank makes comes to the others with the gradients, and has no maker there.
    results.sort(key=lambda r: (not r.fails_the_run, r.setting.routine in ("gradient", "weight")))
    return Run(environment, results, all(run.complete for run in runs.values()), "audit")
