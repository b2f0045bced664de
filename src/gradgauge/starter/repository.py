"""What `init` needs to know of the user's repository, and of this copy of gradgauge."""

import ast
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import torch

from gradgauge.core.errors import UsageError
from gradgauge.declarations.project import Project, find_project
from gradgauge.gate import existing, layout
from gradgauge.git import GitError, git

# setuptools knows that the first two are no packages of the project's.
_SUITE_NAMES = ("benchmarks", "benchmark", "gradgauge_benchmarks")


@dataclass(frozen=True)
class Repository:
    top: Path
    root: Path  # Of the project, which may lie deeper.
    name: str
    package: str
    source: str
    suite: str | None  # None if it has benchmarks already, and so needs no example.
    asv: str | None  # The folder of its own benchmarks for asv.
    pytest: list[str]  # The places of its tests that use pytest-benchmark.
    installs: bool  # Whether pip can install it.
    needs_building: bool
    configured: bool
    # Whether setuptools would take a new top-level folder for a package, and refuse to build.
    guesses_packages: bool
    optimizers: list[str]  # Each as "module:name".


def examine(root: Path, package: str | None) -> Repository:
    try:
        top = Path(git(root, "rev-parse", "--show-toplevel"))
    except GitError:
        raise UsageError(f"{root} is not in a git repository; run `git init` first") from None
    settings = layout.settings_of(root)
    ours, tools = settings.get("tool", {}).get("gradgauge"), settings.get("tool", {})
    known = find_project(root) if ours and "suite" in ours else None
    known = known or Project(not_gated=tuple((ours or {}).get("not_gated", ())))
    asv = next(iter(existing.asv_suites(known := replace(known, root=root.resolve()))), None)
    tests = _folders_of(existing.pytest_files(known))
    folder = asv.folder if asv else None
    guess = str(asv.settings.get("project", "")) if asv else ""
    source = (ours or {}).get("source") or layout.source_folder(root, guess)
    free = (name for name in _SUITE_NAMES if not (root / name).exists())
    suite = (ours or {}).get("suite") or (None if asv or tests else next(free, ""))
    if suite == "":
        raise UsageError("set `suite` under [tool.gradgauge] to a new folder for the declarations")

    name = layout.project_name(root) or guess
    packages = layout.packages_in(root / source, root / suite if suite else folder)
    if package is None and not packages:
        raise UsageError(f"there is no Python package in {root / source}; name one with --package")
    namesake = layout.import_name(name)
    package = package or (namesake if namesake in packages else packages[0])
    if not all(part.isidentifier() for part in package.split(".")):
        raise UsageError(f"--package must be a name that can be imported; got {package!r}")

    backend = settings.get("build-system", {}).get("build-backend", "setuptools")
    has_script = any((root / file).exists() for file in ("setup.py", "setup.cfg"))
    return Repository(
        top,
        root,
        name or package,
        package,
        source,
        suite,
        needs_building=layout.has_compiled_parts(root),
        asv=Path(os.path.relpath(folder, root.resolve())).as_posix() if folder else None,
        pytest=tests,
        installs=layout.can_be_built(root),
        configured=ours is not None,
        guesses_packages=source == "."
        and "setuptools" in backend
        and not has_script
        and "setuptools" not in tools,
        optimizers=_optimizers(root / source, package),
    )


def _folders_of(files: list[str]) -> list[str]:
    """Return the top folders of these files, so that later files beside them count too."""
    parts = {Path(file).parent.as_posix() if "/" in file else file for file in files}
    return sorted(x for x in parts if not any(x.startswith(f"{other}/") for other in parts))


def _optimizers(source: Path, package: str) -> list[str]:
    """Find the package's public optimizer classes.

    The source is only read, as it may need a build.
    """
    folder, classes = source.joinpath(*package.split(".")), []
    for file in sorted(folder.rglob("*.py")) or source.glob(f"{package}.py"):
        module = ".".join(file.relative_to(source).with_suffix("").parts).removesuffix(".__init__")
        with suppress(SyntaxError, ValueError, OSError):
            body = ast.parse(file.read_bytes()).body
            classes += [(module, node) for node in body if isinstance(node, ast.ClassDef)]
    kinds = {name for name, each in vars(torch.optim).items() if hasattr(each, "zero_grad")}
    found: dict[str, tuple[str, ast.ClassDef]] = {}
    while new := {
        node.name: (module, node)
        for module, node in classes
        if node.name not in found and _bases(node) & {*kinds, *found}
    }:
        found |= new
    inherited = {base for _, node in found.values() for base in _bases(node)}
    return [
        f"{module}:{name}"
        for name, (module, node) in sorted(found.items())
        if not name.startswith("_") and all(part.isidentifier() for part in module.split("."))
        if name not in inherited or not re.search("Base|Abstract|Optimizer$", name)
    ]


def _bases(node: ast.ClassDef) -> set[str]:
    return {ast.unparse(base).rpartition(".")[2] for base in node.bases}


def own_origin() -> str:
    """Return a URL from which pip installs this very copy of gradgauge."""
    found = json.loads(metadata.distribution("gradgauge").read_text("direct_url.json") or "{}")
    if "url" not in found:
        raise UsageError(
            "pip kept no record of where gradgauge came from; give that with --from URL"
        )
    url = str(found["url"])
    if control := found.get("vcs_info"):
        url = f"{control['vcs']}+{url}@{control['commit_id']}"
    return url + (f"#subdirectory={found['subdirectory']}" if "subdirectory" in found else "")
