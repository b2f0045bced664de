"""The search for a worst input, and its shrinker. None of these runs out of time."""

import json
import math

import pytest
import torch
from torch.nn import functional

from gradgauge import Bound, FunctionRoutine, HardInputs, Variant, Workload
from gradgauge.cases import Group, Setting
from gradgauge.reproducing.hunt import search
from gradgauge.reproducing.shrinkable import DeclaredInput
from gradgauge.reproducing.shrinking import shrink
from support import randn


def sized(rows, columns):
    return lambda generator: {"x": torch.randn(rows, columns, generator=generator)}


def labelled(rows, columns):
    return lambda generator: {
        **sized(rows, columns)(generator),
        "label": torch.randint(columns, (rows,), generator=generator),
    }


def form(make=sized, **more):
    return HardInputs(make, (8, 8), ("x",), ["ordinary"], **more)


def shrunk(form, x, fails, seed=0):
    start = DeclaredInput(form, *x.shape, seed, (x,))
    assert fails(**start.inputs())
    return shrink(start, lambda candidate: fails(**candidate.inputs())).inputs()


@pytest.mark.parametrize("place", [(0, 0), (2, 3), (3, 6)])
def test_rows_and_columns_go_on_every_side_of_the_fault(place):
    x = randn(4, 7)
    x[place] = 91.3
    assert shrunk(form(), x, lambda x: (x > 90).any())["x"].tolist() == [[91]]


def test_columns_that_the_routine_needs_stay_as_zeros():
    x = randn(2, 6)
    x[1, 5] = -math.inf
    found = shrunk(form(fewest_columns=3), x, lambda x: x.isinf().any())
    assert found["x"].tolist() == [[0, 0, -math.inf]]


@pytest.mark.parametrize(("low", "high", "plain"), [(2, 4, 3), (3.2, 3.4, 3.25), (3.29, 3.31, 3.3)])
def test_a_value_gets_as_round_as_the_fault_allows(low, high, plain):
    found = shrunk(form(), torch.tensor([[3.3]]), lambda x: low < x.item() < high)
    assert found["x"].item() == pytest.approx(plain)


@pytest.mark.parametrize("seed", range(5))
def test_a_fault_that_needs_a_certain_label_shrinks_too(seed):
    def fails(x, label):
        return (x.gather(1, label[:, None]) > 90).any()

    x = randn(3, 4)
    x[2, DeclaredInput(form(labelled), 3, 4, seed).ordinary()["label"][2]] = 95
    assert shrunk(form(labelled), x, fails, seed)["x"].tolist() == [[95]]


def searched(seed, folder):
    """The inputs saved for a softplus that overflows, and how many were tried."""
    softplus = FunctionRoutine(
        name="softplus",
        oracle=lambda x: -functional.logsigmoid(-x),
        bound=Bound(absolute=1e-5, relative=1e-5),
        variants=[Variant("naive", lambda x: x.exp().log1p(), role="subject")],
        workloads=[Workload("plain", sized(8, 8))],
        hard=[form()],
    )
    group = Group(Setting("softplus", "ordinary", "float32", "cpu", 1), ("naive",), seed)
    result = search(softplus, group, 600, folder)
    assert result.status == "failed"
    (file,) = folder.glob("*.json")
    return json.loads(file.read_text())["inputs"]["x"]["values"], result.metrics["inputs_tried"]


def test_every_seed_ends_at_one_whole_number_and_ends_there_again(tmp_path):
    first, again = (
        [searched(seed, tmp_path / name / str(seed)) for seed in range(20)]
        for name in ("first", "again")
    )
    assert all(values in [[n] for n in range(89, 101)] for values, _ in first)
    assert first == again
    assert any(each != first[0] for each in first)
