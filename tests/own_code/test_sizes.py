"""Long axes, functions of sizes, `valid=`, KernelBench's files and sweeps."""

import pytest
import torch
from torch import randn

import gradgauge as package
from gradgauge import UsageError, assert_accurate, function_routine, measure
from gradgauge.subjects.function import sizing

pytestmark = pytest.mark.filterwarnings("ignore:unchecked")


def shapes(routine, name="x"):
    made = (each.make(torch.Generator().manual_seed(0)) for each in routine.hard_workloads)
    return {tuple(call.inputs[name].shape) for call in made}


def test_each_axis_passes_16_bits_while_the_others_are_small():
    found = shapes(function_routine(lambda x: x.softmax(-1), {"x": randn(8, 12, 16)}))
    for axis in range(3):
        long = {shape for shape in found if shape[axis] > 2**15}
        assert {shape[axis] for shape in long} == {32_771, 65_539}
        assert all(2 <= sorted(shape)[0] <= sorted(shape)[1] <= 4 for shape in long)


def test_an_axis_that_the_oracle_cannot_afford_stays_short():
    routine = function_routine(lambda x: x @ x.T, {"x": randn(8, 12)})
    assert max(rows for rows, _ in shapes(routine)) < 2**15
    assert "x_dim0 past 65,535" in routine.note


def test_an_axis_that_only_the_subject_cannot_afford_is_unchecked():
    def quadratic(x):
        assert len(x) < 10_000, "this would take all the memory"
        return torch.ones(len(x), len(x), dtype=x.dtype).tril() @ x

    routine = function_routine(quadratic, {"x": randn(8)}, against=lambda x: x.cumsum(0))
    with pytest.warns(UserWarning, match="too much time or memory"):
        assert_accurate(routine, workload=["captured", "x_dim0_size65539"])


def in_32_bits(x):
    """Offsets wrap around, so the end of the result repeats its start."""
    return x.flatten()[torch.arange(x.numel()) % sizing.OFFSET_LIMIT].view_as(x).tanh()


def test_the_case_past_32_bits_runs_on_request_and_finds_a_wrapped_offset(monkeypatch):
    monkeypatch.setattr(sizing, "OFFSET_LIMIT", 1 << 20)  # The real one needs 10 GB.
    inputs, trusted = {"x": randn(16, 32)}, lambda x: x.tanh()
    assert assert_accurate(function_routine(trusted, inputs, against=trusted), workload="over_2_31")
    wrong = function_routine(in_32_bits, inputs, against=trusted)
    assert wrong.workload("over_2_31").on_request
    with pytest.raises(AssertionError, match="over_2_31"):
        assert_accurate(wrong, workload="over_2_31")


def test_the_case_past_32_bits_is_refused_without_the_memory(monkeypatch):
    monkeypatch.setattr("gradgauge.devices.base.Device.free_bytes", lambda _: 10**9)
    with pytest.raises(UsageError, match="GB are free"):
        assert_accurate(function_routine(torch.tanh, [randn(16, 32)]), workload="over_2_31")


def low_rank(rows=8, rank=2):
    factor = randn(rows, rank)
    return {"x": factor @ factor.T}


def test_a_function_of_sizes_makes_every_variation():
    routine = function_routine(lambda x: x.tanh(), low_rank)
    names = {each.name for each in routine.hard_workloads}
    assert {"rows_size7", "rank_size1", "large"} <= names
    large = routine.workload("large").make(torch.Generator().manual_seed(0)).inputs["x"].detach()
    assert (int(torch.linalg.matrix_rank(large)), bool(large.abs().max() > 100)) == (2, True)


