"""Saying why a case has regressed, from profiles of both versions.

The profiles are taken after the verdict, by pairs of workers that take turns as they do for timing.
A part's rise is what it shows in nearly all of those turns. A part that costs more because it is
called more often is seldom the cause itself, so its rise is passed up to the caller in which the
extra calls begin. The rises are then ranked.
"""

import difflib
import linecache
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gradgauge.metrics.profiling import Profile
from gradgauge.metrics.timing import median_interval
from gradgauge.results.causes import Cause

_MOST_CAUSES, _SMALLEST_SHARE = 3, 0.05
_SAME_COUNT = 1e-6


@dataclass(frozen=True)
class Version:
    """One side's profiles of one case.

    Args:
        profiles: One for each turn.
        folders: For each folder with the user's code, its path in the project.
    """

    profiles: Sequence[Profile]
    folders: dict[str, str]

    def key(self, name: str) -> str:
        """Return the name by which both sides know a part."""
        file, colon, function = name.rpartition(":")
        return f"{self._short(file)}:{function}" if colon else name

    def _short(self, file: str) -> str:
        for folder, place in self.folders.items():
            if file.startswith(f"{folder}/"):
                return Path(place, file[len(folder) + 1 :]).as_posix()
        return file.rpartition("site-packages/")[2]

    @cached_property
    def amounts(self) -> list[dict[str, float]]:
        found = [defaultdict[str, float](float) for _ in self.profiles]
        for amounts, profile in zip(found, self.profiles, strict=True):
            for name, *_, amount in profile.rows:
                amounts[self.key(name)] += amount
        return [*found]

    @cached_property
    def sites(self) -> dict[str, dict[tuple[str, int], tuple[float, float]]]:
        """For each part, the median calls and amount at each caller and line."""
        seen = defaultdict[tuple[str, str, int], list[tuple[float, float]]](list)
        for profile in self.profiles:
            for name, caller, line, calls, amount in profile.rows:
                seen[self.key(name), self.key(caller), line].append((calls, amount))
        found = defaultdict[str, dict[tuple[str, int], tuple[float, float]]](dict)
        for (name, caller, line), figures in seen.items():
            figures += [(0, 0)] * (len(self.profiles) - len(figures))
            calls, amount = map(statistics.median, zip(*figures, strict=True))
            found[name][caller, line] = calls, amount
        return found

    def calls(self, name: str, caller: str | None = None) -> float:
        sites = self.sites.get(name, {}).items()
        return sum(calls for (other, _), (calls, _) in sites if caller in (None, other))

    @cached_property
    def functions(self) -> dict[str, tuple[str, int, int]]:
        """Each function's file, and its first and last line."""
        spans = (item for profile in self.profiles for item in profile.spans.items())
        return {self.key(name): (name.rpartition(":")[0], *span) for name, span in spans}

    def text(self, function: str, line: int) -> str:
        return linecache.getline(self.functions.get(function, ("",))[0], line).strip()

    def body(self, function: str) -> list[str]:
        _, first, last = self.functions.get(function, ("", 1, 0))
        return [self.text(function, line) for line in range(first, last + 1)]


def find_causes(base: Version, head: Version, difference: float | None) -> list[Cause]:
    """Return the main causes of a difference in seconds or bytes, the largest first.

    Without a difference, return the calls that have become more or fewer.
    """
    if difference is None:
        return list(_changed_counts(base, head))[:_MOST_CAUSES]
    return _ranked(base, head, difference, sure=True) or _ranked(base, head, difference, sure=False)


def _ranked(base: Version, head: Version, difference: float, *, sure: bool) -> list[Cause]:
    rises, credits = _rises(base, head, sure), defaultdict[str, dict[str, float]](dict)
    for name, rise in rises.items():
        if rise > 0:
            credits[_origin(name, base, head)][name] = rise
    totals = {name: sum(parts.values()) for name, parts in credits.items()}
    for name in (name for name in totals if ":" in name and not base.calls(name)):
        # A new function may only have taken over work from its caller.
        totals[name] += min(rises.get(_busiest_site(name, base, head)[0], 0), 0)
    whole = max(difference, sum(total for total in totals.values() if total > 0))
    causes = []
    for name in sorted(totals, key=totals.__getitem__, reverse=True)[:_MOST_CAUSES]:
        if (share := totals[name] / whole) >= _SMALLEST_SHARE:
            largest = max(credits[name], key=credits[name].__getitem__)
            mostly = _shown(largest) if largest != name else ""
            causes.append(Cause(*_described(name, base, head), totals[name], share, mostly, sure))
    return causes


