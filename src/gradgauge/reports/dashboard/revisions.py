"""Putting what was measured in order: git's where the repository is at hand, else by date."""

import bisect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from gradgauge.git import GitError, git


@dataclass(frozen=True)
class Revision:
    commit: str
    dirty: bool
    subject: str

    @property
    def label(self) -> str:
        return self.commit[:8] + "+" * self.dirty


def in_order(table: pd.DataFrame, folders: Iterable[Path]) -> tuple[pd.DataFrame, list[Revision]]:
    """The table sorted, with a column `revision` that indexes the list."""
    origins = table[["commit", "dirty", "date"]].drop_duplicates()
    dates = pd.to_datetime(origins.date, utc=True, errors="coerce", format="ISO8601")
    origins["moment"] = [0.0 if pd.isna(date) else date.timestamp() for date in dates]
    origins = origins.sort_values("moment", kind="stable")
    log = _log(set(origins.commit), folders)
    ranks = {commit: rank for rank, commit in enumerate(log)}
    latest_so_far = list(itertools.accumulate((moment for moment, _ in log.values()), max))

    first_seen: dict[str, float] = {}
    places = []
    for commit, dirty, moment in zip(origins.commit, origins.dirty, origins.moment, strict=True):
        # With uncommitted changes, or without a commit, each run is a revision of its own.
        own = moment if dirty or commit == "unknown" else 0.0
        if commit in ranks:
            places.append((ranks[commit], 0.0, commit, dirty, own))
        else:
            seen = first_seen.setdefault(commit, moment)
            places.append((bisect.bisect(latest_so_far, seen) - 1, seen + 1, commit, dirty, own))
    numbers = {place: number for number, place in enumerate(sorted(set(places)))}
    origins["revision"] = [numbers[place] for place in places]
    revisions = [Revision(c, dirty, log.get(c, (0, ""))[1]) for _, _, c, dirty, _ in numbers]
    ordered = table.merge(origins, on=["commit", "dirty", "date"])
    ordered = ordered.sort_values(["revision", "moment"], kind="stable", ignore_index=True)
    return ordered.drop(columns="moment"), revisions


def at_latest(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of the last commit that each source measured on each machine and device."""
    last = table.groupby(["source", "machine", "device"])[["commit", "dirty"]].transform("last")
    return table[(table.commit == last.commit) & (table.dirty == last.dirty)]


def _log(commits: set[str], folders: Iterable[Path]) -> dict[str, tuple[float, str]]:
    """Time and subject of the commits, oldest first, from the repository that knows most."""
    best: dict[str, tuple[float, str]] = {}
    tops = set()
    for folder in folders:
        try:
            if (top := git(folder, "rev-parse", "--show-toplevel")) in tops:
                continue
            tops.add(top)
            options = ("--all", "--reflog", "--topo-order", "--reverse", "--no-show-signature")
            text = git(folder, "log", *options, "-z", "--format=%H %ct %s")
        except GitError:
            continue
        entries = (entry.split(" ", 2) for entry in text.split("\0") if entry[:40] in commits)
        known = {commit: (float(moment), subject) for commit, moment, subject in entries}
        best = max(best, known, key=len)
    return best
