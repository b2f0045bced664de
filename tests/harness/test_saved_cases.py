"""Saved cases of every format version, and the shrinker on a recorded call."""

import json
import math

import pytest
import torch

from gradgauge import Call, UsageError
from gradgauge.core.tensors import identical
from gradgauge.reproducing.recorded import RecordedCall
from gradgauge.reproducing.saved_case import SavedCase, read_case, write_case
from gradgauge.reproducing.shrinkable import RecordedInput
from gradgauge.reproducing.shrinking import shrink
from support import FIXTURES, randn

aten = torch.ops.aten
INPUTS = {
    "transposed": randn(3, 5).bfloat16().T,
    "large": randn(5000),
    "special": [torch.tensor([math.nan, -math.inf]), torch.tensor([True])],
    "labels": torch.tensor([2**60 + 1]),
}


def recorded(operation, **args):
    return RecordedCall(
        str(operation.overloadpacket), str(operation), "operation", "cpu", "float32", Call(args),
        find=lambda: operation,
    )  # fmt: skip


def shrunk(case, fails):
    assert fails(**case.call.args)
    return shrink(RecordedInput(case), lambda each: fails(**each.case.call.args)).case.call.args


def test_a_searched_case_of_version_1_opens():
    case = read_case(FIXTURES / "case-v1.json")
    assert (case.routine, case.variant, case.dtype) == ("entropy", "published", "float32")
    assert case.inputs["logits"].tolist() == [[0, -math.inf]]


def test_a_recorded_call_of_version_1_opens():
    stored = json.loads((FIXTURES / "recorded-call-v1.json").read_text())
    case = read_case(FIXTURES / "recorded-call-v1.json")
    assert (case.find(), case.generated, case.scripts) == (aten.sqrt.default, False, None)
    assert case.call.args["self"].flatten().tolist() == stored["args"]["self"]["values"]


@pytest.mark.parametrize(
    "case",
    [SavedCase("f", "ours", "float32", {"k": 2}, INPUTS), recorded(aten.neg.default, **INPUTS)],
    ids=["searched", "recorded"],
)
def test_a_case_keeps_its_values_dtypes_and_strides(case, tmp_path):
    back = read_case(write_case(case, tmp_path))
    inputs = back.inputs if isinstance(case, SavedCase) else back.call.inputs
    assert type(back) is type(case)
    assert identical(inputs, INPUTS)
    assert (inputs["transposed"].dtype, inputs["transposed"].stride()) == (torch.bfloat16, (1, 5))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 3}, "Upgrade gradgauge"), ({"inputs": {"x": {"a": 1}}}, "is damaged")],
)
def test_a_case_that_cannot_be_read_says_why(change, message, tmp_path):
    stored = json.loads((FIXTURES / "case-v1.json").read_text())
    (tmp_path / "case.json").write_text(json.dumps(stored | change))
    with pytest.raises(UsageError, match=message):
        read_case(tmp_path / "case.json")


def test_the_shared_axis_of_a_product_is_cut_in_both_factors():
    left, right = randn(20, 48), randn(48, 30, seed=1)
    left[7, 31], right[31, 11] = 90.4, 80.3
    case = recorded(aten.mm.default, left=left, right=right)
    found = shrunk(case, lambda left, right: (left @ right).max() > 7000)
    assert [x[x != 0].tolist() for x in found.values()] == [[90], [80]]
    assert [x.shape for x in found.values()] == [(2, 2), (2, 2)]  # Equal sizes are cut alike.


def test_a_fault_in_a_kernels_tail_keeps_only_the_tail():
    found = shrunk(recorded(aten.neg.default, x=randn(4099)), lambda x: len(x) % 64 == 3)
    assert found["x"].tolist() == [0, 0, 0]


def test_a_fault_of_layout_keeps_its_layout():
    case = recorded(aten.neg.default, x=randn(40, 70).T)
    x = shrunk(case, lambda x: not x.is_contiguous())["x"]
    assert (x.shape, x.stride()) == ((2, 2), (1, 2))


def test_a_list_of_tensors_is_cut_to_the_one_that_fails():
    tensors = [randn(6, seed=n) for n in range(5)]
    tensors[3][2] = math.inf
    case = recorded(aten._foreach_neg.default, tensors=tensors)
    found = shrunk(case, lambda tensors: any(x.isinf().any() for x in tensors))
    assert [x.tolist() for x in found["tensors"]] == [[math.inf]]


def test_no_proposal_is_run_once_the_shrinker_is_done():
    start, tried = RecordedInput(recorded(aten.neg.default, x=randn(9, 9))), []
    assert shrink(start, tried.append, done=lambda: len(tried) >= 3) is start
    assert len(tried) == 3
