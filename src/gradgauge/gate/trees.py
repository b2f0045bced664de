"""Copies of the measured code at a commit."""

import os
import pkgutil
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path

from gradgauge.declarations.project import Project
from gradgauge.errors import UsageError
from gradgauge.execution.server import scratch_folder
from gradgauge.execution.tree import Tree
from gradgauge.git import GitError, git, resolve

WORKING_TREE = "working tree"
_HARNESS = {"gradgauge"}
_NOT_THE_PRODUCT = "setup conftest noxfile test tests docs examples benchmarks scripts"


@contextmanager
def exported(project: Project, revision: str | None) -> Iterator[Tree]:
    """The project's source at a revision, or as it is now, in a temporary folder."""
    if project.root is None:
        raise UsageError(
            "this needs a project in git, with a suite. `gradgauge init` sets one up; or give "
            "--optimizer or --function"
        )
    source = (project.root / project.source).resolve()
    commit = None if revision is None else resolve(source, revision)
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch:
        folder = Path(scratch).resolve() / "tree"
        folder.mkdir()
        origin = source if project.build is None else project.root
        if commit is None:
            _copy_working_files(origin, folder)
        else:
            _copy_commit(origin, commit, folder)
        failure = ""
        if project.build is not None:
            copy, folder = folder, folder.with_name("built")
            failure = _build(copy, folder, project.build)
        modules = pkgutil.iter_modules([str(source), str(folder)])
        namespaces = (path.name for path in folder.iterdir() if _is_namespace_package(path))
        packages = sorted({module.name for module in modules}.union(namespaces) - _HARNESS)
        yield Tree(revision or WORKING_TREE, commit, str(folder), packages, failure)


def packages_in(source: Path, suite: Path | None = None) -> list[str]:
    """The modules that look like the project's own, packages first."""
    others = {*_NOT_THE_PRODUCT.split(), suite and suite.name}
    modules = sorted(pkgutil.iter_modules([str(source)]), key=lambda module: not module.ispkg)
    return [
        m.name for m in modules if m.name not in others and not m.name.startswith(("_", "test_"))
    ]


def _build(copy: Path, target: Path, arguments: tuple[str, ...]) -> str:
    """Why it failed, if it did."""
    target.mkdir()
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--disable-pip-version-check"]
    finished = subprocess.run(
        [*command, "--target", str(target), *arguments, str(copy)],
        env={"SETUPTOOLS_SCM_PRETEND_VERSION": "0"} | os.environ,  # The copy has no git history.
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    lines = [line.strip() for line in finished.stderr.splitlines() if "error" in line.lower()]
    causes = [line for line in lines if "subprocess" not in line] or [finished.stderr[-300:]]
    return f"pip cannot build the project: {causes[0]}" if finished.returncode else ""


def _is_namespace_package(path: Path) -> bool:
    """A folder of Python files without an __init__.py, unless a real package has its name."""
    if not path.is_dir() or not any(path.rglob("*.py")):
        return False
    installed = PathFinder.find_spec(path.name)
    return installed is None or installed.origin is None


def _copy_working_files(source: Path, folder: Path) -> None:
    listed = git(source, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in filter(None, listed.split("\0")):
        if (source / name).is_file() and "__pycache__" not in name:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, folder / name)


def _copy_commit(source: Path, commit: str, folder: Path) -> None:
    top = Path(git(source, "rev-parse", "--show-toplevel"))
    tree = f"{commit}:{git(source, 'rev-parse', '--show-prefix')}"
    try:
        git(top, "rev-parse", "--verify", tree)
    except GitError:  # The commit is older than the folder.
        return
    # Through an index of our own. `git archive` would leave out what is marked export-ignore.
    index = {"GIT_INDEX_FILE": str(folder.with_name("index"))}
    plain = ("-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false")
    git(top, *plain, "read-tree", tree, **index)
    git(top, *plain, "checkout-index", "--all", f"--prefix={folder}/", **index)
