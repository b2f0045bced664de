"""The second test needs mindstudio-probe, which `nox -s npu` installs."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from gradgauge import Bound, grade
from gradgauge.numerics.msprobe import msprobe_grade
from support import randn


def figures(got, want):
    return grade("value", got, want, Bound()).msprobe


def our_grade(tested, benchmark, want):
    sides = ({"value": figures(got, want)} for got in (tested, benchmark))
    return msprobe_grade(*sides, str(tested.dtype).removeprefix("torch."))


def test_small_values_are_judged_apart():
    want = torch.tensor([1, 2**-21, 0], dtype=torch.float64)
    exact, near, far = (want.float() + torch.tensor([0, off, off]) for off in (0, 2**-31, 2**-29))
    assert figures(far, want) == [0, 0, 0, 1]
    assert (our_grade(near, exact, want), our_grade(far, exact, want)) == ("L2", "below L0")


def test_figures_of_the_first_release_are_graded_only_against_their_like():
    old, new = {"value": [0.0] * 3}, {"value": [0.0] * 4}
    assert [msprobe_grade(old, other, "float32") for other in (old, new)] == ["L2", ""]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_grade_is_msprobes_own(dtype):
    standards = "msprobe.pytorch.api_accuracy_checker.precision_standard"
    theirs = pytest.importorskip(f"{standards}.benchmark_compare", reason="run `nox -s npu`")
    columns, seen = theirs.ApiPrecisionCompareColumn, set()
    names = {
        "max_rel_error": columns.MAX_REL_ERR,
        "mean_rel_error": columns.MEAN_REL_ERR,
        "rmse": columns.RMSE,
        "small_value_err_ratio": columns.SMALL_VALUE_ERROR_RATE,
        "eb": columns.EB,
    }

    def row(got, want):
        given = {"bench_output": want.numpy(), "device_output": got.float().numpy(), "dtype": dtype}
        theirs.BenchmarkCompare(SimpleNamespace(**given, compare_column=(found := {}))).compare()
        assert figures(got, want) == pytest.approx([found[name] for name in names][:4], rel=1e-9)
        return {column: str(found[name]) for name, column in names.items()}

    floor = {torch.float32: 2**-14, torch.float16: 2**-11, torch.bfloat16: 2**-8}[dtype]
    for seed, scale, noise, added in itertools.product(
        range(3), (1, 1e-2, 1e-5), (0, 0.4, 0.8, 1.3, 1.7, 2.2, 5), (0, 1e-8)
    ):
        want = scale * randn(500, seed=seed, dtype=torch.float64) * (randn(500, seed=9) > -1.5)
        tested = (want * (1 + noise * floor * randn(500, seed=seed + 3)) + added).to(dtype)
        rows = {"row_npu": row(tested, want), "row_gpu": row(want.to(dtype), want)}
        met = (
            level
            for level, api_name in (("L2", "matmul"), ("L1", "embedding"), ("L0", "sin"))
            for given in [
                SimpleNamespace(**rows, dtype=dtype, compare_column={}, api_name=api_name)
            ]
            if theirs.BenchmarkPrecisionCompare(given).compare() == "pass"
        )
        seen.add(level := next(met, "below L0"))
        assert our_grade(tested, want.to(dtype), want) == level
    assert seen == {"L2", "L1", "L0", "below L0"}
