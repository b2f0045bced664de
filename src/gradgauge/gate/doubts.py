"""Finding what the gate did not really compare, although nothing failed."""

import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from gradgauge.cases import matching
from gradgauge.core.errors import NOT_DECLARED, Unavailable, UsageError
from gradgauge.declarations.project import Project
from gradgauge.execution.tree import Tree
from gradgauge.gate.changes import REMOVED, REWRITTEN, Change
from gradgauge.gate.layout import TESTS
from gradgauge.gate.sides import Side
from gradgauge.gate.trees import repository
from gradgauge.git import GitError, git
from gradgauge.results.records import Result
from gradgauge.results.watching import PACKAGE

_REMEDY = "Set `source` under [tool.gradgauge] to a folder that holds all of your packages"


@dataclass(frozen=True)
class History:
    """All that a comparison asks of git, so that it can run where the repository is not."""

    top: Path
    changed: frozenset[str]  # The files that differ between the two versions, relative to `top`.
    accepted_before: dict[str, str]  # The base's own table `accept`.
    # For each changed module, its top-level package. An installed copy of that would hide it.
    packages: dict[str, str]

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
        names = frozenset(changed.split("\0"))
        return cls(top, names, earlier, {name: _package_of(top / name) for name in names})


def why_unlike(change: Change, base: Side, head: Side) -> str:
    """Return why the two sides have not measured the same thing. A new subject is no reason."""
    before, after = change.base, change.head
    gaps = "".join(f". Perhaps because {gap}" for gap in {*base.tree.gaps, *head.tree.gaps})
    if head.is_a_benchmark(change.case):
        return _why_no_like_benchmarks(change, gaps)
    if not after.measurable:
        neither = gaps and not before.measurable
        return f"it runs on neither side: {after.reason}{gaps}" if neither else ""
    if before.blames_the_setup and after.checked and not before.outputs:
        return f"at the base {before.reason}{gaps}"
    if before.stage == "import" or (change.is_new and base.tree.gaps != head.tree.gaps):
        return f"at the base it {'is missing: ' * change.is_new}{before.reason}{gaps}"
    own = any(side.uses_its_own_suite(change.case) for side in (base, head))
    if own and change.comparable and _work(before) != _work(after):
        return "only each version's own suite reaches it, and their workloads differ"
    return ""


def _why_no_like_benchmarks(change: Change, gaps: str) -> str:
    before, after = change.base, change.head
    if after.reason == NOT_DECLARED != before.reason:
        return REMOVED
    if after.status == "error" and before.status == "error":
        return "" if after.known else f"it runs on neither side: {after.reason}{gaps}"
    if after.measurable and before.stage:
        return f"at the base it {before.reason}{gaps}"
    if change.comparable and _work(before) != _work(after):
        return REWRITTEN
    return ""


def why_no_benchmark_reaches(changes: list[Change], project: Project) -> str:
    """Return a doubt if no benchmark has imported the packages. One may time only a rival."""
    ran = [change.head for change in changes if change.comparable]
    # What `timeraw_` starts is another process, whose imports are not recorded.
    if any(x.imported or x.metrics.keys() == {"first_call_time"} for x in ran):
        return ""
    return f"no benchmark imports anything from the folder {project.source!r}. {_REMEDY}"


def why_beyond_reach(change: Change, project: Project, history: History, head: Side) -> str:
    """Return why the subject's code did not come from each side's own version, if it did not."""
    if not change.comparable:
        return ""
    files = {*(change.base.executed or ()), *(change.head.executed or ())}
    inside = {name for name in files if not Path(name).is_absolute()} - {*head.tree.generated}
    is_a_benchmark = head.is_a_benchmark(change.case)
    if not (inside or is_a_benchmark or (project.build is not None and change.head.imported)):
        return (
            f"it runs no tracked code from the folder {project.source!r}, so no commit could "
            f"change it. {_REMEDY}"
        )
    top, suites = history.top, [*filter(None, [project.suite]), *project.existing_paths]
    outside = {Path(name) for name in files - inside}
    installed = {name.removeprefix(PACKAGE) for name in files if name.startswith(PACKAGE)}
    for name in sorted(history.changed):
        path = top / name
        if path not in outside and history.packages[name] not in installed:
            continue
        is_a_test = is_a_benchmark and TESTS.intersection([*Path(name).parts, path.stem])
        if not (is_a_test or any(map(path.is_relative_to, suites))):
            return (
                f"it runs {name}, which has changed but lies outside the folder "
                f"{project.source!r}. {_REMEDY}"
            )
    return ""


def removed(project: Project, base: Side, head: Side) -> Iterator[Change]:
    """Yield a change for each subject that the base declares and the head does not."""
    before, after = base.declared or {}, head.declared
    for subject, setting in before.items():
        if setting and after is not None and subject not in after:
            old, new = (Result(setting, subject[1], "subject") for _ in range(2))
            new.abandon(Unavailable(NOT_DECLARED))
            yield Change(old, new, project.thresholds_for(subject[0]), doubt=REMOVED)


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
            # With --optimizer, --function or --pytest, the table may be about the suite's routines.
            if pattern not in project.accepted or base.declared is not None:
                raise UsageError(f"cannot accept a change: {error}") from None
    return found


def _package_of(file: Path) -> str:
    folders = [*takewhile(lambda folder: (folder / "__init__.py").exists(), file.parents)]
    return folders[-1].name if folders and file.suffix == ".py" else ""


def _work(result: Result) -> object:
    return result.inputs and (result.inputs["elements"], result.inputs["options"])
