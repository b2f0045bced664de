"""The `[tool.gradgauge]` table of the nearest pyproject.toml."""

import tomllib
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gradgauge.errors import UsageError, unknown

_KEYS = ("suite",)


@dataclass(frozen=True)
class Project:
    # The folder of the pyproject.toml that names the suite; None with the bundled suite.
    root: Path | None
    suite: Path


def find_project(start: Path | None = None) -> Project:
    folder = (start or Path.cwd()).resolve()
    files = (parent / "pyproject.toml" for parent in (folder, *folder.parents))
    path = next((file for file in files if file.is_file()), None)
    table = {} if path is None else _read_table(path)
    if path is None or "suite" not in table:
        return Project(None, _bundled_suite())
    if not isinstance(table["suite"], str) or not (path.parent / table["suite"]).is_dir():
        raise UsageError(f"{path}: [tool.gradgauge] suite = {table['suite']!r} is not a folder")
    return Project(path.parent, (path.parent / table["suite"]).resolve())


def _read_table(path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    table = document.get("tool", {}).get("gradgauge", {})
    if not isinstance(table, dict):
        raise UsageError(f"{path}: tool.gradgauge must be a table")
    for key in table:
        if key not in _KEYS:
            raise UsageError(f"{path}: {unknown('[tool.gradgauge] key', key, _KEYS)}")
    return table


def _bundled_suite() -> Path:
    spec = find_spec("gradgauge_suite")
    if spec is None or not spec.submodule_search_locations:
        raise UsageError("the bundled suite is missing; reinstall gradgauge")
    return Path(spec.submodule_search_locations[0])
