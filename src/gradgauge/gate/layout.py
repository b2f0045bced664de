"""Reading from a project's own metadata where its packages lie, and whether they need building."""

import configparser
import pkgutil
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path, PurePosixPath
from typing import Any

from gradgauge.declarations.project import read_pyproject
from gradgauge.git import git

METADATA = ("pyproject.toml", "setup.py", "setup.cfg")
TESTS = {"conftest", "test", "tests"}
NOT_THE_PRODUCT = {*TESTS, "setup", "noxfile", "docs", "doc", "examples", "benchmarks", "scripts"}
_COMPILED = (".c", ".cc", ".cpp", ".cu", ".pyx", ".rs", ".f90")
# The keys under [tool] by which a build back end is told the folder that holds the packages.
_FOLDER_KEYS = (
    ("setuptools", "package-dir", ""),
    ("setuptools", "packages", "find", "where", 0),
    ("poetry", "packages", 0, "from"),
    ("pdm", "build", "package-dir"),
    ("maturin", "python-source"),
    ("uv", "build-backend", "module-root"),
    ("hatch", "build", "targets", "wheel", "sources", 0),
)


def files_of(root: Path) -> list[str]:
    """Return the files below `root` that git does not ignore, relative to it."""
    listed = git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return [name for name in listed.split("\0") if (root / name).is_file()]


def settings_of(root: Path) -> dict[str, Any]:
    return read_pyproject(file) if (file := root / "pyproject.toml").is_file() else {}


def project_name(root: Path) -> str:
    """Return the name that the project's metadata gives it, or nothing."""
    settings = settings_of(root)
    name = _at(settings, "project", "name") or _at(settings, "tool", "poetry", "name")
    return str(name or _setup_cfg(root).get("metadata", "name", fallback=""))


def import_name(project: str) -> str:
    return re.sub(r"[-.]", "_", project).lower()


def packages_in(source: Path, suite: Path | None = None) -> list[str]:
    """Return the names of the modules that look like the project's own, packages first."""
    others = {*NOT_THE_PRODUCT, suite and suite.name}
    modules = sorted(pkgutil.iter_modules([str(source)]), key=lambda module: not module.ispkg)
    return [
        m.name for m in modules if m.name not in others and not m.name.startswith(("_", "test_"))
    ]


def source_folder(root: Path, name: str = "") -> str:
    """Return the folder that holds the project's packages. `name` is a guess at the project's."""
    folders = (*_declared_folders(root), *_namesakes(root, project_name(root) or name))
    found = next((folder for folder in folders if (root / folder).is_dir()), None)
    return PurePosixPath(found or ("src" if packages_in(root / "src") else ".")).as_posix()


def can_be_built(root: Path) -> bool:
    has_script = any((root / file).exists() for file in METADATA[1:])
    return has_script or bool({"build-system", "project"} & settings_of(root).keys())


def has_compiled_parts(root: Path) -> bool:
    own = (name for name in files_of(root) if name.partition("/")[0] not in NOT_THE_PRODUCT)
    return can_be_built(root) and any(name.lower().endswith(_COMPILED) for name in own)


def _declared_folders(root: Path) -> Iterator[str]:
    tools = settings_of(root).get("tool", {})
    yield from (x for keys in _FOLDER_KEYS if isinstance(x := _at(tools, *keys), str))
    if package := _at(tools, "hatch", "build", "targets", "wheel", "packages", 0):
        yield PurePosixPath(package).parent.as_posix()
    folders = _setup_cfg(root).get("options", "package_dir", fallback="")
    yield from re.findall(r"^\s*=\s*(\S+)", folders, re.MULTILINE)
    with suppress(OSError):
        script = (root / "setup.py").read_text(errors="replace")
        yield from re.findall(r"""package_dir\s*=\s*\{\s*(?:''|"")\s*:\s*['"](.+?)['"]""", script)


def _namesakes(root: Path, name: str) -> list[str]:
    """Return the folders that hold a package of the project's name, the shallowest first."""
    packages = (PurePosixPath(x).parent for x in files_of(root) if x.endswith("/__init__.py"))
    folders = [path.parent for path in packages if path.name.lower() == import_name(name)]
    tops = (x for x in folders if not (root / x / "__init__.py").exists() or not x.parts)
    own = (x for x in tops if not NOT_THE_PRODUCT.intersection(x.parts))
    return [path.as_posix() for path in sorted(own, key=lambda path: len(path.parts))]


def _setup_cfg(root: Path) -> configparser.ConfigParser:
    parser = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, UnicodeError):  # pip would say what is wrong with it.
        parser.read(root / "setup.cfg", "utf-8-sig")
    return parser


def _at(document: Any, *keys: object) -> Any:
    with suppress(LookupError, TypeError):
        return reduce(lambda table, key: table[key], keys, document)
    return None
