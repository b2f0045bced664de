"""Copies of the measured code at a commit, and keeping a worker to one of them."""

import hashlib
import os
import pkgutil
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from gradgauge.declarations.project import Project
from gradgauge.errors import UsageError
from gradgauge.git import GitError, git, resolve

WORKING_TREE = "working tree"
_HARNESS = {"gradgauge"}
_NOT_THE_PRODUCT = (
    "setup",
    "conftest",
    "noxfile",
    "test",
    "tests",
    "docs",
    "examples",
    "benchmarks",
    "scripts",
)


@dataclass(frozen=True)
class Tree:
    label: str  # As the user named it.
    commit: str | None  # None for the working tree.
    folder: Path
    # The top-level modules that must come from `folder` or not at all.
    packages: frozenset[str]
    build_failure: str = ""

    def activate(self) -> None:
        """Make this process import the packages from here, whatever is installed."""
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in self.packages:
            return None
        if self.build_failure:
            raise ImportError(self.build_failure)
        spec = PathFinder.find_spec(name, path or [str(self.folder)])
        if spec is None:  # Or an editable install would supply it from the working tree.
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return spec

    def proof(self) -> dict[str, str]:
        """A digest of each of the packages' files that this process has imported."""
        files = {
            name: Path(file)
            for name, module in list(sys.modules.items())
            if name.partition(".")[0] in self.packages and (file := vars(module).get("__file__"))
        }
        for name, file in files.items():
            if not file.is_relative_to(self.folder):
                raise UsageError(f"the worker for {self.label} imported {name} from {file}")
        return {
            file.relative_to(self.folder).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest()[
                :12
            ]
            for file in files.values()
        }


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
    with tempfile.TemporaryDirectory(prefix="gradgauge-") as scratch:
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
        packages = frozenset({module.name for module in modules}.union(namespaces))
        yield Tree(revision or WORKING_TREE, commit, folder, packages - _HARNESS, failure)


def packages_in(source: Path, suite: Path | None = None) -> list[str]:
    """The modules that look like the project's own, packages first."""
    others = {*_NOT_THE_PRODUCT, suite and suite.name}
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
