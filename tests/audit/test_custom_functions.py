"""Whether a custom Function's backward pass is the derivative of its forward pass."""

import random

import numpy as np
import pytest
import torch
from studies.audit.faults import Gelu, Normalise
from torch import nn

import gradgauge
import gradgauge_impl


def function(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, *upstream):
            return backward(*upstream, *ctx.saved_tensors)

    return Custom.apply


def through_numpy(dtype):
    return lambda x: torch.from_numpy(np.sin(x.detach().numpy().astype(dtype))).to(x.dtype)


def symmetric_root(x):
    values, vectors = torch.linalg.eigh(x)
    return vectors * values.sqrt() @ vectors.T


def its_backward(g, x):
    values, vectors = torch.linalg.eigh(x)
    roots, g = values.sqrt(), (g + g.T) / 2
    return vectors @ (vectors.T @ g @ vectors / (roots + roots[:, None])) @ vectors.T


def last_one_wrong(g, x):
    gradient = (g * x.cos()).flatten()
    gradient[-1] = 0
    return gradient.view_as(x)


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(x, scale):
        return x.mul_(scale)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(inputs[0])
        ctx.scale = inputs[1]

    @staticmethod
    def backward(ctx, g):
        return g * ctx.scale, None


class Noisy(torch.autograd.Function):
    calls, log = 0, []

    @staticmethod
    def forward(ctx, x):
        Noisy.calls += 1
        Noisy.log.append(1)
        ctx.noise = torch.rand_like(x) + random.random() + np.random.rand()
        return x * ctx.noise

    @staticmethod
    def backward(ctx, g):
        return g * ctx.noise


def custom_operator(name, factor):
    @torch.library.custom_op(f"gradgauge_audit::{name}", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x.float().pow(3).to(x.dtype)

    cube.register_autograd(
        lambda ctx, g: factor * g * ctx.saved_tensors[0] ** 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return cube


_ROOT = function(symmetric_root, its_backward)
RIGHT = {
    "sine": function(torch.sin, lambda g, x: g * x.cos()),
    "casts": function(lambda x: x.half().float().sin(), lambda g, x: g * x.half().cos()),
    "at a kink": lambda x: function(torch.abs, lambda g, x: g * (2 * (x >= 0) - 1))(x.relu()),
    "at ties": lambda x: function(
        lambda x: x.amax(1),
        lambda g, x: torch.zeros_like(x).scatter(1, x.argmax(1, True), g[:, None]),
    )(x.round()),
    "numpy": function(through_numpy(np.float64), lambda g, x: g * x.cos()),
    "numpy in float32": function(through_numpy(np.float32), lambda g, x: g * x.cos()),
    "unused result": lambda x: function(lambda x: (x * 2, x.exp()), lambda g, _, x: 2 * g)(x)[0],
    "symmetric": lambda x: _ROOT(x @ x.T + torch.eye(len(x))),
    "in place": lambda x: InPlace.apply(x * 1, 3.0),
    "random": Noisy.apply,
    "constant": function(torch.sign, lambda g, x: 0 * g),
    "operator": custom_operator("right", 3),
    "bundled kernel": lambda x: gradgauge_impl.CategoricalPd(x).entropy(),
}
WRONG = {
    "0.1% off": function(torch.sin, lambda g, x: 1.001 * g * x.cos()),
    "one element": function(torch.sin, last_one_wrong),
    "ignores upstream": function(lambda x: x.square().sum(), lambda g, x: 2 * x),
    "no gradient": function(torch.sin, lambda g, x: None),
    "transposed": function(
        lambda x: x.T * 2, lambda g, x: 2 * g[:, : len(x)].repeat(1, 1).T.flip(0)
    ),
    "straight through": function(torch.round, lambda g, x: g),
    "fine quantiser": function(lambda x: (x * 4096).round() / 4096, lambda g, x: g),
    "numpy": function(through_numpy(np.float32), lambda g, x: 1.1 * g * x.cos()),
    "detached term": function(lambda x: x / x.abs().max().item(), lambda g, x: g / x.abs().max()),
    "strides": lambda x: function(
        torch.sin, lambda g, x: g * x.as_strided(x.shape, (x.shape[1], 1)).cos()
    )(x.T),
    "another GELU": Gelu.apply,
    "missing term": Normalise.apply,
    "operator": custom_operator("wrong", 3.003),
}


def derivatives(found):
    return [r for r in found.results if any("gradient of" in c.quantity for c in r.checks)]


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_backward_pass_is_ok(audited, name):
    x = torch.randn(24, 40, requires_grad=True)
    with audited() as found:
        RIGHT[name](x).sum().backward()
    assert not found.failures
    assert [result.status for result in derivatives(found)] == ["ok"]


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_backward_pass_alone_fails(audited, name):
    x = torch.randn(24, 40, requires_grad=True)
    with audited() as found:
        WRONG[name](x).sum().backward()
    assert [result for result in found.results if result.status == "failed"] == derivatives(found)
    assert len(found.failures) == 1


@pytest.mark.parametrize(
    ("forward", "gain", "status"),
    [
        (torch.sin, 1.00007, "ok"),
        (torch.sin, 1.00016, "failed"),
        (through_numpy(np.float32), 1.007, "ok"),
        (through_numpy(np.float32), 1.016, "failed"),
    ],
)
def test_how_far_off_a_backward_pass_may_be(audited, forward, gain, status):
    x = torch.randn(24, 40, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with audited() as found:
        function(forward, lambda g, x: gain * g * x.cos())(x).sum().backward()
    assert [result.status for result in derivatives(found)] == [status]


def test_a_gain_in_a_backward_pass_is_named(audited):
    with audited() as found:
        WRONG["0.1% off"](torch.randn(24, 40, requires_grad=True)).sum().backward()
    assert "a gain of 1.001" in found.results[0].reason


def test_a_function_can_be_listed_as_known(audited):
    with audited(known=["Custom"]) as found:
        WRONG["straight through"](torch.randn(9, requires_grad=True)).sum().backward()
    assert not found.failures
    assert [result.status for result in found.of("Custom")] == ["failed"]


def test_checking_a_function_leaves_no_trace(audited):
    def run():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        Noisy.calls, Noisy.log = 0, []
        Noisy.apply(torch.ones(3, requires_grad=True)).sum().backward()
        return Noisy.calls, Noisy.log, random.random(), np.random.rand(), torch.rand(()).item()

    with audited():
        watched = run()
    assert watched == run()


def test_a_function_that_reaches_the_programs_tensors_is_unchecked(audited):
    seen, weight = torch.zeros(()), nn.Parameter(torch.ones(3))
    counting = function(lambda x: x + 0 * seen.add_(1), lambda g, x: g)
    borrowing = function(lambda x: x * weight, lambda g, x: g * weight)
    with audited(known=["Custom"]) as found:
        counting(torch.ones(2, requires_grad=True)).sum().backward()
        borrowing(torch.ones(3, requires_grad=True)).sum().backward()
    assert [result.status for result in found.of("Custom")] == ["unchecked"] * 2
    assert (seen, weight.grad) == (1, None)


def test_a_function_that_is_out_of_reach_is_no_pass(tmp_path):
    weight = nn.Parameter(torch.ones(3))
    wrong = function(lambda x: x * weight, lambda g, x: -g * weight)
    with gradgauge.audit(tmp_path) as found:
        wrong(torch.ones(3, requires_grad=True)).sum().backward()
    assert not found.passed
    assert "--known Custom" in found.doubt
