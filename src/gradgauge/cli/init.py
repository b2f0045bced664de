"""`gradgauge init` writes a first suite into the user's repository, and says what to do next."""

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

from gradgauge.cli.output import show
from gradgauge.declarations.project import find_project
from gradgauge.gate.existing import HOW_TO_RUN, left_out, with_existing_suites
from gradgauge.git import GitError, git
from gradgauge.starter.files import write_files
from gradgauge.starter.repository import examine, own_origin


def init(package: str | None, origin: str | None) -> None:
    repository, origin = examine(Path.cwd(), package), origin or own_origin()
    if Path(origin).exists():
        origin = Path(origin).resolve().as_uri()
    origin, given = _without_credentials(origin), origin
    written = list(write_files(repository, origin))
    for action, path in written:
        show(f"{action:8} {os.path.relpath(path)}")
    notes = []
    if origin != given:
        notes.append(
            f"These files are meant to be committed, so they name {origin} without the URL's "
            "credentials or query. Give pip those through your CI's secrets."
        )
    if "file:" in origin:
        notes.append(
            f"The workflow installs gradgauge from {origin}, which a hosted runner cannot reach. "
            "Before you push it, put a URL there that it can."
        )
    if repository.guesses_packages:
        notes.append(
            "setuptools will take the folder reports/ for a second package. To keep the project "
            f'building, set include = ["{repository.package}*"] under '
            "[tool.setuptools.packages.find]."
        )
    if ignored := _ignored([path for action, path in written if action == "wrote"]):
        notes.append(f"git ignores some of these files. Add them with: git add -f {ignored}")
    if repository.asv or repository.pytest:
        places = ", ".join([*filter(None, [repository.asv]), *repository.pytest])
        notes.append(
            f"This repository has benchmarks already, in {places}. `gradgauge compare HEAD` runs "
            "them as they are. Add the packages that they need to the workflow."
        )
    if repository.configured and (missing := left_out(with_existing_suites(find_project()))):
        notes.append(f"{missing} {HOW_TO_RUN}.")
    notes.append("Commit these files.")
    if repository.suite:
        notes[-1] += (
            f" Try `gradgauge run`, and make {repository.suite}/example.py measure your code."
        )
    for note in notes:
        show(f"\n{note}")


def _ignored(files: list[Path]) -> str:
    names = "\0".join(os.path.relpath(file) for file in files)
    with suppress(GitError):  # Its exit status is 1 if none is ignored.
        found = git(Path.cwd(), "check-ignore", "-z", "--stdin", stdin=names)
        return shlex.join(filter(None, found.split("\0")))
    return ""


def _without_credentials(url: str) -> str:
    """Remove the URL's password, user name and query, any of which may be a token.

    The user of an SSH URL stays, and so does a `${VARIABLE}`, which pip fills in itself.
    """

    def kept(match: re.Match[str]) -> str:
        user, _, password = match[2].partition(":")
        if re.fullmatch(r"\$\{\w+\}", password or user):
            return match[0]
        return match[1] + f"{user}@" * ("ssh" in match[1])

    return re.sub(r"\?[^#]*", "", re.sub(r"^([\w+]+://)([^/]*)@", kept, url))
