"""What `--resume` watches, so that one report never mixes two versions of the code.

A worker names the user's source files and the packages that it has imported, however late. Each
name is stored with a digest, and a run can be resumed only while all of them still hold.
"""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gradgauge.core.files import digest, relative_name

# A name that starts with this is that of a top-level package or module, and any other is a file's.
PACKAGE = "the package "
INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def present_digest(name: str, out: Path) -> str:
    """Return the digest that a watched file or package has now. The report in `out` is no part.

    A package's covers where it lies, and the size and time of each of its files. Its version
    would miss a reinstall, and reading all of torch would take seconds.
    """
    if not name.startswith(PACKAGE):
        return digest(Path(name))
    hasher = hashlib.sha256()
    for place in _places(name.removeprefix(PACKAGE)):
        hasher.update(os.fsencode(relative_name(place)))
        for file in _files(place, str(out.resolve())):
            # Source files outside the environment are watched one by one, by their content.
            if place.startswith(INSTALLED) or not file.endswith(".py"):
                with suppress(OSError):
                    facts = os.stat(file)  # noqa: PTH116  Path is slow on thousands of files.
                    hasher.update(
                        ascii((file[len(place) :], facts.st_size, facts.st_mtime)).encode()
                    )
    return hasher.hexdigest()[:12]


def _places(package: str) -> list[str]:
    # `importlib.util.find_spec` would answer otherwise once this process has imported the package.
    for finder in sys.meta_path:
        with suppress(ImportError, ValueError):
            if spec := finder.find_spec(package, None):
                file = [spec.origin] if spec.origin else []
                return sorted(set(spec.submodule_search_locations or file))
    return []


def _files(place: str, out: str) -> Iterator[str]:
    def counts(folder: str, name: str) -> bool:
        return not name.startswith((".", "__pycache__")) and f"{folder}{os.sep}{name}" != out

    if Path(place).is_file():
        yield place
    for folder, inner, names in os.walk(place):
        inner[:] = sorted(name for name in inner if counts(folder, name))
        yield from (f"{folder}{os.sep}{name}" for name in sorted(names) if counts(folder, name))
