"""Reading and writing gradgauge's own files."""

import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from gradgauge.core.errors import UsageError, describe

PRIVATE = "private"  # The folder for saved cases that hold real data.
# What reading a JSON document of the wrong structure raises.
DAMAGE = (
    KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError,
    zlib.error,
)  # fmt: skip


def cache_folder() -> Path:
    if chosen := os.environ.get("GRADGAUGE_CACHE"):
        return Path(chosen)
    import platformdirs  # A worker in another environment lacks it, and gets the variable.

    return Path(platformdirs.user_cache_dir("gradgauge"))


def digest(path: Path) -> str:
    """Return a short hash of a file's bytes, or an empty string if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]
    return ""


def relative_name(path: str | Path, start: str | Path = ".") -> str:
    """Return the path relative to `start`. A path on another Windows drive stays absolute."""
    with suppress(ValueError):
        return os.path.relpath(path, start)
    return str(Path(path).absolute())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON, or is cut short: {error}") from None


@contextmanager
def decoding(path: Path, document: Any, kind: str, newest_version: int) -> Iterator[Any]:
    """Check a JSON document's format and version, and give it to a block that decodes it.

    An exception inside the block becomes a UsageError that calls the file damaged.
    """
    if not isinstance(document, dict) or document.get("format") != kind:
        raise UsageError(f"{path} is not a {kind.replace('-', ' ')} file")
    if document.get("format_version") not in range(1, newest_version + 1):
        raise UsageError(
            f"{path} has format version {document.get('format_version')}, and this gradgauge "
            f"reads up to {newest_version}. Upgrade gradgauge."
        )
    try:
        yield document
    except DAMAGE as error:
        raise UsageError(f"{path} is damaged: {describe(error)}") from None


def write_atomically(path: Path, text: str, mode: int = 0o666) -> None:
    """Write a file so that, whenever the process ends, it holds its old text or all of the new.

    `mode` has the permissions of a new file.
    """
    unfinished = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.touch(mode)
        unfinished.write_text(text, encoding="utf-8", errors="replace", newline="")
        if path.exists():
            shutil.copymode(path, unfinished)
        unfinished.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            unfinished.unlink()


@contextmanager
def writing_privately(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for real data. From the start, only the owner can read it or enter its folder."""
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.chmod(0o700)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                yield file
            Path(file.name).replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def write_by_content(folder: Path, name: str, document: Mapping[str, Any]) -> Path:
    """Write JSON with a line for each key. The name ends in a digest, so no other file is lost."""
    lines = (f" {json.dumps(k)}: {json.dumps(v, allow_nan=False)}" for k, v in document.items())
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    path = folder / f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}.json"
    if folder.name == PRIVATE:
        with writing_privately(path) as file:
            file.write(text.encode())
    else:
        write_atomically(path, text)
    return path
