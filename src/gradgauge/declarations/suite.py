"""Loading a folder of declarations."""

import hashlib
import pkgutil
import sys
import traceback
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

from gradgauge.core.errors import UsageError, describe
from gradgauge.declarations.routine import Routine

# Private helpers, and the entry points of asv and pytest.
_NOT_DECLARATIONS = ("_", "asv_", "test_", "conftest")


@dataclass(frozen=True)
class Suite:
    folder: Path
    routines: dict[str, Routine]


def make_importable(folders: tuple[Path, ...]) -> None:
    """After what is installed, which may be another commit's or hold compiled parts."""
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]


@cache
def load_suite(folder: Path, sources: tuple[Path, ...] = ()) -> Suite:
    """Every routine that a module in `folder` binds to a name, alone or in a list."""
    make_importable(sources)
    package = f"_gradgauge_suite_{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:8]}"
    spec = ModuleSpec(package, None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    sys.modules.setdefault(package, module_from_spec(spec))

    routines: dict[str, Routine] = {}
    for entry in pkgutil.iter_modules([str(folder)]):
        if entry.name.startswith(_NOT_DECLARATIONS):
            continue
        for value in vars(_import_declarations(package, entry.name, folder)).values():
            for each in value if isinstance(value, list | tuple) else [value]:
                if isinstance(each, Routine) and routines.setdefault(each.name, each) is not each:
                    raise UsageError(f"{folder} declares more than one routine named {each.name!r}")
    if not routines:
        raise UsageError(f"{folder} declares no routine; docs/adding-a-routine.md shows how to")
    return Suite(folder, routines)


def _import_declarations(package: str, name: str, folder: Path) -> ModuleType:
    try:
        return import_module(f"{package}.{name}")
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if Path(frame.filename).is_relative_to(folder)]
        place = f"{ours[-1].filename}, line {ours[-1].lineno}" if ours else folder / name
        raise UsageError(f"cannot load the declarations in {place}: {describe(error)}") from error
