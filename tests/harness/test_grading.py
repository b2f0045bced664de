import math

import pytest
import torch

from gradgauge import Bound, Unavailable, Variant, grade
from gradgauge.numerics.checks import WORST
from gradgauge.numerics.draws import grade_draws
from support import failures, randn, seeded

NAN, INF = math.nan, math.inf


def graded(got, want, bound, dtype=torch.float32):
    return grade(
        "value", torch.tensor(got, dtype=dtype), torch.tensor(want, dtype=torch.float64), bound
    )


def test_the_figures():
    check = graded([3.0, 4.5], [3.0, 4.0], Bound(absolute=0.25))
    assert (check.error, check.largest_error, check.ulps, check.bound_used) == (0.1, 0.5, 2**20, 2)
    assert str(check) == "value: [1] is 4.5, should be 4 (2x the bound)"
    assert graded([3.0, 4.5], [3.0, 4.0], Bound(norm=0.2)).bound_used == 0.5
    assert graded([3.0, 4.5], [3.0, 4.0], Bound(absolute=0.1, relative=0.25)).bound_used == 0.5


def test_a_large_tensor_is_graded_as_a_whole():
    want = torch.ones(1000, 400, dtype=torch.float64)
    got = want.float()
    got[3, 1], got[987, 65] = 4, 5
    check = grade("value", got, want, Bound(norm=1e-3))
    assert check.detail == "[987, 65] is 5, should be 1"
    assert (check.largest_error, check.ulps) == (4, 2**25)
    assert check.error == pytest.approx(5 / math.sqrt(400_000))


@pytest.mark.parametrize("bound", [Bound(absolute=1, relative=1), Bound(norm=1)])
@pytest.mark.parametrize(("got", "want"), [(NAN, 1), (INF, 1), (1, INF), (-INF, INF), (NAN, INF)])
def test_a_non_number_that_the_oracle_lacks_is_the_worst_failure(got, want, bound):
    check = graded([1, got], [1, want], bound)
    assert not check.passed
    assert check.error == WORST


@pytest.mark.parametrize(("rest", "status"), [([], "unchecked"), ([1.0], "ok")])
def test_the_oracles_own_non_numbers_and_overflows_are_left_out(rest, status):
    got, want = [NAN, 1, -INF, INF, *rest], [NAN, NAN, -INF, 1e6, *rest]
    assert graded(got, want, Bound(), torch.float16).status == status


def test_the_bound_follows_the_dtype():
    bound = Bound(absolute=1e-5)
    assert graded([1 + 1e-6], [1], bound).passed
    assert not graded([1 + 1e-13], [1], bound, torch.float64).passed
    assert graded([1.0], [1 + 2**-8], bound, torch.bfloat16).passed
    assert not graded([1.0], [1 + 2**-7], bound, torch.bfloat16).passed


def test_a_wrong_shape_is_not_broadcast_away():
    assert not graded([1.0], [1.0, 1.0], Bound(absolute=1)).passed


@pytest.mark.parametrize(("temperature", "passes"), [(1.0, True), (1.05, False), (0.95, False)])
def test_draws_show_a_wrong_temperature(temperature, passes):
    logits = randn(10, 50, dtype=torch.float64)
    draws = (logits / temperature).softmax(1).multinomial(10_000, True, generator=seeded(1))
    assert (not failures(grade_draws(draws, logits.softmax(1)))) == passes


def test_one_impossible_draw_or_one_missing_rare_class_fails():
    probabilities = torch.tensor([[0.999, 0.001, 0.0]], dtype=torch.float64)
    draws = probabilities.multinomial(100_000, True, generator=seeded())
    assert "class counts" in failures(grade_draws(0 * draws, probabilities))[0]
    draws[0, 5] = 2
    assert "drew class 2" in failures(grade_draws(draws, probabilities))[0]


def test_only_a_targets_own_absence_is_unavailable(tmp_path, monkeypatch):
    (tmp_path / "broken_subject.py").write_text("import a_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    for absent in ("math:nothing", "nowhere.at_all:f"):
        with pytest.raises(Unavailable):
            Variant("v", absent).load()
    with pytest.raises(ModuleNotFoundError):
        Variant("v", "broken_subject:f").load()
