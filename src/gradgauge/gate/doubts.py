"""Finding what the gate did not really compare, although nothing failed."""

import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gradgauge.cases import matching
from gradgauge.core.errors import Unavailable, UsageError
from gradgauge.declarations.project import Project
from gradgauge.execution.tree import Tree
from gradgauge.gate.changes import Change
from gradgauge.gate.sides import Side
from gradgauge.gate.trees import repository
from gradgauge.git import GitError, git
from gradgauge.results.records import Result

_REMEDY = "Set `source` under [tool.gradgauge] to a folder that holds all of your packages"


@dataclass(frozen=True)
class History:
    """All that a comparison asks of git, so that it can run where the repository is not."""

    top: Path
    changed: frozenset[str]  # The files that differ between the two versions, relative to `top`.
    accepted_before: dict[str, str]  # The base's own table `accept`.

    @classmethod
    def of(cls, project: Project, base: Tree, head: Tree) -> "History":
        top, earlier = repository(project), {}
        commits = filter(None, (base.commit, head.commit))
        changed = git(
            top, "diff", "--name-only", "--no-renames", "--no-relative", "-z", *commits, "--"
        )
        with suppress(GitError, ValueError, KeyError):
            if project.file and base.commit:
                text = git(project.file.parent, "show", f"{base.commit}:./{project.file.name}")
                earlier = tomllib.loads(text.lstrip("\ufeff"))["tool"]["gradgauge"]["accept"]
        return cls(top, frozenset(changed.split("\0")), earlier)


def why_unlike(change: Change, base: Side, head: Side) -> str:
    """Return why the two sides have not measured the same thing. A new subject is no reason."""
    before, after = change.base, change.head
    gaps = "".join(f". Perhaps because {gap}" for gap in {*base.tree.gaps, *head.tree.gaps})
    if not after.measurable:
        neither = gaps and not before.measurable
        return f"it runs on neither side: {after.reason}{gaps}" if neither else ""
    if before.blames_the_setup and after.checked and not before.outputs:
        return f"at the base {before.reason}{gaps}"
    if before.stage == "import" or (change.is_new and base.tree.gaps != head.tree.gaps):
        return f"at the base it {'is missing: ' * change.is_new}{before.reason}{gaps}"
    own = any(side.uses_its_own_suite(change.subject) for side in (base, head))
    if own and change.comparable and _work(before) != _work(after):
        return "only each version's own suite reaches it, and their workloads differ"
    return ""


def why_beyond_reach(change: Change, project: Project, history: History, head: Side) -> str:
    """Return why the subject's code did not come from each side's own version, if it did not."""
    if not change.comparable:
        return ""
    files = {*(change.base.executed or ()), *(change.head.executed or ())}
    inside = {name for name in files if not Path(name).is_absolute()} - {*head.tree.generated}
    if not inside and not (project.build is not None and change.head.imported):
        return (
            f"it runs no tracked code from the folder {project.source!r}, so no commit could "
            f"change it. {_REMEDY}"
        )
    top = history.top
    for path in sorted(path for path in map(Path, files) if path.is_relative_to(top)):
        changed = path.relative_to(top).as_posix() in history.changed
        if changed and not path.is_relative_to(project.suite):
            return (
                f"it runs {path.relative_to(top)}, which has changed but lies outside the folder "
                f"{project.source!r}. {_REMEDY}"
            )
    return ""


def removed(project: Project, base: Side, head: Side) -> Iterator[Change]:
    """Yield a change for each subject that the base declares and the head does not."""
    before, after = base.declared or {}, head.declared
    for subject, setting in before.items():
        if setting and after is not None and subject not in after:
            old, new = (Result(setting, subject[1], "subject") for _ in range(2))
            new.abandon(Unavailable("this version does not declare it"))
            doubt = "the head no longer declares it"
            yield Change(old, new, project.thresholds_for(subject[0]), doubt=doubt)


def accepted(
    project: Project, history: History, base: Side, flags: Sequence[str], names: list[str]
) -> dict[str, str]:
    """Return the user's reason for each routine whose change is accepted.

    An entry that the base's table has too was meant for an earlier change, and does not count.
    """
    earlier = history.accepted_before
    reasons = {name: why for name, why in project.accepted.items() if earlier.get(name) != why}
    reasons |= {name.strip(): "It is named by --accept." for x in flags for name in x.split(",")}
    found: dict[str, str] = {}
    for pattern, reason in reasons.items():
        try:
            found |= dict.fromkeys(matching("routine", [pattern], names), reason)
        except UsageError as error:
            # With --optimizer or --function, the table may be about the suite's routines.
            if pattern not in project.accepted or base.declared is not None:
                raise UsageError(f"cannot accept a change: {error}") from None
    return found


def _work(result: Result) -> object:
    return result.inputs and (result.inputs["elements"], result.inputs["options"])
