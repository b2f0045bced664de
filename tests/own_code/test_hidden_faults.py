"""Faults that the example does not show, and right code whose inputs have structure."""

import pytest
import torch
from tests.own_code import hidden_optimizer_faults as optimizers
from tests.own_code.hidden_faults import CASES

from gradgauge import assert_accurate, function_routine, optimizer_routine

pytestmark = pytest.mark.filterwarnings("ignore:unchecked", "ignore:warning")
# The variation that must find each fault.
FOUND_BY = {
    "wrong_buffer": "captured",
    "missing_bias": "captured",
    "eval_mode": "eval",
    "backward_without_trusted_code": "captured",
    "accidental_value_error": "x_dim1_size129",
    "over_65535_rows": "x_dim0_size65539",
    "length_in_16_bits": "x_dim1_size32771",
    "negative_weights": "mixed_signs_weight",
    "option_never_varied": "with_average_False",
}


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.wrong])
def test_a_wrong_function_fails(name):
    case = CASES[name]
    routine = function_routine(case.wrong, case.inputs(), against=case.trusted)
    assert not routine.workload(FOUND_BY[name]).on_request
    with pytest.raises(AssertionError):
        assert_accurate(routine, workload=FOUND_BY[name])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.right])
def test_a_right_function_passes(name):
    case = CASES[name]
    for right in case.right:
        assert assert_accurate(function_routine(right, case.inputs(), against=case.trusted))


@pytest.mark.parametrize(
    ("wrong", "workload"),
    [
        (optimizers.DecayAfterUpdate, "with_large_decay"),
        (optimizers.ClipsEachGroup, "with_max_grad_norm_in_groups"),
        (optimizers.SkipsFirstMomentAtZero, "with_betas_0_0_999"),
        (optimizers.CountsIdleGroups, "group_late"),
    ],
)
def test_a_wrong_optimizer_fails(wrong, workload):
    with pytest.raises(AssertionError, match="drift"):
        assert_accurate(optimizer_routine(wrong, against=optimizers.Trusted), workload=workload)


def test_the_right_optimizer_passes():
    assert assert_accurate(optimizer_routine(optimizers.AdamW, against=optimizers.Trusted))


def test_a_decay_that_bfloat16_loses_is_reported(recwarn):
    def warned(**options):
        recwarn.clear()
        routine = optimizer_routine(torch.optim.AdamW, options=options)
        assert_accurate(routine, workload="small_decay")
        return any("loses a weight decay" in str(each.message) for each in recwarn)

    assert warned()
    assert not warned(lr=0.1, weight_decay=0.5)
