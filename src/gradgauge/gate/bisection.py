"""Finding the commit behind each regression."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from gradgauge.core.errors import UsageError
from gradgauge.execution.tree import Tree
from gradgauge.gate.changes import Change, Regression, distinct_regressions, why_not_compared
from gradgauge.gate.comparison import Gate
from gradgauge.gate.trees import exported, repository
from gradgauge.git import GitError, git

_NOT_LOADED = ("suite", "import")
_TIMES = ("time", "mean_time")


@dataclass(frozen=True)
class Blame:
    """A regression, and the commit that brought it."""

    change: Change
    regression: Regression
    suspects: tuple[str, ...]  # As `first_bad` gives them.


def bisect(gate: Gate, good: Tree, bad: Tree) -> list[Blame]:
    """Compare the two ends, and then search for the first bad commit of each regression."""
    commits = _commits_between(gate, good, bad)
    changes = gate.compare(good, bad)
    regressed = distinct_regressions(changes)
    if not regressed and (doubt := why_not_compared(changes)):
        raise UsageError(doubt)
    narrow = gate.narrowed_to([change for change, _, _ in regressed])

    @cache
    def against_good(commit: str, timed: bool) -> list[Change]:
        with exported(gate.project, commit[:12]) as tree:
            return narrow.compare(good, tree, timed=timed)

    def blame(change: Change, regression: Regression) -> Blame:
        def is_bad(commit: str) -> bool | None:
            changes = against_good(commit, regression.metric in (*_TIMES, "tracked"))
            middle = next((each for each in changes if each.key == change.key), None)
            if middle is None:  # A further case that is as it was, unless its subject is broken.
                lost = (c for c in changes if c.subject == change.subject and not c.comparable)
                return None if any(lost) else False
            return _shows(middle, change, regression)

        return Blame(change, regression, first_bad(commits, is_bad))

    return [blame(change, regression) for change, regression, _ in regressed]


def first_bad(commits: list[str], is_bad: Callable[[str], bool | None]) -> tuple[str, ...]:
    """Return the first bad commit, preceded by any just before it that cannot be judged.

    Args:
        commits: The oldest comes first. Its parent is good, and the last commit is bad.
        is_bad: Judges one commit, and returns None if it cannot tell.

    >>> first_bad(list("abcd"), {"a": False, "b": None, "c": True}.get)
    ('b', 'c')
    """
    good, bad = -1, len(commits) - 1
    skipped: set[int] = set()
    while candidates := [index for index in range(good + 1, bad) if index not in skipped]:
        middle = candidates[len(candidates) // 2]
        verdict = is_bad(commits[middle])
        if verdict is None:
            skipped.add(middle)
        elif verdict:
            bad = middle
        else:
            good = middle
    return tuple(commits[good + 1 : bad + 1])


def _shows(middle: Change, end: Change, regression: Regression) -> bool | None:
    """Tell whether a commit in the middle has the regression. None means that it is unknown."""
    if middle.head.stage in _NOT_LOADED and end.head.stage not in _NOT_LOADED:
        return None
    metrics = [each.metric for each in middle.regressions()]
    if regression.metric == "status":
        return middle.head.status == end.head.status and "status" in metrics
    if not middle.comparable:
        return None
    if regression.metric in _TIMES:
        # The commit is on one side of a known step, so the nearer side decides.
        time = (regression.metric == "mean_time" and middle.mean_time) or middle.time
        return None if time is None else time.ratio > math.sqrt(float(regression.head))
    if regression.metric == "results":
        return "results" in metrics
    sought = (regression.metric, regression.detail)
    return any((each.metric, each.detail) == sought for each in middle.regressions())


def _commits_between(gate: Gate, good: Tree, bad: Tree) -> list[str]:
    """Return the commits along the first parents that touch the source, oldest first."""
    assert gate.project.root is not None
    top = repository(gate.project)
    source = gate.project.root / (gate.project.source if gate.project.build is None else ".")
    try:
        git(top, "merge-base", "--is-ancestor", str(good.commit), str(bad.commit))
    except GitError:
        raise UsageError(
            f"{good.label} is not an ancestor of {bad.label}. Give the older commit first; in a "
            "shallow clone, run: git fetch --unshallow"
        ) from None
    span = f"{good.commit}..{bad.commit}"
    # A link may lead out of the source, and then any commit may change it.
    linked = any(path.is_symlink() for path in Path(bad.folder).rglob("*"))
    touching = () if linked else ("--", str(source.resolve()))
    commits = git(top, "rev-list", "--reverse", "--first-parent", span, *touching).split()
    if not commits:
        raise UsageError(f"no commit from {good.label} to {bad.label} changes {source}")
    return commits