def test_a_function_of_sizes_finds_a_fault_at_another_size():
    def even_rows(x):
        return x * (torch.arange(len(x)) < len(x) // 2 * 2)

    with pytest.raises(AssertionError, match="rows_size1"):
        assert_accurate(function_routine(even_rows, low_rank, against=lambda x: x * 1), quick=True)


def test_a_predicate_drops_variations():
    def pairs(x):
        return x.view(len(x), -1, 2).sum((1, 2))

    inputs, trusted = {"x": randn(6, 8)}, lambda x: x.sum(1)
    with pytest.raises(AssertionError):
        assert_accurate(function_routine(pairs, inputs, against=trusted), workload="x_dim1_size*")
    even = function_routine(pairs, inputs, against=trusted, valid=lambda x: x.shape[1] % 2 == 0)
    assert assert_accurate(even, workload="x_dim1_size*")
    assert len({columns for _, columns in shapes(even)}) > 4


EXAMPLE = randn(4, 4)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"valid": lambda x: False}, "drops the example itself"),
        ({"valid": lambda x: torch.equal(x, EXAMPLE)}, "drops every variation"),
        ({"valid": lambda x: 1 / 0}, "`valid` raises ZeroDivisionError"),
        ({"inputs": lambda n=3: {}["x"]}, r"\(n=3\) raises KeyError"),
        ({"inputs": lambda n=10**6: randn(n, n)}, "the limit is 268,435,456"),
        ({"inputs": lambda n=3: "x"}, "the result of"),
        ({"sweep": {"x_dim0": [10**9]}}, "the limit is 268,435,456"),
        ({"sweep": {"x_dim0": [0]}}, "whole numbers from 1"),
        ({"sweep": {"rows": [8]}}, "Choose from: x_dim0, x_dim1"),
    ],
)
def test_bad_input_is_refused(how, message):
    with pytest.raises(UsageError, match=message):
        function_routine(lambda x: x.tanh(), **{"inputs": {"x": EXAMPLE}, **how})


PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, 4)

    def forward(self, x):
        return self.linear(x).tanh()

batch, width = {batch}, 8

def get_inputs():
    return [torch.randn(batch, width)]

def get_init_inputs():
    return [width]
"""


@pytest.mark.parametrize(("formula", "status"), [("tanh()", 0), ("clamp(-1, 1)", 1)])
def test_files_in_kernelbenchs_form(gradgauge, tmp_path, formula, status):
    problem = PROBLEM.format(batch=6)
    (tmp_path / "19_Layer (a).py").write_text(problem)
    solution = problem.replace("class Model", "class ModelNew").replace("tanh()", formula)
    (tmp_path / "solution.py").write_text(solution.partition("batch,")[0])
    flags = ["--function", "solution.py", "--against", "19_Layer (a).py", "--workload=captured"]
    assert gradgauge("verify", *flags, cwd=tmp_path).status == status


def test_a_problem_of_gigabytes_gets_a_smaller_batch(tmp_path):
    (tmp_path / "problem.py").write_text(PROBLEM.format(batch=2**32))
    assert "they have batch = 524288" in function_routine(str(tmp_path / "problem.py")).note


KERNELS = """
import torch

def plain(x): return x * x.sigmoid()
def wrong(x): return x * (1.01 * x).sigmoid()
def trusted(x): return torch.nn.functional.silu(x)
def make(rows=4, columns=8): return {"x": torch.randn(rows, columns)}
"""
FIGURES = ["forward_time", "backward_time", "peak_memory", "error"]


def test_a_sweep_of_several_functions(gradgauge, tmp_path):
    (tmp_path / "k.py").write_text(KERNELS)
    flags = ["--function=k:plain", "--function=k:wrong", "--against=k:trusted", "--inputs=k:make"]
    finished = gradgauge("run", *flags, "--sweep", "rows=16, 1_024", "--quick", cwd=tmp_path)
    assert (finished.status, "backward time" in finished.out) == (1, True)
    table = package.load(folder := tmp_path / "reports/latest")
    figures = table.pivot_table("value", ["variant", "swept_size"], "metric")[FIGURES]
    assert (len(figures), bool((figures > 0).all(axis=None))) == (6, True)
    assert figures.peak_memory["plain", 1024] > 32 * figures.peak_memory["plain", 16]
    assert figures.error["wrong", 16] > 1000 * figures.error["plain", 16]
    for file in ("sweep.svg", "index.html"):
        assert "backward time (float32, cpu)" in (folder / file).read_text()


def test_a_sweep_in_python(tmp_path):
    routine = function_routine([torch.sin, torch.cos], [randn(4, 8)], sweep={"arg0_dim1": [4, 64]})
    table = measure(routine, out=tmp_path).query("metric == 'forward_time'")
    assert sorted(zip(table.variant, table.swept_size, strict=True)) == [
        *[("cos", 4), ("cos", 64), ("sin", 4), ("sin", 64)]
    ]
    assert (tmp_path / "sweep.svg").exists()
