"""Writing the starting files. An existing file is kept, or at most added to."""

import json
import shlex
import sys
import tomllib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import jinja2

from gradgauge.core.errors import UsageError
from gradgauge.starter.repository import Repository

_SUITE_FILES = ("__init__.py", "example.py", "asv_suite.py", "test_suite.py", "conftest.py")
_IGNORED = (
    "__pycache__/",
    ".asv/",
    ".benchmarks/",
    *(f"reports/{name}/" for name in ("latest", "verify", "compare", "dashboard")),
)


def write_files(repository: Repository, origin: str) -> Iterator[tuple[str, Path]]:
    """Write the starting files, and yield each with "wrote", "added to" or "kept"."""
    root, requirement = repository.root, f"gradgauge @ {origin}"
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("gradgauge.starter"),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    templates.filters.update(quoted=shlex.quote, json=json.dumps)
    templates.globals.update(
        repository=repository,
        requirement=requirement,
        folder=root.resolve().relative_to(repository.top.resolve()).as_posix(),
        depth=len(root.resolve().relative_to(repository.top.resolve()).parts),
        can_fork=sys.platform == "linux",  # Windows cannot, and on macOS it is not safe.
        has_npu=any(metadata.distributions(name="torch-npu")),
        torch=metadata.version("torch").partition("+")[0],
    )

    def text(name: str) -> str:
        return templates.get_template(f"{name}.jinja").render()

    try:
        yield _add_table(root / "pyproject.toml", text("pyproject.toml"), repository.configured)
        if suite := repository.suite and root / repository.suite:
            has_routines = repository.configured and any(suite.glob("[!_]*.py"))
            for name in (x for x in _SUITE_FILES if not (has_routines and x == "example.py")):
                yield _create(suite / name, text(name))
            if repository.optimizers and not has_routines:
                yield _create(suite / "optimizers.py", text("optimizers.py"))
            if not repository.asv or (root / "asv.conf.json").exists():
                yield _create(root / "asv.conf.json", text("asv.conf.json"))
        workflows = repository.top / ".github/workflows"
        yield _create(workflows / "gradgauge.yml", text("workflow.yml"))
        yield _create(workflows / "gradgauge-history.yml", text("history.yml"))
        ignore = root / ".gitignore"
        present = ignore.read_text(errors="replace").split() if ignore.exists() else []
        yield _append(ignore, "".join(f"{line}\n" for line in _IGNORED if line not in present))
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None


def _create(path: Path, text: str) -> tuple[str, Path]:
    if path.exists() or path.is_symlink():
        return "kept", path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return "wrote", path


def _add_table(path: Path, table: str, configured: bool) -> tuple[str, Path]:
    if path.exists() and not configured:
        try:
            tomllib.loads(f"{path.read_text(encoding='utf-8-sig')}\n{table}")
        except ValueError:  # As where `tool` is an inline table.
            raise UsageError(
                f"cannot append to {path}. Add this to it, and run again:\n{table}"
            ) from None
    return _append(path, "" if configured else table)


def _append(path: Path, text: str) -> tuple[str, Path]:
    if not text or not path.exists():
        return _create(path, text)
    before = path.read_bytes()
    separator = "\n" if before.endswith(b"\n") else "\n\n" * bool(before)
    with path.open("a", encoding="utf-8", newline="\r\n" if b"\r\n" in before else "\n") as file:
        file.write(separator + text)
    return "added to", path