def _rises(base: Version, head: Version, sure: bool) -> dict[str, float]:
    """Return by how much each part's own amount has changed: for `sure`, beyond its noise."""
    found = {}
    for name in {*base.sites, *head.sites}:
        turns = zip(base.amounts, head.amounts, strict=True)
        changes = [now.get(name, 0) - before.get(name, 0) for before, now in turns]
        median, low, high = median_interval(changes)
        # A large part's noise can exceed a small cause, so only the certain share of it counts.
        certain = median if _more_calls(name, base, head) else max(low, 0) + min(high, 0)
        found[name] = certain if sure else median
    return found


def _more_calls(name: str, base: Version, head: Version) -> bool:
    return head.calls(name) > base.calls(name) + _SAME_COUNT


def _origin(name: str, base: Version, head: Version) -> str:
    """Follow extra calls up through the callers that only pass them on."""
    seen = {name}
    while _more_calls(name, base, head):
        caller, _ = _busiest_site(name, base, head)
        if not caller or caller in seen or not _more_calls(caller, base, head):
            break
        if before := base.calls(caller):
            passed_on = base.calls(name, caller) / before * (head.calls(caller) - before)
            if 2 * passed_on < head.calls(name, caller) - base.calls(name, caller):
                break
        seen.add(name := caller)
    return name


def _busiest_site(name: str, base: Version, head: Version) -> tuple[str, int]:
    """Return the caller and line at which a part has risen most.

    Lines are matched by their text, since their numbers move. Of two alike, the later is new.
    """
    figure = 0 if _more_calls(name, base, head) else 1
    before, rises = defaultdict[tuple[str, str], float](float), {}
    for (caller, line), figures in base.sites.get(name, {}).items():
        before[caller, base.text(caller, line)] += figures[figure]
    for (caller, line), figures in sorted(head.sites.get(name, {}).items()):
        matched = min(before[key := (caller, head.text(caller, line))], figures[figure])
        before[key] -= matched
        rises[caller, line] = bool(caller), figures[figure] - matched
    return max(rises, key=rises.__getitem__, default=("", 0))


def _described(name: str, base: Version, head: Version) -> tuple[str, float, float, str, str]:
    caller, line = _busiest_site(name, base, head)
    if name in head.functions and not (caller and _more_calls(name, base, head)):
        caller, line = name, _first_changed_line(name, base, head)
    place = f"{caller.rpartition(':')[0]}:{line}" if caller else ""
    within = _shown(caller) if caller != name else ""
    return _shown(name), base.calls(name), head.calls(name), place, within


def _first_changed_line(function: str, base: Version, head: Version) -> int:
    edits = difflib.SequenceMatcher(None, base.body(function), body := head.body(function))
    changed = (
        line
        for kind, _, _, start, stop in edits.get_opcodes()
        for line in range(start, stop)
        if kind != "equal" and body[line] and not body[line].startswith("#")
    )
    return head.functions[function][1] + next(changed, 0)


def _changed_counts(base: Version, head: Version) -> Iterator[Cause]:
    names = sorted({*base.sites, *head.sites})
    changes = {name: head.calls(name) - base.calls(name) for name in names}
    changed = [name for name in names if abs(changes[name]) > _SAME_COUNT]
    changed.sort(key=lambda name: (changes[name] < 0, -abs(changes[name])))
    # An operator tells more of a result than the Python around it.
    for name in sorted(changed, key=lambda name: not name.startswith("aten.")):
        yield Cause(*_described(name, base, head))


def _shown(name: str) -> str:
    return name.rpartition(":")[2].replace(".<locals>", "")
