"""Faults near the size of rounding fail and are named, and other ways to round pass."""

import re

import pytest
import torch
from studies.functions import sharpness
from tests.numerics.rounding_faults import CASES

from gradgauge import assert_accurate, function_routine

DIAGNOSES = {
    "gain_of_half_a_percent": r"a gain of 1\.005",
    "truncation": "a drift toward zero .* truncating",
    "last_element_zero": "one element at the end of the last row is 0",
    "eight_elements_10_percent_off": r"eight elements at the end of the last row are (10|9\.\d)%",
    "one_float32_element": r"one element at the end of the last row is 0\.1% off",
    "bfloat16_accumulator": "a narrow accumulator",
    "hidden_by_a_mask": "value: ",
    "float8_scale_rounded": r"a gain of 0\.94",
}


def verify(subject, trusted, inputs, workload="captured"):
    routine = function_routine(subject, inputs, against=trusted)
    return assert_accurate(routine, workload=workload)


@pytest.mark.parametrize("name", DIAGNOSES)
def test_a_small_fault_fails_and_is_named(name):
    case = CASES[name]
    with pytest.raises(AssertionError, match=DIAGNOSES[name]):
        verify(case.wrong, case.trusted, case.inputs(), ["captured", "many_rows"])


@pytest.mark.filterwarnings("ignore:unchecked")
@pytest.mark.parametrize(
    ("name", "index"), [(name, n) for name, case in CASES.items() for n in range(len(case.right))]
)
def test_another_way_to_round_passes(name, index):
    case = CASES[name]
    assert verify(case.right[index], case.trusted, case.inputs(), ["captured", "*_size1"])


@pytest.mark.parametrize("dtype", sharpness.DTYPES)
def test_the_faults_that_a_pass_names_do_fail(dtype):
    inputs, trusted = (
        [x[..., :256].contiguous() for x in sharpness.example(dtype)],
        sharpness.trusted,
    )
    line = verify(trusted, trusted, inputs)[0]
    gain, element = (float(x) / 100 for x in re.findall(r"([\d.]+)%", line))
    assert gain < (1e-5 if dtype == torch.float32 else 1e-2)
    for kind, size in (("gain", gain), ("gain", -gain), ("one element", element)):
        with pytest.raises(AssertionError, match="value: "):
            verify(sharpness.Faulty(kind, size), trusted, inputs)


def test_a_result_that_underflows_float16_is_named():
    with pytest.raises(AssertionError, match="a result that underflows float16"):
        verify(lambda x: (1e-6 * x).half().float(), lambda x: 1e-6 * x, [torch.randn(500)])


def test_other_defaults_are_pointed_out():
    def mine(x, eps=1e-5):
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()

    def trusted(x, eps=1e-6):
        return mine(x, eps)

    with pytest.raises(AssertionError, match=r"eps.*1e-05.*1e-06"):
        verify(mine, trusted, [0.1 * torch.randn(8, 32)])


def test_a_failure_leads_with_the_simplest_case_and_groups_the_others():
    with pytest.raises(AssertionError) as failure:
        verify(lambda x: 1.001 * x.tanh(), torch.tanh, [torch.randn(8, 32)], ["large", "captured"])
    assert re.search(
        r"captured\n  value: a gain of 1\.001.*\n.*\n  also in: large", str(failure.value)
    )
    assert str(failure.value).count("value: ") == 1


def shifted(x, leak=0.0):
    """The maximum is not detached, so its derivative must cancel. `leak` of it does not."""
    top = x.amax(-1, keepdim=True)
    return x - top - (x - top).exp().sum(-1, keepdim=True).log() + leak * (top - top.detach())


@pytest.mark.filterwarnings("ignore:unchecked")
def test_the_largest_element_of_a_row_may_collect_its_rounding_errors_and_no_more():
    def check(subject):
        return verify(subject, lambda x: x.log_softmax(-1), [torch.randn(4, 30_000)])

    assert check(shifted)
    with pytest.raises(AssertionError, match="gradient of arg0"):
        check(lambda x: shifted(x, leak=1e-2))
