"""Finding another Python environment, listing its packages, and starting workers in it."""

import json
import os
import shutil
import tempfile
import threading
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from gradgauge.core import processes
from gradgauge.core.errors import UsageError
from gradgauge.core.files import cache_folder
from gradgauge.core.processes import LENT, scratch_folder

_OLDEST = [3, 11]
_LIST_PACKAGES = """
import json, platform, re
from importlib.metadata import distributions
found = {re.sub("[-_.]+", "-", d.metadata["Name"] or "").lower(): d.version
         for d in reversed(list(distributions()))}
print(json.dumps(dict(found, python=platform.python_version())))
"""
_relays: dict[str, tuple[processes.Child, str]] = {}
_starting = threading.Lock()


def find_interpreter(given: str) -> str:
    """Return the interpreter for a program's name or path, or for an environment's folder.

    Links are not followed, since a virtual environment's interpreter is a link that leads out of
    it.
    """
    path = Path(given).expanduser()
    candidates = (path / "bin/python", path / "Scripts/python", path / "python")
    found = next(filter(None, map(shutil.which, map(str, candidates))), None)
    if not (found := found or shutil.which(os.path.expanduser(given))):  # noqa: PTH111
        raise UsageError(f"{given} is neither a Python interpreter nor an environment's folder")
    python = str(Path(found).absolute())
    version = packages_of(python)["python"]
    if list(map(int, version.split(".")[:2])) < _OLDEST:
        raise UsageError(f"{given} is Python {version}, and a worker needs 3.11 or newer")
    return python


@cache
def packages_of(python: str) -> dict[str, str]:
    """Return the version of each of an interpreter's packages, and that of "python" itself."""
    try:
        return dict(processes.ask_python(python, _LIST_PACKAGES))
    except (OSError, ValueError):
        raise UsageError(f"{python} does not run as a Python 3 interpreter") from None


def differing_packages(first: str, second: str) -> dict[str, list[str | None]]:
    """Return both interpreters' versions of each package in which they differ."""
    old, new = packages_of(first), packages_of(second)
    names = sorted(old.keys() | new.keys(), key=lambda name: (name != "torch", name))
    return {n: [old.get(n), new.get(n)] for n in names if n and old.get(n) != new.get(n)}


def relay_address(python: str) -> str:
    """Return the address of the relay in this interpreter, which is started on first use."""
    with _starting:
        if python not in _relays:
            _relays[python] = _start_relay(python)
    return _relays[python][1]


def _start_relay(python: str) -> tuple[processes.Child, str]:
    # Copies of these packages alone, so that nothing else of this environment comes along.
    folder = Path(tempfile.mkdtemp(dir=scratch_folder()))
    for spec in map(find_spec, ("gradgauge", "asv_runner", "pympler")):
        if spec and spec.origin:
            shutil.copytree(Path(spec.origin).parent, folder / spec.name)
    paths = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    variables = {"PYTHONPATH": paths, "GRADGAUGE_CACHE": str(cache_folder())}
    variables |= dict.fromkeys((LENT, "TMPDIR"), scratch_folder())
    with (folder / "log").open("wb") as log:
        command = [python, "-P", "-c", "from gradgauge.execution.relay import serve; serve()"]
        relay = processes.Child(command, variables, log)
    for line in map(os.fsdecode, relay.stdout or ()):
        if line.startswith(LENT):  # An import may have printed something first.
            return relay, str(json.loads(line.removeprefix(LENT)))
    raise UsageError(f"{python} cannot start a worker: {processes.last_line(folder / 'log')}")
