"""A copy of this project in git, with one commit for each planted change."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gradgauge.declarations.project import Project, find_project
from studies.repositories import commit

ROOT = Path(__file__).parent.parent
# Those without a backward pass, so that a wrapper can slow the whole of a call by a known share.
ROUTINES = ("mode", "conjugate_gradient", "sample", "noise_mode")

# Every commit has the wrapper, so that they differ in the planted change alone. Reading a thread's
# own clock would take longer than 3% of a short call.
_WRAPPER = """

def _planted(function, starts=False, ends=False):
    import time

    def wrapper(*args, **kwargs):
        global _start
        if starts:
            _start = time.perf_counter()
        result = function(*args, **kwargs)
        if ends:
            end = _start + (time.perf_counter() - _start) * {time_factor}
            while time.perf_counter() < end:
                pass
        return result

    return wrapper


conjugate_gradient = _planted(conjugate_gradient, starts=True, ends=True)
# A timed call constructs the distribution too.
CategoricalPd.__init__ = _planted(CategoricalPd.__init__, starts=True)
for _name in ("mode", "sample", "noise_mode"):
    setattr(CategoricalPd, _name, _planted(getattr(CategoricalPd, _name), ends=True))
"""
_TIME_FACTORS = {"base": 1.0, "unchanged": 1.0, "2% slower": 1.02, "3% slower": 1.03}


@dataclass(frozen=True)
class Repository:
    folder: Path
    project: Project
    commits: dict[str, str]


@contextmanager
def planted_repository(time_factors: Mapping[str, float] = _TIME_FACTORS) -> Iterator[Repository]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in ("src", "impl", "benchmarks"):
            shutil.copytree(
                ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        for name in ("pyproject.toml", "README.md", "asv.conf.json", "conftest.py", ".gitignore"):
            shutil.copy(ROOT / name, folder)
        entry = folder / "impl/gradgauge_impl/__init__.py"
        source, commits = entry.read_text(), {}
        for change, factor in time_factors.items():
            entry.write_text(source + _WRAPPER.format(time_factor=factor))
            commits[change] = commit(folder, change)
        yield Repository(folder, find_project(folder), commits)
