"""Exporting the code under test at a commit, and building it if the project needs that."""

import pkgutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path

from gradgauge.core import processes
from gradgauge.core.errors import COPY_PREFIX, UsageError
from gradgauge.declarations.project import Project
from gradgauge.execution.tree import Tree
from gradgauge.execution.worker import Environment, WorkerLost
from gradgauge.gate import layout
from gradgauge.gate.copies import Copy
from gradgauge.git import git, outside_a_hook, resolve
from gradgauge.source import Source

WORKING_TREE = "working tree"
NO_SUITE = (
    "this needs a project in git, with a suite. `gradgauge init` sets one up; or give --optimizer, "
    "--function or --pytest"
)
Sides = tuple[str | None, str | None]  # Something of the base's, and of the head's.
_HARNESS = {"gradgauge"}


@contextmanager
def versions(
    project: Project, revisions: Sides, pythons: Sides, timeout: float
) -> Iterator[tuple[Project, list[Environment]]]:
    """Copy both versions. Give the project as it was copied, and an environment for each version.

    A project without declarations or a setting is built if its package does not import otherwise,
    as when it reads its own version from its installed metadata.
    """
    with ExitStack() as stack:
        trees = stack.enter_context(_both(project, revisions, pythons))
        found = [Environment(Source(), *x) for x in zip(trees, [timeout] * 2, pythons, strict=True)]
        if project.has_existing_suites:
            for tree in (tree for tree in trees if tree.build_failure):
                raise UsageError(f"at {tree.label}, {tree.build_failure}")
            if _must_be_built(project, found):
                stack.close()
                again = versions(replace(project, build=()), revisions, pythons, timeout)
                project, found = stack.enter_context(again)
        yield project, found


@contextmanager
def _both(project: Project, revisions: Sides, pythons: Sides) -> Iterator[list[Tree]]:
    with ExitStack() as stack:
        copies = map(partial(exported, project), revisions, pythons)
        processes.scratch_folder()  # Or each thread would make its own.
        with ThreadPoolExecutor() as threads:
            trees = list(threads.map(stack.enter_context, copies))
        yield trees


def _must_be_built(project: Project, environments: list[Environment]) -> bool:
    assert project.root is not None
    if project.build is not None or {"suite", "build"} & {*project.given}:
        return False
    name = layout.import_name(layout.project_name(project.root))
    packages = layout.packages_in(project.root / project.source)
    package = next((x for x in packages if x.lower() == name), next(iter(packages), None))
    if package is None or not layout.can_be_built(project.root):
        return False
    for environment in reversed(environments):
        with suppress(WorkerLost), environment.start() as worker:
            if worker.ask("imports", package=package):
                return False
    return True


@contextmanager
def exported(project: Project, revision: str | None, python: str | None = None) -> Iterator[Tree]:
    """Copy the project's source at a revision, or else as it is now, to a temporary folder."""
    top = repository(project)
    assert project.root is not None
    source = (project.root / project.source).resolve()
    commit = None if revision is None else resolve(top, revision)
    with tempfile.TemporaryDirectory(prefix=COPY_PREFIX, dir=processes.scratch_folder()) as scratch:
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
        packages = {module.name for module in modules}.union(namespaces) - _HARNESS
        suite = root = None
        if project.suite and project.suite.is_relative_to(top):
            suite = copy.add(project.suite)
        if project.has_existing_suites:
            packages -= _of_the_suites(project, source, folder, packages)
            if commit:
                root = str(copy.add(project.root))
                for path in (x for x in project.existing_paths if x.is_relative_to(top)):
                    copy.add(path)
        yield Tree(
            revision or WORKING_TREE,
            commit,
            str(folder),
            sorted(packages),
            failure,
            str(suite) if suite and suite.is_dir() else None,
            generated,
            copy.gaps,
            root,
        )


def repository(project: Project) -> Path:
    """Return the repository whose commits are compared. For a submodule it is the outer one."""
    if project.root is None:
        raise UsageError(NO_SUITE)
    top = Path(git(project.root / project.source, "rev-parse", "--show-toplevel")).resolve()
    while not project.root.is_relative_to(top) and (
        outer := git(top, "rev-parse", "--show-superproject-working-tree")
    ):
        top = Path(outer).resolve()
    return top


def _of_the_suites(project: Project, source: Path, folder: Path, packages: set[str]) -> set[str]:
    """Return the modules beside the packages that belong to the benchmarks, and not to a commit."""
    assert project.root is not None
    own = layout.packages_in(source)
    product = {layout.import_name(layout.project_name(project.root)), *own[: len(own) == 1]}
    named = {path.stem for path in project.existing_paths if path.parent == source} - product
    named |= {Path(project.asv).name} if project.asv else set()
    not_built = layout.NOT_THE_PRODUCT - {x.name for x in pkgutil.iter_modules([str(folder)])}
    tests = {name for name in packages if name.startswith("test_") or name.endswith("_test")}
    return named | tests | layout.TESTS | (not_built if project.build is not None else set())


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
