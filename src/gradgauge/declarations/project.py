"""The `[tool.gradgauge]` table of the nearest pyproject.toml."""

import tomllib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gradgauge.core.errors import UsageError, unknown
from gradgauge.declarations.known_failures import KnownFailure, read_known_failures
from gradgauge.declarations.thresholds import Thresholds
from gradgauge.devices import kind_of

NEEDS_A_SUITE = (
    '[tool.gradgauge] needs the folder of your declarations, such as suite = "benchmarks"'
)
_WITHOUT_A_SUITE = ("known_failures", "accept", "oracles")  # They serve your own code too.
_OF_EXISTING = ("asv", "pytest", "not_gated")
_KEYS = (
    "suite", "source", "build", "devices", "thresholds", "routines", *_OF_EXISTING,
    *_WITHOUT_A_SUITE,
)  # fmt: skip


@dataclass(frozen=True)
class Project:
    suite: Path | None = None  # The folder of its declarations.
    root: Path | None = None  # Its top folder, if it has settings or is being compared.
    # The folder that holds the measured packages, relative to `root`. It alone comes from a commit.
    source: str = "."
    # The devices that asv has series for.
    devices: tuple[str, ...] = ("cpu",)
    thresholds: Thresholds = field(default_factory=Thresholds)
    routine_thresholds: dict[str, Thresholds] = field(default_factory=dict)
    # If each commit must be built with pip: further arguments for it.
    build: tuple[str, ...] | None = None
    known_failures: tuple[KnownFailure, ...] = ()
    accepted: dict[str, str] = field(default_factory=dict)  # Why a routine's results change.
    oracles: dict[str, str] = field(default_factory=dict)  # For an audit, by the operator's name.
    file: Path | None = None  # The pyproject.toml.
    given: Collection[str] = ()  # The keys that its table has.
    asv: str | None = None  # The folder of the benchmarks that were written for asv.
    pytest: tuple[str, ...] = ()  # The arguments with which pytest finds those of pytest-benchmark.
    not_gated: tuple[str, ...] = ()  # The paths whose benchmarks are left out on purpose.

    @property
    def has_existing_suites(self) -> bool:
        return bool(self.asv or self.pytest)

    @property
    def existing_paths(self) -> list[Path]:
        """The files and folders that hold the benchmarks for asv and pytest-benchmark."""
        assert self.root is not None
        names = [name.partition("::")[0] for name in (self.asv, *self.pytest) if name]
        return [(self.root / name).resolve() for name in names if (self.root / name).exists()]

    def thresholds_for(self, routine: str) -> Thresholds:
        return self.routine_thresholds.get(routine, self.thresholds)

    def check_routine_names(self, declared: Iterable[str]) -> None:
        known = list(declared)
        for name in self.routine_thresholds:
            if name not in known:
                raise UsageError(f"[tool.gradgauge.routines]: {unknown('routine', name, known)}")


