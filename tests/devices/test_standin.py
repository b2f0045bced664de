"""The stand-in cannot be removed from a process, so each test gets a worker."""

import re

import pytest

from gradgauge.devices.kernel_table import KernelTable
from gradgauge.gate.record import read_comparison
from gradgauge.results.store import read_run
from support import (
    ROOT,
    UNCHECKED_IN_FLOAT32,
    commit_all,
    make_project,
    needs_the_stand_in,
    run_module,
)

pytestmark = needs_the_stand_in
STAND_IN = "--device=npu-standin"
SUITE = """
import copy, torch
from gradgauge import *

def synchronises(x):
    torch.npu.synchronize()
    return 2 * x

def make(generator):
    return {"x": torch.randn(3, 5, generator=generator).T}

def same_bits(x):
    assert torch.equal(x.cpu(), make(torch.Generator().manual_seed(0))["x"].to(x.dtype))
    return 2 * x

variants = {
    "right": lambda x: 2 * copy.deepcopy(x),
    "item": lambda x: 2 * x + 0 * x.sum().item(),
    "mask": lambda x: 2 * x + 0 * x[x > 0].sum(),
    "upload": lambda x: x * torch.tensor([2.0], device=x.device),
    "download": lambda x: (2 * x.cpu()).to(x.device),
    "synchronises": synchronises,
    "same_bits": same_bits,
    "mixed": lambda x: x * torch.full((3,), 2.0),
    "double": lambda x: (2 * x.double()).float(),
    "on_host": lambda x: x.numpy(),
}
toy = FunctionRoutine(
    name="toy", oracle=lambda x: x + x, bound=Bound(),
    variants=[Variant(name, f, role="subject") for name, f in variants.items()],
    workloads=[Workload("small", make)],
)
"""
GROWTH = """
from dataclasses import replace
import torch
from gradgauge import Workload, models
from gradgauge.declarations.suite import load_suite
from pathlib import Path

bundled = load_suite(Path(FOLDER)).routines

def sized(name, maker, *sizes, **options):
    return replace(bundled[name], hard=(), workloads=[
        Workload(f"n{n}", maker(n), options) for n in sizes
    ])

tensors = lambda n: models.random_parameters(lambda: [(4,)] * n)
rmsprop = sized("rmsprop", tensors, 2, 20, centered=True, momentum=0.9, master_weights=True)
grda = sized("grda", tensors, 2, 20, c=0.01)
scores = lambda n: lambda chance: {"x": torch.randn(2, n, generator=chance)}
log_esp = sized("log_esp", scores, 100, 10_000, k=5)
"""


def test_it_counts_waits_and_refuses_what_a_card_would(gradgauge, tmp_path):
    finished = gradgauge("run", STAND_IN, "--out", "out", cwd=make_project(tmp_path, SUITE))
    results = {each.variant: each for each in read_run(tmp_path / "out/results.json").results}
    waits = {name: r.metrics["host_syncs"].value for name, r in results.items() if r.status == "ok"}
    assert waits == {
        "right": 0,
        "item": 1,
        "mask": 1,
        "upload": 1,
        "download": 2,
        "synchronises": 1,
        "same_bits": 1,
    }
    assert "same device" in results["mixed"].reason
    assert "float64" in results["double"].reason
    assert not any("time" in name for each in results.values() for name in each.metrics)
    outputs = [
        finished.out,
        finished.err,
        *(file.read_text() for file in (tmp_path / "out").iterdir()),
    ]
    assert not re.findall(r".{0,30}(?<![-_])\bnpu\b(?!-standin).{0,30}", "\n".join(outputs), re.I)


@pytest.mark.parametrize(
    "cases", [["--dtype=float32"], ["--dtype=bfloat16", "--dtype=float16", "--workload=ordinary"]]
)
def test_every_portable_subject_passes_verify(gradgauge, tmp_path, cases):
    finished = gradgauge(
        "verify", STAND_IN, "--variant=portable", *cases, "--out", tmp_path, cwd=ROOT
    )
    assert finished.status == 0, finished.out
    results = read_run(tmp_path / "results.json").results
    assert len({result.setting.routine for result in results}) == 11
    assert not any(result.fallbacks for result in results)
    for result in results:
        unchecked = result.setting.workload in UNCHECKED_IN_FLOAT32[result.setting.routine]
        assert result.status == ("unchecked" if unchecked else "ok"), result


