import json
import shutil

import pytest

from support import ROOT, make_project, run_module

SUITE = """
import torch
from gradgauge import *

toy = FunctionRoutine(
    name="toy", oracle=lambda x: x + x, bound=Bound(absolute=1e-5),
    variants=[
        Variant("right", lambda x: x + x, role="subject"),
        Variant("wrong", lambda x: 3 * x, role="subject"),
        Variant("absent", "math:doubled", role="subject"),
        Variant("wrong_peer", lambda x: 3 * x),
    ],
    workloads=[Workload("small", lambda generator: {"x": torch.ones(100)})],
)
"""


def test_it_times_every_case_and_fails_only_a_wrong_subject(tmp_path):
    project = make_project(tmp_path, SUITE)
    shutil.copy(ROOT / "conftest.py", project)
    shutil.copy(ROOT / "benchmarks/test_suite.py", project / "suite")
    options = [
        "--benchmark-only",
        "--benchmark-json=out.json",
        "--quick",
        "--dtype=float64",
        "--device=cpu",
    ]
    finished = run_module("pytest", "suite", *options, cwd=project)
    assert "1 failed, 2 passed, 1 skipped" in finished.stdout
    assert "FAILED suite/test_suite.py::test_case[toy-small-float64-cpu-1-wrong]" in finished.stdout

    stored = json.loads((project / "out.json").read_text())["benchmarks"]
    figures = {entry["extra_info"]["variant"]: entry["extra_info"] for entry in stored}
    assert (figures["right"]["peak_memory"], figures["right"]["error"]) == (800, 0)
    assert (figures["wrong_peer"]["status"], figures["wrong_peer"]["error"]) == ("failed", 0.5)
    assert all(entry["stats"]["rounds"] >= 7 for entry in stored)


def test_the_bundled_suite_runs():
    options = [
        "--benchmark-only",
        "--quick",
        "--routine=mode",
        "--workload=4096x18",
        "--variant=portable",
    ]
    assert "1 passed" in run_module("pytest", "benchmarks", *options, cwd=ROOT).stdout


@pytest.mark.parametrize("place", [".", "tests", "tests/unit"])
def test_a_projects_own_device_option_stays_its_own(tmp_path, place):
    make_project(
        tmp_path,
        """
        import torch, gradgauge
        toy = gradgauge.function_routine(torch.sin, [torch.ones(3)])
        """,
    )
    templates = ROOT / "src/gradgauge/starter/templates"
    for name in ("conftest.py", "test_suite.py"):
        shutil.copy(templates / f"{name}.jinja", tmp_path / "suite" / name)
    (tmp_path / "suite/__init__.py").touch()
    (tmp_path / "tests/unit").mkdir(parents=True)
    (tmp_path / place / "conftest.py").write_text(
        "def pytest_addoption(parser):\n    parser.addoption('--device', default='gpu')\n"
    )
    (tmp_path / "tests/unit/test_own.py").write_text(
        "def test_own(request):\n    assert request.config.getoption('device') == 'gpu'\n"
    )
    ways = [], ["suite", "tests"], ["suite", "tests/unit", "--device=gpu", "--gradgauge-device=cpu"]
    for arguments in ways:
        finished = run_module("pytest", *arguments, "-k", "test_own", cwd=tmp_path)
        assert "1 passed" in finished.stdout, finished.stdout + finished.stderr
