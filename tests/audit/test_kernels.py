"""What a kernel may give for one call, and what its failure says."""

import gc
import math
import weakref

import pytest
import torch
from studies.audit.faults import summing_in_bfloat16, without_tail

from gradgauge.numerics.judge import judge
from gradgauge.numerics.noise import Noise
from gradgauge.numerics.screen import screen
from gradgauge.reproducing.recorded import RecordedCall, dtype_of
from gradgauge.subjects.operator import replay

aten = torch.ops.aten
DTYPES = torch.float32, torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def verdict(operation, args, got, mode="", **kwargs):
    """Judge `got` as the result that a card has given for this call."""
    call = replay.call_of(operation, args, kwargs)
    name, *_ = results = replay.on_device(operation, call, "cpu")
    case = RecordedCall(
        "kernel", "", "operation", "cpu", dtype_of(call), call, (), mode, find=lambda: operation
    )
    return case.evaluated("cpu", results | {name: got}).checks[0]


def in_tf32(x, nearest):
    return ((x.view(torch.int32) + (nearest << 12)) & -(1 << 13)).view(torch.float32)


def uneven(*shape):
    """Channels of real activations and gradients differ widely in size."""
    return torch.randn(shape) * torch.randn(shape[1], *[1] * (len(shape) - 2)).mul(1.5).exp()


def convolution(x, weight):
    return aten.convolution.default, (x, weight, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)


