import math
from functools import partial

import pytest
import torch
from benchmarks import topk
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import gradgauge_impl
from gradgauge_impl import SmoothTopkSVM, hard_topk_loss, published
from support import BACKENDS, DTYPES, checks_on, failures, randn, seeded


@pytest.fixture
def log_esp(backend):
    return partial(gradgauge_impl.log_esp, backend=backend)


@pytest.fixture
def smooth_topk_loss(backend):
    return partial(gradgauge_impl.smooth_topk_loss, backend=backend)


def assert_within_bounds(scores, k, tau=1.0, dtype=torch.float32):
    for backend in BACKENDS:
        assert not failures(checks_on(topk.log_esp, {"x": scores}, {"k": k}, dtype, backend))
    # Targets around rank k, where the loss bends.
    ranks = (k - 2 + torch.arange(len(scores))).clamp(0, scores.shape[1] - 1)
    target = scores.argsort(descending=True).gather(1, ranks[:, None])[:, 0]
    options = {"k": k, "tau": tau, "reduction": "none"}
    for backend in BACKENDS if k < scores.shape[1] else ():
        inputs = {"scores": scores, "target": target}
        assert not failures(checks_on(topk.topk_loss, inputs, options, dtype, backend))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [0, 0.01, 1, 10, 100])
@pytest.mark.parametrize(
    ("classes", "k", "tau"), [(100, 5, 1), (1000, 20, 0.1), (10_000, 50, 0.01)]
)
def test_bounds_over_the_stated_range(classes, k, tau, scale, dtype):
    scores = scale * randn(2, classes)
    assert_within_bounds(torch.cat([scores, scores.log_softmax(1)]), k, tau, dtype)


@given(st.data())
def test_bounds_on_small_rows_with_masks_and_ties(data):
    score = st.floats(-100, 100, width=32) | st.sampled_from([0.0, 1.0, -1e9, -math.inf])
    row = data.draw(st.lists(score, min_size=1, max_size=12))
    assert_within_bounds(torch.tensor([row] * 4), data.draw(st.integers(1, len(row))))


def test_a_large_k_neither_overflows_nor_underflows():
    x = torch.zeros(3000, requires_grad=True)
    value = gradgauge_impl.log_esp(x, 1500)[1]
    assert value.item() == pytest.approx(math.log(math.comb(3000, 1500)), rel=1e-6)
    torch.testing.assert_close(torch.autograd.grad(value, x)[0], torch.full_like(x, 0.5))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mask", [-math.inf, -1e9])
def test_too_few_unmasked_classes(log_esp, smooth_topk_loss, mask, dtype):
    x = torch.tensor([1.0, mask, 2.0, mask]).to(dtype).requires_grad_()
    assert log_esp(x, 3).tolist() == [3, -math.inf]
    assert torch.autograd.functional.jacobian(partial(log_esp, k=3), x).tolist() == [
        [1, 0, 1, 0],
        [0] * 4,
    ]
    for loss in (smooth_topk_loss, hard_topk_loss):
        value = loss(x, torch.tensor(0), k=2)
        assert value == 0
        assert not torch.autograd.grad(value, x)[0].any()


@pytest.mark.parametrize("smooth", [True, False])
@pytest.mark.parametrize("place", [0, 1])
def test_a_nan_is_not_hidden(log_esp, smooth_topk_loss, smooth, place):
    loss = smooth_topk_loss if smooth else hard_topk_loss
    scores = randn(2, 9)
    scores[0, place] = math.nan
    assert loss(scores, torch.tensor([0, 0]), k=3, reduction=None).isnan().tolist() == [True, False]
    assert log_esp(scores, 3)[:, 1].isnan().tolist() == [True, False]


def test_the_limits_are_cross_entropy_and_the_hard_loss(smooth_topk_loss):
    scores, target = (
        randn(20, 30, dtype=torch.float64),
        torch.randint(30, (20,), generator=seeded()),
    )
    as_cross_entropy = SmoothTopkSVM(k=1, alpha=0.0)(scores, target)
    torch.testing.assert_close(as_cross_entropy, functional.cross_entropy(scores, target))
    hard = hard_topk_loss(scores, target, reduction="sum")
    torch.testing.assert_close(smooth_topk_loss(scores, target, tau=1e-9, reduction="sum"), hard)
    torch.testing.assert_close(published.hard_topk_loss(scores, target, reduction="sum"), hard)


def test_second_derivatives_are_right(log_esp, smooth_topk_loss):
    x, target = randn(2, 37, dtype=torch.float64).requires_grad_(), torch.tensor([3, 0])
    assert torch.autograd.gradgradcheck(partial(log_esp, k=4), x)
    assert torch.autograd.gradgradcheck(partial(smooth_topk_loss, target=target, k=3, tau=0.5), x)


def test_any_batch_shape_and_strides(log_esp, smooth_topk_loss):
    x = randn(3, 14, 2).transpose(1, 2)[..., ::2]
    before = x.clone()
    assert torch.equal(log_esp(x, 2).flatten(0, 1), log_esp(x.reshape(6, 7), 2))
    assert smooth_topk_loss(x, torch.zeros(3, 2, dtype=torch.int32), reduction=None).shape == (3, 2)
    assert log_esp(torch.zeros(0, 7), 2).shape == (0, 2)
    assert smooth_topk_loss(torch.zeros(0, 7), torch.zeros(0).long(), reduction="sum") == 0
    assert log_esp(torch.tensor([2.5]), 1).tolist() == [0, 2.5]
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"k": 0}, "k"),
        ({"k": 8}, "k"),
        ({"k": 2.0}, "k"),
        ({"tau": 0}, "tau"),
        ({"alpha": -1}, "alpha"),
        ({"reduction": "max"}, "reduction"),
        ({"backend": "gpu"}, "backend"),
        ({"target": torch.tensor([0, 8])}, "target"),
        ({"target": torch.tensor([0, -1])}, "target"),
        ({"target": torch.tensor([0])}, "target"),
        ({"target": torch.zeros(2)}, "target"),
        ({"scores": torch.zeros(2, 8).long()}, "scores"),
    ],
)
def test_bad_input_is_named(smooth_topk_loss, change, name):
    with pytest.raises(ValueError, match=f"^{name}"):
        smooth_topk_loss(**{"scores": torch.zeros(2, 8), "target": torch.tensor([0, 1])} | change)


def test_published_is_right_on_mild_scores_and_far_off_on_log_probabilities():
    mild = {"x": 0.3 * randn(8, 101)}
    assert not failures(checks_on(topk.log_esp, mild, {"k": 5}, variant="published"))
    hard = {"x": (10 * randn(256, 100)).log_softmax(1)}
    assert checks_on(topk.log_esp, hard, {"k": 5}, variant="published")[-1].largest_error > 1e6
