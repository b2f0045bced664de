import json
import shutil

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
