"""Exporting the code under test at a commit, and building it if the project needs that."""

import pkgutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path

from gradgauge.core import processes
from gradgauge.core.errors import UsageError
from gradgauge.declarations.project import Project
from gradgauge.execution.tree import Tree
from gradgauge.gate.copies import Copy
from gradgauge.git import git, outside_a_hook, resolve

WORKING_TREE = "working tree"
_HARNESS = {"gradgauge"}
_NOT_THE_PRODUCT = "setup conftest noxfile test tests docs examples benchmarks scripts"


@contextmanager
def exported(project: Project, revision: str | None, python: str | None = None) -> Iterator[Tree]:
    """Copy the project's source at a revision, or else as it is now, to a temporary folder."""
    top = repository(project)
    assert project.root is not None
    source = (project.root / project.source).resolve()
    commit = None if revision is None else resolve(top, revision)
    with tempfile.TemporaryDirectory(dir=processes.scratch_folder()) as scratch:
        copy = Copy(top, commit, Path(scratch).resolve() / "tree")
        failure, generated = "", []
        if project.build is None:
            (folder := copy.add(source)).mkdir(parents=True, exist_ok=True)
            generated = [file.relative_to(folder).as_posix() for file in copy.add_generated(source)]
        else:
            folder = copy.folder.with_name("built")
            failure = _build(copy.add(project.root), folder, project.build, python)
        modules = pkgutil.iter_modules([str(source), str(folder)])
        namespaces = (path.name for path in folder.iterdir() if _is_namespace_package(path))
        packages = sorted({module.name for module in modules}.union(namespaces) - _HARNESS)
        suite = copy.add(project.suite) if project.suite.is_relative_to(top) else None
        yield Tree(
            revision or WORKING_TREE,
            commit,
            str(folder),
            packages,
            failure,
            str(suite) if suite and suite.is_dir() else None,
            generated,
            copy.gaps,
        )


def repository(project: Project) -> Path:
    """Return the repository whose commits are compared. For a submodule it is the outer one."""
    if project.root is None:
        raise UsageError(
            "this needs a project in git, with a suite. `gradgauge init` sets one up; or give "
            "--optimizer or --function"
        )
    top = Path(git(project.root / project.source, "rev-parse", "--show-toplevel")).resolve()
    while not project.root.is_relative_to(top) and (
        outer := git(top, "rev-parse", "--show-superproject-working-tree")
    ):
        top = Path(outer).resolve()
    return top


def packages_in(source: Path, suite: Path | None = None) -> list[str]:
    """Return the names of the modules that look like the project's own, packages first."""
    others = {*_NOT_THE_PRODUCT.split(), suite and suite.name}
    modules = sorted(pkgutil.iter_modules([str(source)]), key=lambda module: not module.ispkg)
    return [
        m.name for m in modules if m.name not in others and not m.name.startswith(("_", "test_"))
    ]


def _build(copy: Path, target: Path, arguments: tuple[str, ...], python: str | None) -> str:
    """Install the copy into `target`. Return why that failed, or nothing."""
    target.mkdir()
    pip = [python or sys.executable, "-m", "pip", "--disable-pip-version-check"]
    command = [*pip, "install", "--no-deps", "--target", str(target), *arguments, str(copy)]
    variables = {"SETUPTOOLS_SCM_PRETEND_VERSION": "0"} | outside_a_hook()  # It has no git history.
    finished = processes.run(command, variables=variables)
    lines = [line.strip() for line in finished.err.splitlines() if "error" in line.lower()]
    causes = [line for line in lines if "subprocess" not in line] or [finished.err[-300:]]
    return f"pip cannot build the project: {causes[0]}" if finished.status else ""


def _is_namespace_package(path: Path) -> bool:
    """A folder of Python files without an __init__.py, unless a real package has its name."""
    if not path.is_dir() or not any(path.rglob("*.py")):
        return False
    installed = PathFinder.find_spec(path.name)
    return installed is None or installed.origin is None
