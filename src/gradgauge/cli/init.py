"""`gradgauge init`."""

import os
from pathlib import Path

from gradgauge.cli.output import console
from gradgauge.starter.files import write_files
from gradgauge.starter.repository import examine, own_origin


def init(package: str | None, origin: str | None) -> None:
    repository, origin = examine(Path.cwd(), package), origin or own_origin()
    if Path(origin).exists():
        origin = Path(origin).resolve().as_uri()
    for action, path in write_files(repository, origin):
        console.print(f"{action:8} {os.path.relpath(path)}", soft_wrap=True)
    notes = []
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
        console.print(f"\n{note}", soft_wrap=True)
