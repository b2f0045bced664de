"""Putting what was measured in order: git's where the repository is at hand, else by date."""

import bisect
import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from gradgauge.git import GitError, git
from gradgauge.results.tables import JOB, PLACE

_WIDEST_USUAL = 0.25  # An interval, as a share of its time.


@dataclass(frozen=True)
class Revision:
    commit: str
    dirty: bool
    subject: str
    number: int = -1  # Its place among the revisions.
    link: str = ""  # To its page at the remote.

    @property
    def label(self) -> str:
        return self.commit[:8] + "+" * self.dirty


def in_order(table: pd.DataFrame, folders: Iterable[Path]) -> tuple[pd.DataFrame, list[Revision]]:
    """Sort the table by revision, and add a column `revision` that indexes the returned list."""
    origins = table[["commit", "dirty", "date"]].drop_duplicates()
    dates = pd.to_datetime(origins.date, utc=True, errors="coerce", format="ISO8601")
    origins["moment"] = [0.0 if pd.isna(date) else date.timestamp() for date in dates]
    origins = origins.sort_values("moment", kind="stable")
    log, remote = _log(set(origins.commit), folders)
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
    revisions = [
        Revision(
            c, dirty, log.get(c, (0, ""))[1], number, f"{remote}{c}" * bool(remote and c in log)
        )
        for (_, _, c, dirty, _), number in numbers.items()
    ]
    ordered = table.merge(origins, on=["commit", "dirty", "date"])
    ordered = ordered.sort_values(["revision", "moment"], kind="stable", ignore_index=True)
    return ordered.drop(columns="moment"), revisions


def at_latest(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the last commit that each source measured on each machine and device."""
    last = table.groupby(["source", "machine", "device"])[["commit", "dirty"]].transform("last")
    return table[(table.commit == last.commit) & (table.dirty == last.dirty)]


def without_noisy_repeats(table: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """A later run of a commit replaces an earlier one, unless its times are far less certain.

    It also gives the number of cases that were set aside.
    """
    setting = [*JOB, *PLACE, "flags", "commit", "dirty"]
    times = table[table.metric == "time"]
    if times.groupby(["source", "machine", "commit"]).date.nunique().le(1).all():
        return table, 0
    widths = times.assign(width=(times.high - times.low) / times.value)
    runs = widths.groupby([*setting, "date"], dropna=False, sort=False).width.max()
    best = runs.groupby(setting, dropna=False).transform("min")
    noisy = runs[runs > (2 * best).clip(lower=_WIDEST_USUAL)].reset_index()
    marked = table.merge(noisy, how="left", on=[*setting, "date"]).width.notna().to_numpy()
    marked = marked & ~table.status.isin(["failed", "error"]).to_numpy()
    return table[~marked], table.case_id[marked].nunique()


def _log(commits: set[str], folders: Iterable[Path]) -> tuple[dict[str, tuple[float, str]], str]:
    """Return each commit's time and subject, oldest first, from the repository that knows most."""
    best: dict[str, tuple[float, str]] = {}
    tops, remote = set(), ""
    for folder in folders:
        with suppress(GitError):
            if (top := git(folder, "rev-parse", "--show-toplevel")) in tops:
                continue
            tops.add(top)
            options = ("--all", "--reflog", "--topo-order", "--reverse", "--no-show-signature")
            text = git(folder, "log", *options, "-z", "--format=%H %ct %s")
            entries = (entry.split(" ", 2) for entry in text.split("\0") if entry[:40] in commits)
            known = {commit: (float(moment), subject) for commit, moment, subject in entries}
            if len(known) > len(best):
                best, remote = known, ""
                remote = commit_pages(git(folder, "ls-remote", "--get-url"))
    return best, remote


def commit_pages(remote: str) -> str:
    """Return the start of a commit's web address, without any user name or token.

    A remote that is a local path gives an empty string.
    """
    web = r"(https?)://(?:[^/]*@)?([\w.:-]+)/"
    ssh = r"(?:(?:ssh|git)://(?:[^/]*@)?([\w.-]+)(?::\d+)?/|(?:[^/:]*@)?([\w-]+\.[\w.-]+):)"
    if not (found := re.fullmatch(rf"(?:{web}|{ssh})([\w./~-]+?)(?:\.git)?/?", remote)):
        return ""
    scheme, *hosts, path = found.groups()
    host = next(filter(None, hosts))
    return f"{scheme or 'https'}://{host}/{path}/commit{'s' * ('bitbucket' in host)}/"
