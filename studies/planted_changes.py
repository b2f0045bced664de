"""A copy of this project in git, with one commit for each planted change."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gradgauge.declarations.project import Project, find_project
from gradgauge.git import git

ROOT = Path(__file__).parent.parent
# Those without a backward pass, so that a wrapper can slow the whole of a call by a known share.
ROUTINES = ("mode", "conjugate_gradient", "sample", "noise_mode")

# Every commit has the wrapper, so that they differ in the planted change alone.
_WRAPPER = """

def _planted(function):
    import time

    import torch

    def wrapper(*args, **kwargs):
        start = time.thread_time()
        ballast = torch.empty({extra_bytes}, dtype=torch.uint8)
        result = function(*args, **kwargs)
        if {spoils}:  # Mirror the distance from a float64 run, ten times over.
            exact = function(**{{name: value.double() for name, value in kwargs.items()
                                if torch.is_tensor(value)}})
            result = (exact + 10 * (result - exact)).float()
        end = start + (time.thread_time() - start) * {time_factor}
        while time.thread_time() < end:
            pass
        return result

    return wrapper


conjugate_gradient = _planted(conjugate_gradient)
for _name in ("mode", "sample", "noise_mode"):
    setattr(CategoricalPd, _name, _planted(getattr(CategoricalPd, _name)))
"""
_NOTHING = {"extra_bytes": 0, "spoils": False, "time_factor": 1.0}
_CHANGES: dict[str, dict[str, float]] = {
    "base": {},
    "unchanged": {},
    "2% slower": {"time_factor": 1.02},
    "3% slower": {"time_factor": 1.03},
    "5% slower": {"time_factor": 1.05},
    "1 MB more": {"extra_bytes": 1_000_000},
    "ten times the error": {"spoils": True},
}


@dataclass(frozen=True)
class Repository:
    folder: Path
    project: Project
    commits: dict[str, str]


@contextmanager
def planted_repository() -> Iterator[Repository]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in ("src", "impl", "benchmarks"):
            shutil.copytree(
                ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        for name in ("pyproject.toml", "README.md", "asv.conf.json", "conftest.py", ".gitignore"):
            shutil.copy(ROOT / name, folder)
        git(folder, "init", "--quiet")
        entry = folder / "impl/gradgauge_impl/__init__.py"
        source, commits = entry.read_text(), {}
        for change, settings in _CHANGES.items():
            entry.write_text(source + _WRAPPER.format(**_NOTHING | settings))
            git(folder, "add", "--all")
            identity = ("-c", "user.name=study", "-c", "user.email=study@example.invalid")
            git(folder, *identity, "commit", "--quiet", "--allow-empty", "--message", change)
            commits[change] = git(folder, "rev-parse", "HEAD")
        yield Repository(folder, find_project(folder), commits)