PRODUCTS = {
    "mm": lambda: (aten.mm.default, (uneven(96, 256), uneven(256, 64))),
    "positive terms": lambda: (aten.mm.default, (torch.rand(32, 2048), torch.rand(2048, 32))),
    "one element": lambda: (aten.mm.default, (torch.randn(1, 64), torch.randn(64, 1))),
    "addmm": lambda: (aten.addmm.default, (torch.randn(64), uneven(96, 32), uneven(32, 64))),
    "convolution": lambda: convolution(uneven(2, 8, 12, 12).relu(), uneven(16, 8, 3, 3)),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("nearest", [True, False])
def test_tf32_passes_only_where_its_switch_is_on(name, nearest):
    operation, args = PRODUCTS[name]()
    got = operation(
        *(in_tf32(x, nearest) if torch.is_tensor(x) and x.dim() > 1 else x for x in args)
    )
    assert verdict(operation, args, got, "TF32").status == "ok"
    assert verdict(operation, args, got).status == "failed"


def test_tf32_gets_a_warning_and_does_not_excuse_bfloat16():
    operation, args = PRODUCTS["mm"]()
    right = operation(*(in_tf32(x, nearest=True) for x in args))
    coarser = operation(*(x.bfloat16().float() for x in args))
    assert "TF32 is on" in verdict(operation, args, right, "TF32").remark
    assert verdict(operation, args, coarser, "TF32").status == "failed"


TERMS = {
    "uneven": uneven,
    "positive": torch.rand,
    "equal": lambda *shape: torch.full(shape, 0.1),
    "equal rows": lambda rows, columns: torch.randn(columns).repeat(rows, 1),
}


def added_atomically(table, indices, rows):
    """Add in any order, and round each partial sum to the table's dtype."""
    table = table.clone()
    for n in torch.randperm(len(indices)).tolist():
        table[indices[n]] += rows[n]
    return table


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("terms", TERMS)
def test_a_scattering_kernel_may_add_in_any_order_in_its_own_dtype(dtype, terms):
    rows, table = TERMS[terms](600, 48).to(dtype), torch.zeros(64, 48, dtype=dtype)
    indices = (63 * torch.rand(600) ** 4).long()  # As with tokens, a few are frequent.
    got = added_atomically(table, indices, rows)
    assert verdict(aten.index_add.default, (table, 0, indices, rows), got).passed
    assert verdict(
        aten.embedding_dense_backward.default, (rows, indices, 64, -1, False), got
    ).passed


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_scattering_kernel_must_not_lose_a_term(dtype):
    rows, table = torch.randn(200, 48).to(dtype), torch.zeros(64, 48, dtype=dtype)
    indices = torch.randint(64, (200,))
    got = added_atomically(table, indices[1:], rows[1:])
    assert verdict(aten.index_add.default, (table, 0, indices, rows), got).status == "failed"


def test_frequent_indices_do_not_excuse_a_gain():
    rows, table = torch.randn(600, 48).bfloat16(), torch.zeros(64, 48).bfloat16()
    indices = (63 * torch.rand(600) ** 4).long()
    got = 1.12 * added_atomically(table, indices, rows)
    assert verdict(aten.index_add.default, (table, 0, indices, rows), got).status == "failed"


def test_a_long_norm_may_lose_its_small_squares_with_a_warning():
    x = torch.randn(1 << 21) * torch.where(torch.rand(1 << 21) < 0.1, 1, 0.01)
    lanes = x.square().view(-1, 8).numpy().cumsum(0, dtype="float32")[-1]
    check = verdict(aten.linalg_vector_norm.default, (x,), torch.tensor(lanes).sum().sqrt())
    assert check.status == "ok"
    assert "a sum of 2,097,152 terms" in check.remark


@pytest.mark.parametrize("held_in", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_a_kernel_may_hold_a_plain_number_in_any_dtype(held_in):
    x = torch.randn(64, 256).bfloat16()
    got = (x.double() * torch.tensor(0.3, dtype=held_in).item()).bfloat16()
    assert verdict(aten.mul.Scalar, (x, 0.3), got).status == "ok"


@pytest.mark.parametrize("garbage", [math.nan, 1e30])
def test_what_a_copy_overwrites_does_not_count(garbage):
    target, source = torch.full((64,), garbage), torch.randn(64)
    assert verdict(aten.copy_.default, (target, source), source).status == "ok"
    assert verdict(aten.copy_.default, (target, source), 1.001 * source).status == "failed"


@pytest.mark.parametrize(("dtype", "gain"), [(torch.float32, 1.0001), (torch.bfloat16, 1.015)])
def test_an_interpolation_may_round_its_coordinates_and_weights(dtype, gain):
    operation, x = aten.upsample_bilinear2d.default, torch.randn(1, 2, 30, 300).to(dtype)
    got = operation(*(args := (x, [50, 700], False)))
    assert verdict(operation, args, got).status == "ok"
    assert verdict(operation, args, (gain * got.double()).to(dtype)).status == "failed"


def test_a_mean_of_embeddings_may_round_its_weight(audited):
    table = torch.randn(64, 512).bfloat16().requires_grad_()
    with audited() as found:
        means = torch.nn.functional.embedding_bag(torch.randint(64, (20, 30)), table)
        means.backward(torch.randn_like(means))
    assert [result.status for result in found.of("aten._embedding_bag_backward")] == ["ok"]


def test_the_copies_of_a_call_are_freed_without_the_garbage_collector():
    x = torch.randn(64)
    alive = weakref.ref(x)
    gc.disable()
    try:
        assert verdict(aten.tanh.default, (x,), x.tanh().bfloat16().float()).status == "failed"
        del x
        assert alive() is None
    finally:
        gc.enable()


def truncated(exact):
    return (exact.float().view(torch.int32) & -(1 << 16)).view(torch.float32).bfloat16()


def with_one_off(exact):
    got = exact.float()
    got[5, got[5].abs().argmax()] *= 1.001
    return got


FAULTS = {
    "a gain of 1.002": (torch.bfloat16, lambda exact: (1.002 * exact).bfloat16()),
    "a drift toward zero": (torch.bfloat16, truncated),
    "three elements at the end": (torch.bfloat16, lambda exact: without_tail(exact.bfloat16())),
    "of row 5 is 0.1% off": (torch.float32, with_one_off),
    "rounded to float16": (torch.float32, lambda exact: exact.half().float()),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_failure_says_what_kind_of_error_it_is(words):
    dtype, spoil = FAULTS[words]
    a, b = torch.randn(128, 64).to(dtype), torch.randn(64, 256).to(dtype)
    assert words in str(verdict(aten.mm.default, (a, b), spoil(a.double() @ b.double())))


def test_a_narrow_accumulator_is_named():
    a, b = torch.randn(32, 2048).bfloat16(), torch.randn(2048, 32).bfloat16()
    got = summing_in_bfloat16(torch.mm, a, b)
    assert verdict(aten.mm.default, (a, b), got).cause == "narrow accumulator"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("updates", [False, True])
def test_the_screen_passes_nothing_that_the_judge_would_fail(dtype, updates):
    start = torch.randn(32, 64).to(dtype)
    exact = start.double() + 0.05 * uneven(32, 64)
    start, one = start if updates else None, torch.zeros(32, 64).index_fill(0, torch.tensor(3), 1)
    patterns = (
        exact,
        exact.sign(),
        exact.abs(),
        exact * torch.randn(32, 64),
        one * (one.cumsum(1) == 9),
    )
    outcomes = set()
    for pattern in patterns:
        for power in range(-5, 8):
            got = (exact + math.ldexp(torch.finfo(dtype).eps, power) * pattern).to(dtype)
            outcomes.add(passed := screen("value", got, exact, start) is not None)
            assert not passed or judge("value", got, exact, Noise(dtype), start=start).passed
    assert outcomes == {True, False}
