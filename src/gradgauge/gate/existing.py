"""Finding a repository's benchmarks for asv and pytest-benchmark, without running any."""

import ast
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import json5

from gradgauge.core.errors import UsageError, some_of
from gradgauge.declarations.project import Project
from gradgauge.gate import layout
from gradgauge.gate.trees import NO_SUITE
from gradgauge.git import GitError, git
from gradgauge.subjects.benchmark.for_asv import GENERATED

HOW_TO_RUN = (
    'To gate tests, give --pytest FOLDER, or set pytest = ["FOLDER"] under [tool.gradgauge]. To '
    "leave benchmarks out, list their paths there in `not_gated`"
)
_CONFIGURATIONS = [f"{'*/' * depth}asv.conf.json{c}" for depth in range(3) for c in ("", "c")]
_ASV_BENCHMARK = re.compile(rb"\bdef (time|timeraw|mem|peakmem|track)_")


@dataclass(frozen=True)
class AsvSuite:
    file: Path  # Its asv.conf.json.
    settings: dict[str, Any]

    @property
    def folder(self) -> Path:
        return (self.file.parent / (self.settings.get("benchmark_dir") or "benchmarks")).resolve()


def with_existing_suites(project: Project, pytest: Sequence[str] = ()) -> Project:
    """Complete the project with the suites that it has, and with the layout that they need.

    Arguments for pytest, as typed in the current folder, replace all of its other suites.
    """
    project = replace(project, root=(root := project.root or _project_folder()))
    suites = asv_suites(project)
    if pytest:
        arguments = tuple(_from_root(argument, root) for argument in pytest)
        project = replace(project, suite=None, asv=None, pytest=arguments)
    elif suites and not project.asv:
        if not project.given and (inner := _project_folder_of(suites[0])):
            project = replace(project, root=(root := inner))
        project = replace(project, asv=Path(os.path.relpath(suites[0].folder, root)).as_posix())
    if "suite" in project.given:
        return project
    if "source" not in project.given:
        name = str(suites[0].settings.get("project", "")) if suites else ""
        project = replace(project, source=layout.source_folder(root, name))
    if "build" not in project.given and layout.has_compiled_parts(root):
        project = replace(project, build=())
    return project


def _project_folder() -> Path:
    """Return the nearest folder with a project's metadata, or else the repository's top."""
    here = Path.cwd().resolve()
    try:
        top = Path(git(here, "rev-parse", "--show-toplevel")).resolve()
    except GitError as error:
        raise UsageError(f"{NO_SUITE}. {error}") from None
    folders = (folder for folder in (here, *here.parents) if folder.is_relative_to(top))
    return next((x for x in folders if any((x / name).exists() for name in layout.METADATA)), top)


def asv_suites(project: Project) -> list[AsvSuite]:
    """Return the suites with benchmarks of the project's own, the nearest to its root first."""
    assert project.root is not None
    files = (file for pattern in _CONFIGURATIONS for file in sorted(project.root.glob(pattern)))
    visible = (x for x in files if "/." not in f"/{x.relative_to(project.root).as_posix()}")
    suites = (AsvSuite(x, _read(x)) for x in visible if not _is_left_out(project, x))
    return [
        x for x in suites if _has_own_benchmarks(project, x) and not _is_left_out(project, x.folder)
    ]


def asv_timeout(project: Project) -> float | None:
    gated = (x for x in asv_suites(project) if x.folder in project.existing_paths)
    return next((suite.settings.get("default_benchmark_timeout") for suite in gated), None)


def pytest_files(project: Project) -> list[str]:
    """Return the files with a test or a fixture that calls the fixture `benchmark`."""
    assert project.root is not None
    names = (name for name in layout.files_of(project.root) if name.endswith(".py"))
    return [
        name
        for name in names
        if _calls_the_fixture(project.root / name)
        and not _is_left_out(project, project.root / name)
    ]


def left_out(project: Project) -> str:
    """Return a sentence about the repository's benchmarks that the gate does not run, if any."""
    assert project.root is not None
    root, gated = project.root, project.existing_paths
    folders = [x.folder for x in asv_suites(project) if x.folder not in gated]
    tested = replace(project, asv=None).existing_paths
    files = [x for x in pytest_files(project) if not any(map((root / x).is_relative_to, tested))]
    parts = [f"the asv suite in {os.path.relpath(folder, root)}" for folder in folders]
    parts += [f"the tests of pytest-benchmark in {some_of(files, 3)}"] * bool(files)
    return f"The gate does not run {' and '.join(parts)}." * bool(parts)


def _from_root(argument: str, root: Path) -> str:
    path, separator, test = argument.partition("::")
    if argument.startswith("-") or not Path(path).expanduser().exists():
        return argument
    place = Path(os.path.relpath(Path(path).expanduser().resolve(), root))
    return place.as_posix() + separator + test


def _project_folder_of(suite: AsvSuite) -> Path | None:
    if not (inner := suite.settings.get("repo_subdir")):
        return None
    folder = Path(git(suite.file.parent, "rev-parse", "--show-toplevel"), inner)
    return folder.resolve() if folder.is_dir() else None


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json5.loads(file.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"cannot read {file}: {error}") from None


def _is_left_out(project: Project, path: Path) -> bool:
    assert project.root is not None
    return any(path.is_relative_to((project.root / name).resolve()) for name in project.not_gated)


def _has_own_benchmarks(project: Project, suite: AsvSuite) -> bool:
    """A folder of gradgauge's declarations may hold nothing else."""
    texts = [file.read_bytes() for file in suite.folder.rglob("*.py")]
    if suite.folder == project.suite or any(GENERATED.encode() in text for text in texts):
        return any(map(_ASV_BENCHMARK.search, texts))
    return True


def _calls_the_fixture(file: Path) -> bool:
    with suppress(SyntaxError, ValueError, OSError):
        if b"benchmark" in (text := file.read_bytes()):
            return any(map(_is_a_benchmark, ast.walk(ast.parse(text))))
    return False


def _is_a_benchmark(node: ast.AST) -> bool:
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    decorators = " ".join(map(ast.unparse, node.decorator_list))
    if not (node.name.startswith(("test", "bench")) or "fixture" in decorators):
        return False
    takes_it = any(argument.arg == "benchmark" for argument in node.args.args)
    used = {"benchmark", "benchmark.pedantic", "benchmark.weave"} & {*_callees(node)}
    return takes_it and bool(used) and not re.search(r"parametrize\(\W+benchmark\b", decorators)


def _callees(function: ast.AST) -> Iterator[str]:
    for node in ast.walk(function):
        called = [node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", [])
        yield from map(ast.unparse, called)
