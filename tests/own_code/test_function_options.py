"""A function's options and plain numbers take other values, alone and in pairs."""

import enum
import inspect
from typing import Literal

import pytest
import torch
from torch import nn, randn

from gradgauge import assert_accurate, function_routine

pytestmark = pytest.mark.filterwarnings("ignore:unchecked")


class Side(enum.Enum):
    LEFT = 1
    RIGHT = -1


def layer(
    x,
    centre: bool = False,
    squash: Literal["tanh", "sin"] = "tanh",
    side: Side = Side.LEFT,
    cap: float | None = None,
    scale=2.0,
    reduction="none",
    dim=-1,
):
    x = (x - x.mean(dim, keepdim=True) * centre).roll(side.value, dim) * scale
    x = getattr(x if cap is None else x.clamp_max(cap), squash)()
    return {"none": torch.clone, "sum": torch.sum}[reduction](x)


def wrong_where(**setting):
    def subject(x, **options):
        return layer(x, **options) + 0.01 * (setting.items() <= options.items())

    subject.__signature__ = inspect.signature(layer)
    return subject


@pytest.mark.parametrize(
    "setting",
    [
        {"centre": True},
        {"squash": "sin"},
        {"side": Side.RIGHT},
        {"cap": 0.0},
        {"scale": 0.0},
        {"reduction": "sum"},
        {"dim": 0},
        {"centre": True, "squash": "sin"},
        {"centre": True, "cap": 0.5},
    ],
    ids=str,
)
def test_a_fault_in_one_setting_is_found(setting):
    routine = function_routine(wrong_where(**setting), {"x": randn(6, 8)}, against=layer)
    with pytest.raises(AssertionError, match=r"value: an offset of 0\.01"):
        assert_accurate(routine, workload="with_*")


def test_the_same_code_passes_in_every_setting():
    routine = function_routine(layer, {"x": randn(6, 8)}, against=layer)
    assert assert_accurate(routine, workload="with_*")
    assert "Never varied" not in routine.note


def test_the_note_names_an_option_that_only_the_subject_has():
    routine = function_routine(lambda x, block=64: x + x, [randn(4)], against=lambda x: 2 * x)
    assert "Never varied: block." in routine.note


def test_a_value_that_the_trusted_code_refuses_is_not_tried():
    def trusted(x, temperature=2.0):
        if temperature <= 0:
            raise ValueError("it must be positive")
        return (x / temperature).softmax(-1)

    names = {each.name for each in function_routine(trusted, [randn(4, 5)]).hard_workloads}
    assert ("with_temperature_1_4" in names, "with_temperature_0" in names) == (True, False)


class NormThatIgnoresEps(nn.LayerNorm):
    def __init__(self, normalized_shape, eps=1e-5):
        super().__init__(normalized_shape)


def test_the_options_of_a_modules_class_vary():
    how = {"against": nn.LayerNorm, "options": {"normalized_shape": 8}}
    with pytest.raises(AssertionError, match="with_eps"):
        assert_accurate(function_routine(NormThatIgnoresEps, [randn(6, 8)], **how), quick=True)


@pytest.mark.parametrize("training", [True, False])
def test_a_module_runs_in_both_modes_and_keeps_its_own(training):
    class AlwaysDrops(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(x, 0.5)

    wrong, right, trusted = (x.train(training) for x in (AlwaysDrops(), nn.Dropout(), nn.Dropout()))
    with pytest.raises(AssertionError):
        assert_accurate(function_routine(wrong, [randn(6, 8)], against=trusted), quick=True)
    assert assert_accurate(function_routine(right, [randn(6, 8)], against=trusted), quick=True)
    assert {wrong.training, right.training, trusted.training} == {training}


def test_a_flag_is_tried_at_odd_sizes():
    def trusted(x, halve=False):
        return x / (1 + halve)

    def in_pairs(x, halve=False):
        return trusted(x, halve) * (
            torch.arange(x.shape[1]) < x.shape[1] // (1 + halve) * (1 + halve)
        )

    routine = function_routine(in_pairs, [randn(6, 8)], against=trusted)
    with pytest.raises(AssertionError, match="with_halve_True_sizes_odd"):
        assert_accurate(routine, quick=True)


def test_a_negative_axis_is_tried_although_it_gives_the_same_result():
    def subject(x, dim):
        return x.softmax(max(dim, 0))

    inputs = {"x": randn(6, 8), "dim": 1}
    routine = function_routine(subject, inputs, against=lambda x, dim: x.softmax(dim))
    with pytest.raises(AssertionError, match="with_dim_minus_1"):
        assert_accurate(routine, workload="with_*")


def test_one_module_may_be_its_own_trusted_code():
    norm = nn.BatchNorm1d(8)
    assert assert_accurate(function_routine(norm, [randn(6, 8)], against=norm), quick=True)
