"""Making a worker import the code under test from one version, and proving that it did."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from gradgauge.core.errors import COPY_PREFIX, UsageError
from gradgauge.core.files import digest


@dataclass(frozen=True)
class Tree:
    """One version of the code under test in a folder. It is also the import hook that finds it."""

    label: str  # As the user named it.
    commit: str | None  # None for the working tree.
    folder: str
    # The top-level modules that must come from `folder` or not at all.
    packages: Sequence[str]
    build_failure: str = ""
    suite: str | None = None  # This version's own declarations, if it has any.
    generated: Sequence[str] = ()  # Git-ignored files in `folder`, which are the working tree's.
    gaps: Sequence[str] = ()  # What could not be copied, and the remedy.
    root: str | None = None  # This version's whole project, if its benchmarks may be needed.

    def moved(self, to: Callable[[str], str]) -> "Tree":
        """Return a copy whose paths have gone through `to`."""
        suite, root = (path and to(path) for path in (self.suite, self.root))
        return replace(self, folder=to(self.folder), suite=suite, root=root)

    @property
    def name(self) -> str:
        """A name that no other copy has, not even one of the same commit."""
        return next(
            part for part in reversed(Path(self.folder).parts) if part.startswith(COPY_PREFIX)
        )

    def activate(self) -> None:
        """Make this process import the packages from here, whatever is installed."""
        sys.meta_path.insert(0, self)

    def pass_on(self) -> None:
        """Do the same for each Python that this process starts."""
        hook = Path(__file__).with_name("inherited")
        paths = filter(None, (str(hook), os.environ.get("PYTHONPATH")))
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        os.environ["GRADGAUGE_TREE"] = "\n".join([self.folder, *self.packages])
        sys.path.append(self.folder)  # For the metadata of a built project.

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in self.packages:
            return None
        if self.build_failure:
            raise ImportError(self.build_failure)
        spec = PathFinder.find_spec(name, path or [self.folder])
        if spec is None:  # Or an editable install would supply it from the working tree.
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return spec

    def proof(self) -> dict[str, str]:
        """Return a digest of each imported file of the packages. All must come from `folder`."""
        files = {
            name: Path(file)
            for name, module in list(sys.modules.items())
            if name.partition(".")[0] in self.packages and (file := vars(module).get("__file__"))
        }
        for name, file in files.items():
            if not file.is_relative_to(self.folder):
                raise UsageError(f"the worker for {self.label} imported {name} from {file}")
        return {file.relative_to(self.folder).as_posix(): _digest(file) for file in files.values()}


_digest = cache(digest)  # A tree never changes.
