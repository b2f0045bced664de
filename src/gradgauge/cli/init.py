"""`gradgauge init` writes a first suite into the user's repository, and says what to do next."""

import os
import re
from pathlib import Path

from gradgauge.cli.output import show
from gradgauge.starter.files import write_files
from gradgauge.starter.repository import examine, own_origin


def init(package: str | None, origin: str | None) -> None:
    repository, origin = examine(Path.cwd(), package), origin or own_origin()
    if Path(origin).exists():
        origin = Path(origin).resolve().as_uri()
    origin, given = _without_credentials(origin), origin
    for action, path in write_files(repository, origin):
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
    notes.append(
        f"Commit these files, and try `gradgauge run`. Then make {repository.suite}/example.py "
        "measure your own code."
    )
    for note in notes:
        show(f"\n{note}")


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