def test_no_portable_subject_waits_in_a_loop(gradgauge, tmp_path):
    small = [f"--workload={name}" for name in ("256x1000*5", "256x1000", "1000x256", "2000x50")]
    gradgauge("run", "--quick", STAND_IN, "--variant=portable", *small, "--out", tmp_path, cwd=ROOT)
    results = read_run(tmp_path / "results.json").results
    waits = {result.setting.routine: result.metrics["host_syncs"].value for result in results}
    # Sever waits for its finite rows, its seeded start and its kept rows, once each.
    assert waits.pop("sever") == 3
    assert list(waits.values()) == [0] * 10


def test_operations_do_not_grow_with_the_tensors_or_the_classes(gradgauge, tmp_path):
    project = make_project(tmp_path, GROWTH.replace("FOLDER", repr(str(ROOT / "benchmarks"))))
    arguments = ["--variant=portable", "--dtype=float32", "--dtype=bfloat16", "--out=out"]
    assert gradgauge("run", STAND_IN, *arguments, cwd=project).status == 0
    counts = {}
    for result in read_run(project / "out/results.json").results:
        key = result.setting.routine, result.setting.dtype
        counts.setdefault(key, []).append(result.metrics["operations"].value)
    assert len(counts) == 6
    for (routine, _), (few, many) in counts.items():
        assert 0 < few <= many <= few * (2.5 if routine == "log_esp" else 1)


def test_the_gate_holds_both_counts(gradgauge, tmp_path):
    suite = SUITE.replace("variants.items()", "{'ours': 'twice:twice'}.items()")
    project = make_project(tmp_path, suite)
    (project / "twice.py").write_text("def twice(x):\n    return 2 * x\n")
    commit_all(project, "Right")
    assert gradgauge("compare", "HEAD", STAND_IN, cwd=project).status == 0
    (project / "twice.py").write_text("def twice(x):\n    return 2 * x if x.any() else x\n")
    finished = gradgauge("compare", "HEAD", STAND_IN, cwd=project)
    assert finished.status == 1
    assert "host syncs rose from 0 to 1" in finished.out
    change, *_ = read_comparison(project / "reports/compare/comparison.json").changes
    assert [each.metric for each in change.regressions()] == ["operations", "host_syncs"]
    assert change.time is None


def test_the_kernel_table_follows_an_operation_down_to_its_kernels():
    table = KernelTable(
        "1", "supported:\n- add.Tensor\n- func: sum.dim(Tensor self) -> Tensor\n- mm.out\n"
    )
    assert not table.lacks("add.Tensor", ["add.out"])
    assert not table.lacks("mm", ["mm"])
    assert not table.lacks("trace", ["sum.out"])
    assert table.lacks("logcumsumexp", ["_logcumsumexp"]) == {"logcumsumexp"}
    assert table.lacks("sum.out", ["sum.out"]) == {"sum.out"}
    assert table.lacks("_foreach_max", ["sum.dim"]) == {"_foreach_max"}


def test_it_works_in_an_ordinary_pytest_run(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        """
import gradgauge, pytest, torch

def train():
    model = torch.nn.Linear(3, 3)
    model(torch.ones(3)).sum().backward()
    torch.optim.Adam(model.parameters()).step()

def check(function):
    routine = gradgauge.function_routine(function, [torch.randn(4, 5)], against=torch.sin)
    gradgauge.assert_accurate(routine, device="npu-standin", dtype="float32")

def test_on_the_cpu_first(): train()
def test_right(): check(lambda x: x.sin())
def test_on_the_cpu_again(): train()
def test_wrong():
    with pytest.raises(AssertionError, match="gradient"):
        check(lambda x: x.sin().detach() + (x - x.detach()))
def test_optimizer():
    routine = gradgauge.optimizer_routine(torch.optim.SGD)
    gradgauge.assert_accurate(routine, device="npu-standin", workload="ordinary", dtype="float32")
"""
    )
    finished = run_module("pytest", cwd=tmp_path)
    assert "5 passed" in finished.stdout, finished.stdout
