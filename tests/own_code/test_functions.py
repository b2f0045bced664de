"""A function's faults are found from one example, and right code passes."""

import re

import pytest
from studies.functions import of_torch
from studies.functions.pairs import Pair, verdict
from studies.functions.reported import BUGS
from tests.own_code.sample_faults import CASES

# The workload or the words by which each fault must show.
SIGNS = {
    "strided_upstream": "upstream_",
    "strided_input": "transposed|sliced|strided",
    "overwrites_upstream": "upstream gradient: was overwritten",
    "backward_twice": "backward_twice",
    "counts_ignored": "ignored_",
    "padded_lanes": "x_dim1_size",
    "nan_gradient_at_zero": "is nan, should be 0",
    "overflow": "is inf",
    "module": "gradient of weight",
    "two_results": "gradient of k",
    "dict_of_metrics": r"value\[1\]\['entropy'\]",
    "backward_raises": "modified by an inplace operation",
}


def first_failure(pair):
    """The long cases are slow to fail, so they run only if the quick ones pass."""
    found = verdict(pair, quick=True)
    return found if found[0] == "fail" else verdict(pair)


@pytest.mark.parametrize("name", CASES)
def test_typical_faults(name):
    case = CASES[name]
    outcome, message = first_failure(Pair(case.wrong, case.trusted, case.inputs))
    assert outcome == "fail"
    assert re.search(SIGNS.get(name, "gradient of"), message), message
    assert verdict(Pair(case.right, case.trusted, case.inputs)) == ("pass", "")


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.function.__name__)
def test_reported_bugs(bug):
    assert first_failure(bug.pair(faulty=True))[0] == "fail"
    assert verdict(bug.pair(faulty=False)) == ("pass", "")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("LayerNorm", "bfloat16"),
        ("BatchNorm1d", "float32"),
        ("Conv2d", "bfloat16"),
        ("topk", "bfloat16"),
        ("vector_norm", "float32"),
    ],
)
def test_torch_passes_against_itself(name, dtype):
    assert verdict(of_torch.themselves()[name], dtype) == ("pass", "")
