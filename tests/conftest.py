import shutil
import sys
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings

from gradgauge.cli import main
from support import ROOT

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

SLOWEST_FILES = [
    "test_init.py",
    "test_functions.py",
    "test_behaviour.py",
    "test_optimizers.py",
    "test_standin.py",
    "test_verify.py",
    "test_asv.py",
]


def pytest_collection_modifyitems(items):
    """A slow file that starts late would leave the other worker idle."""
    places = {name: place for place, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.fixture(autouse=True)
def _undisturbed(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # A command may add a project's folders.
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # It disables a child's benchmarks.
    torch.set_num_threads(1)
    torch.manual_seed(0)


@dataclass
class Finished:
    status: int
    out: str
    err: str


@pytest.fixture
def gradgauge(monkeypatch, capsys):
    """The command line, in this process. Its workers are real."""

    def invoke(*arguments, cwd):
        monkeypatch.chdir(cwd)
        monkeypatch.setattr(sys, "argv", ["gradgauge", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Finished(stop.value.code, *capsys.readouterr())

    return invoke


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of this project, without its history."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("src", "impl", "benchmarks"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "asv.conf.json", "conftest.py", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder
