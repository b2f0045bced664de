"""Running git. Nothing here writes to the user's repository."""

import os
from pathlib import Path

from gradgauge.core import processes
from gradgauge.core.errors import UsageError

_SET_FOR_HOOKS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")


class GitError(UsageError):
    """git is missing, or has exited with an error."""


def git(folder: Path, *arguments: str, stdin: str = "", **environment: str) -> str:
    """Run git in `folder` with further environment variables, and return what it prints."""
    # Without optional locks, `git status` leaves the index as it is.
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        finished = processes.run(command, stdin, outside_a_hook() | environment)
    except OSError as error:
        raise GitError(f"cannot run git: {error.strerror}") from None
    if finished.status:
        raise GitError(f"git in {folder}: {finished.err.strip()}")
    return finished.out.rstrip("\n")


def outside_a_hook() -> dict[str, str]:
    """Return this process's variables, without those that tie git to one repository and folder."""
    return {name: value for name, value in os.environ.items() if name not in _SET_FOR_HOOKS}


def resolve(folder: Path, revision: str) -> str:
    """Return the commit's full hash, or raise a UsageError with the fetch that would bring it."""
    shallow = git(folder, "rev-parse", "--is-shallow-repository") == "true"
    try:
        return git(folder, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except GitError:
        if not shallow:
            raise UsageError(f"there is no commit {revision!r} in {folder}") from None
    raise UsageError(f"this shallow clone lacks {revision!r}. Run: {_fetch_for(folder, revision)}")


def _fetch_for(folder: Path, revision: str) -> str:
    remotes = git(folder, "remote").split() or ["origin"]
    prefix, _, branch = revision.partition("/")
    if len(revision) == 40 and set(revision) <= set("0123456789abcdef"):
        return f"git fetch --depth=1 {remotes[0]} {revision}"
    if prefix in remotes and not set(branch) & set("~^@"):
        return f"git fetch --depth=1 {prefix} {branch}:refs/remotes/{revision}"
    every_branch = f"'+refs/heads/*:refs/remotes/{remotes[0]}/*'"
    hint = "" if set(revision) & set("~^@") else f"  (and name a branch as {remotes[0]}/{revision})"
    return f"git fetch --unshallow --tags {remotes[0]} {every_branch}{hint}"
