"""Git repositories for the studies of the gate, and running the gate in them."""

import io
import shutil
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from gradgauge.cli import main
from gradgauge.gate.record import FILE_NAME, Comparison, read_comparison
from gradgauge.git import git


def commit(folder: Path, message: str) -> str:
    """Commit all files of the folder, which need not be a repository yet. Return the hash."""
    git(folder, "init", "--quiet")
    git(folder, "add", "--all")
    identity = ("-c", "user.name=study", "-c", "user.email=study@example.invalid")
    git(folder, *identity, "commit", "--quiet", "--allow-empty", "--message", message)
    return git(folder, "rev-parse", "HEAD")


def compare(folder: Path, *arguments: str) -> tuple[int, Comparison]:
    """Run `gradgauge compare` in this process, which spares each run the import of torch."""
    file = folder / "reports/compare" / FILE_NAME
    shutil.rmtree(file.parent, ignore_errors=True)
    command = mock.patch.object(sys, "argv", ["gradgauge", "compare", *arguments])
    with (
        chdir(folder),
        command,
        redirect_stdout(output := io.StringIO()),
        redirect_stderr(output),
    ):
        try:
            main()
        except SystemExit as stop:
            if file.exists():
                return int(stop.code or 0), read_comparison(file)
    raise RuntimeError(output.getvalue())
