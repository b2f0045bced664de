"""Copying part of a git repository, with all that its submodules and links bring along."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path, PurePosixPath

from gradgauge.git import GitError, git

_SUBMODULE = "160000"
_COMPILED = (*EXTENSION_SUFFIXES, ".so", ".dylib", ".dll")
_LARGEST_GENERATED_FILE = 20_000_000


@dataclass
class Copy:
    """A copy of a repository in `folder`, which starts empty and grows by `add`.

    Args:
        top: The repository's top folder.
        commit: The version to copy. None stands for the working tree.
        folder: The place of the copy.
        gaps: Collects what could not be copied, each with its remedy.
    """

    top: Path
    commit: str | None
    folder: Path
    gaps: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._done: set[str] = set()
        self._submodules: dict[str, Copy | None] = {}

    def add(self, path: Path) -> Path:
        """Copy this file or folder of the repository, and return its place in the copy."""
        wanted = PurePosixPath(path.relative_to(self.top).as_posix())
        names = [
            name
            for name in self._entries
            if (entry := PurePosixPath(name)).is_relative_to(wanted) or wanted.is_relative_to(entry)
        ]
        files = [name for name in names if self._entries[name] is None and name not in self._done]
        self._done.update(files)
        self._write(files)
        for name in names:
            if self._entries[name] is not None and (inner := self._submodule(name)):
                inner.add(path if path.is_relative_to(inner.top) else inner.top)
        for name in (name for name in files if (self.folder / name).is_symlink()):
            self._follow(name)
        return self.folder / wanted

    def add_generated(self, source: Path) -> Iterator[Path]:
        """Copy and yield the git-ignored files of the packages in `source`, like `_version.py`."""
        for inner in filter(None, self._submodules.values()):
            yield from inner.add_generated(source)
        ignored = ("--others", "--ignored", "--exclude-standard", "--directory")
        for name in self._listed("ls-files", *ignored):
            path, place = self.top / name, self.folder / name
            in_a_package = path.parent != source and (place.parent / "__init__.py").exists()
            if not path.is_relative_to(source) or not place.parent.is_dir():
                continue
            for file in path.rglob("*") if path.is_dir() and in_a_package else [path]:
                place = self.folder / file.relative_to(self.top)
                if "__pycache__" in file.parts or not file.is_file() or os.path.lexists(place):
                    continue
                if file.name.endswith(_COMPILED):  # It would hide every change to its sources.
                    remedy = "set build = true under [tool.gradgauge]"
                    self.gaps.append(f"{file} is compiled and not in git; {remedy}")
                elif file.suffix == ".py" or (
                    in_a_package and file.stat().st_size <= _LARGEST_GENERATED_FILE
                ):
                    place.parent.mkdir(parents=True, exist_ok=True)
                    yield Path(shutil.copy(file, place))

    @cached_property
    def _entries(self) -> dict[str, str | None]:
        """Map each file to None, and each submodule to its commit, or to "" in a working tree."""
        if self.commit is None:
            names = self._listed("ls-files", "--cached", "--others", "--exclude-standard")
            paths = {name.rstrip("/"): self.top / name for name in names}
            return {
                name: "" if path.is_dir() and not path.is_symlink() else None
                for name, path in paths.items()
                if os.path.lexists(path) and "__pycache__" not in name
            }
        rows = (row.split("\t", 1) for row in self._listed("ls-tree", "-r", self.commit))
        return {name: h.split()[2] if h.startswith(_SUBMODULE) else None for h, name in rows}

    def _listed(self, command: str, *arguments: str) -> list[str]:
        return list(filter(None, git(self.top, command, "-z", *arguments).split("\0")))

    def _write(self, names: list[str]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.commit is None:
            for name in names:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.top / name, self.folder / name, follow_symlinks=False)
        elif names:
            # Through an index of our own. `git archive` would leave out what is export-ignore.
            index = str(self.folder / ".gradgauge-index")
            plain = ("-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false")
            git(self.top, *plain, "read-tree", self.commit, GIT_INDEX_FILE=index)
            chosen = ("-z", "--stdin", f"--prefix={self.folder}/")
            listed = "\0".join(names)
            git(self.top, *plain, "checkout-index", *chosen, stdin=listed, GIT_INDEX_FILE=index)
            Path(index).unlink()

    def _submodule(self, name: str) -> "Copy | None":
        if name not in self._submodules:
            top, commit, self._submodules[name] = self.top / name, self._entries[name], None
            if not (top / ".git").exists():
                self.gaps.append(
                    f"the submodule {name} is not checked out; run: git submodule update --init "
                    "--recursive"
                )
            elif commit and not _has(top, commit):
                self.gaps.append(
                    f"the submodule {name} lacks a commit; run in it: git fetch origin {commit}"
                )
            else:
                self._submodules[name] = Copy(top, commit or None, self.folder / name, self.gaps)
        return self._submodules[name]

    def _follow(self, name: str) -> None:
        """Point a link into the copy if it stays within the repository, and else to its target."""
        link = self.folder / name
        target = Path(os.path.normpath((self.top / name).parent / link.readlink()))
        if not target.is_relative_to(self.top):  # It may reach the repository by another name.
            target = target.resolve()
        link.unlink()
        link.symlink_to(self.add(target) if target.is_relative_to(self.top) else target)


def _has(repository: Path, commit: str) -> bool:
    try:
        git(repository, "cat-file", "-e", f"{commit}^{{commit}}")
    except GitError:
        return False
    return True
