"""Copying the user's code and inputs into one folder, for hosts that share no disk with this one.

The folder holds this package. Its subfolder `files` stands for the root of this host's disk.
"""

import os
import shutil
from collections.abc import Iterable
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A larger file is a checkpoint or a data set, unless it is code or was named.
_LARGEST_FILE = 10_000_000


def pack(folder: Path, paths: Iterable[str]) -> None:
    """Copy this package and these paths into `folder`."""
    shutil.copytree(_PACKAGE, folder / _PACKAGE.name, ignore=_left_out)
    _place(folder, Path.cwd()).mkdir(parents=True)
    for path in {Path(each).resolve() for each in paths}:
        if path.is_dir():
            shutil.copytree(path, _place(folder, path), ignore=_left_out, dirs_exist_ok=True)
        elif path.is_file():
            _place(folder, path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, _place(folder, path))


def unpacked(path: str | Path) -> str:
    """Return where the copy of a resolved path lies, on the host that has received it."""
    return str(_place(_PACKAGE.resolve().parent, Path(path)))


def _place(folder: Path, path: Path) -> Path:
    return folder / "files" / path.relative_to(path.anchor)


def _left_out(folder: str, names: list[str]) -> list[str]:
    def is_wanted(path: Path) -> bool:
        if path.name.startswith(".") or path.name == "__pycache__":
            return False
        if path.is_dir():
            is_environment = any((path / mark).exists() for mark in ("pyvenv.cfg", "conda-meta"))
            loops = path.is_symlink() and Path(folder).resolve().is_relative_to(path.resolve())
            return not (is_environment or loops)
        is_code = path.name.endswith((".py", *EXTENSION_SUFFIXES))
        readable = path.is_file() and os.access(path, os.R_OK)
        return readable and (is_code or path.stat().st_size <= _LARGEST_FILE)

    return [name for name in names if not is_wanted(Path(folder, name))]
