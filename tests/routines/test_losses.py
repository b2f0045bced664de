"""The losses follow the conventions of `cross_entropy`."""

import math
from functools import partial

import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.nn import functional

import gradgauge_impl as impl
from support import randn

LOSSES = {
    "neglogp": lambda x, y, backend, **how: impl.CategoricalPd(x, backend=backend).neglogp(
        y, **how
    ),
    "smooth": partial(impl.smooth_topk_loss, k=3),
    "hard": lambda x, y, backend, **how: impl.hard_topk_loss(x, y, k=3, **how),
    "module": lambda x, y, **how: impl.SmoothTopkSVM(3, **how)(x, y),
}


@pytest.fixture(params=LOSSES)
def loss(request, backend):
    return partial(LOSSES[request.param], backend=backend)


def with_gradient(function, x, *args, **kwargs):
    x = x.clone().requires_grad_()
    value = function(x, *args, **kwargs)
    return value, torch.autograd.grad(value.sum(), x)[0]


@pytest.mark.parametrize("classes", [9, 200])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("how", [{}, {"ignore_index": 2}])
@pytest.mark.parametrize("filler", [1.0, -math.inf])
def test_an_ignored_row_is_as_good_as_absent(loss, classes, reduction, how, filler):
    x, y, ignored = randn(37, classes), 3 + torch.arange(37) % 5, torch.arange(37) % 3 == 1
    x[ignored], y[ignored] = filler, how.get("ignore_index", -100)
    value, gradient = with_gradient(loss, x, y, reduction=reduction, **how)
    expected = with_gradient(loss, x[~ignored], y[~ignored], reduction=reduction)
    if reduction == "none":
        assert not value[ignored].any()
        value = value[~ignored]
    assert not gradient[ignored].any()
    torch.testing.assert_close((value, gradient[~ignored]), expected)


def test_with_every_row_ignored_the_mean_is_that_of_cross_entropy(loss):
    x, y = randn(4, 9), torch.full((4,), -100)
    expected = with_gradient(functional.cross_entropy, x, y)
    torch.testing.assert_close(with_gradient(loss, x, y), expected, equal_nan=True)


def test_another_negative_label_is_still_refused(loss):
    with pytest.raises(ValueError, match="must lie in"):
        loss(randn(1, 9), torch.tensor([-1]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_a_loss_is_float32(loss, dtype):
    x, y = 8 * randn(64, 100, dtype=dtype), torch.arange(64)
    with torch.autocast("cpu", dtype):
        value = loss(x, y)
    assert torch.equal(value, loss(x.float(), y))
    assert value.dtype == torch.float32
    assert loss(x, y).dtype == dtype


def test_a_scaled_float16_loss_takes_its_step(loss):
    model, scaler = torch.nn.Linear(8, 20), torch.amp.GradScaler("cpu")
    with torch.autocast("cpu", torch.float16):
        value = loss(model(randn(64, 8)), torch.arange(64) % 20)
    scaler.scale(value).backward()
    assert model.weight.grad.isfinite().all()


@pytest.mark.parametrize("classes", [*range(1, 35), 127, 128, 129])
def test_rows_of_any_width_match_torch(classes, backend):
    x, y = randn(35, classes, dtype=torch.float64), torch.arange(35) % classes
    pairs = [
        (
            partial(LOSSES["neglogp"], y=y, backend=backend),
            partial(functional.cross_entropy, target=y),
        ),
        (
            lambda x: impl.CategoricalPd(x, backend=backend).entropy(None),
            lambda x: Categorical(logits=x).entropy(),
        ),
    ]
    for ours, torchs in pairs:
        torch.testing.assert_close(with_gradient(ours, x), with_gradient(torchs, x))


@pytest.mark.parametrize("other", [impl.CategoricalPdPytorch, Categorical])
@pytest.mark.parametrize("second", [[0.1, 0.2, 0.3, 0.4], [0, 0.5, 0.5, 0], [0.5, 0, 0.5, 0]])
def test_the_divergence_of_impossible_actions_has_a_finite_gradient(other, second):
    first, second = torch.tensor([0, 0.4, 0.6, 0]), torch.tensor(second)
    value, gradient = with_gradient(
        lambda p: kl_divergence(impl.CategoricalPdPytorch(p), other(second)), first
    )
    right = with_gradient(lambda p: kl_divergence(Categorical(p), Categorical(second)), first)
    torch.testing.assert_close(value, right[0])
    assert gradient.isfinite().all()
    if value.isfinite():
        torch.testing.assert_close(gradient[1:3], right[1][1:3])