def find_project(start: Path | None = None) -> Project:
    folder = (start or Path.cwd()).resolve()
    files = (parent / "pyproject.toml" for parent in (folder, *folder.parents))
    path = next((file for file in files if file.is_file()), None)
    if path is None:
        return Project()
    document = read_pyproject(path)
    try:
        table = document.get("tool", {}).get("gradgauge", {})
        project = _project(path.parent, table)
        return replace(project, accepted=_accepted(table), oracles=_oracles(table), file=path)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def read_pyproject(path: Path) -> dict[str, Any]:
    """Refuses a table that is meant for gradgauge but misspelt, since it would go unread."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    tables = {name: keys for name, keys in document.items() if isinstance(keys, dict)}
    inner = {f"{name}.{key}": value for name, keys in tables.items() for key, value in keys.items()}
    for name, value in (tables | inner).items():
        alike = get_close_matches(name.rpartition(".")[2].lower(), ["gradgauge"], cutoff=0.8)
        ours = isinstance(value, dict) and (name.startswith("tool.") or value.keys() & _KEYS)
        if alike and ours and name != "tool.gradgauge":
            raise UsageError(f"{path} has a table [{name}]. Write it as [tool.gradgauge].")
    return document


def _project(root: Path, table: Any) -> Project:
    if not isinstance(table, dict) or not isinstance(table.get("routines", {}), dict):
        raise UsageError("tool.gradgauge and tool.gradgauge.routines must be tables")
    for key in table:
        if key not in _KEYS:
            raise unknown("[tool.gradgauge] key", key, _KEYS)
    known = read_known_failures(table.get("known_failures", []))
    if not table.keys() - {*_WITHOUT_A_SUITE}:
        return Project(known_failures=known)
    if table.get("suite") == "":
        raise UsageError(NEEDS_A_SUITE)
    given = tuple(table)
    table = {"source": "src" if (root / "src").is_dir() else ".", "devices": ["cpu"]} | table
    for key in (key for key in ("suite", "source", "asv") if key in table):
        if not (table[key] and isinstance(table[key], str) and (root / table[key]).is_dir()):
            raise UsageError(f"[tool.gradgauge] {key} = {table[key]!r} is not a folder")
    devices = table["devices"]
    if not isinstance(devices, list) or not devices or not all(isinstance(d, str) for d in devices):
        raise UsageError(f"[tool.gradgauge] devices must be a list of names; got {devices!r}")

    devices = [name.strip().lower() for name in devices]
    for name in devices:
        kind_of(name)
    thresholds = Thresholds().updated(table.get("thresholds", {}), "[tool.gradgauge.thresholds]")
    by_routine = {
        name: thresholds.updated(own, f"[tool.gradgauge.routines.{name}]")
        for name, own in table.get("routines", {}).items()
    }
    build = table.get("build", False)
    if not (
        isinstance(build, bool)
        or (isinstance(build, list) and all(isinstance(b, str) for b in build))
    ):
        raise UsageError(
            f"[tool.gradgauge] build must be true, false or a list of pip's options; got {build!r}"
        )
    arguments = None if build is False else () if build is True else tuple(build)
    suite = (root / table["suite"]).resolve() if "suite" in table else None
    return Project(
        suite, root, table["source"], tuple(devices), thresholds, by_routine, arguments, known,
        given=given, asv=table.get("asv"), pytest=_texts(table, "pytest"),
        not_gated=_texts(table, "not_gated"),
    )  # fmt: skip


def _texts(table: dict[str, Any], key: str) -> tuple[str, ...]:
    texts = [value] if isinstance(value := table.get(key, []), str) else value
    if not isinstance(texts, list) or not all(text and isinstance(text, str) for text in texts):
        raise UsageError(f'[tool.gradgauge] {key} must be a list like ["tests"]; got {value!r}')
    return tuple(texts)


def _accepted(table: dict[str, Any]) -> dict[str, str]:
    reasons = table.get("accept", {})
    if not isinstance(reasons, dict) or not all(x and isinstance(x, str) for x in reasons.values()):
        raise UsageError(
            "[tool.gradgauge.accept] must give each routine a reason, such as "
            'adam = "The default eps is now 1e-6."'
        )
    return reasons


def _oracles(table: dict[str, Any]) -> dict[str, str]:
    given, found = table.get("oracles", {}), dict[str, Any]()
    for name, value in given.items() if isinstance(given, dict) else [("", None)]:
        # TOML reads a dotted name without quotes as a table within the table.
        inner = value.items() if isinstance(value, dict) else [("", value)]
        found |= {f"{name}.{key}".strip(".").replace("::", "."): x for key, x in inner}
    if not all(isinstance(target, str) and ":" in target for target in found.values()):
        raise UsageError(
            "[tool.gradgauge.oracles] must give each operator a function, such as "
            '"mylib.fused_gelu" = "mylib.reference:gelu"'
        )
    return found


def bundled_suite() -> Path:
    spec = find_spec("gradgauge_suite")
    if spec is None or not spec.submodule_search_locations:
        raise UsageError("the bundled suite is missing; reinstall gradgauge")
    return Path(spec.submodule_search_locations[0])
