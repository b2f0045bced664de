"""What the example shows of its inputs holds in every variation."""

import math

import pytest
import torch
from torch import rand, randint, randn, tensor
from torch.nn import functional

from gradgauge import assert_accurate, function_routine

pytestmark = pytest.mark.filterwarnings("ignore:unchecked")


def covariance(size=6):
    a = randn(size, 4 * size)
    return a @ a.T


def near(x, value):
    return torch.allclose(x, torch.as_tensor(value, dtype=x.dtype), atol=1e-4)


RULES = {
    "is symmetric": (lambda: (a := randn(6, 6)) + a.T, lambda x: torch.equal(x, x.mT)),
    "positive definite": (covariance, lambda x: (torch.linalg.eigvalsh(x.double()) > 0).all()),
    "is lower triangular": (lambda: randn(3, 6, 6).tril(), lambda x: torch.equal(x, x.tril())),
    "sums to 1 along axis 1": (
        lambda: randn(4, 5, 6).softmax(1),
        lambda x: near(x.sum(1), 1) and (x >= 0).all(),
    ),
    "has unit length": (
        lambda: functional.normalize(randn(4, 5)),
        lambda x: near(x.norm(dim=1), 1),
    ),
    "log-probabilities": (lambda: randn(4, 5).log_softmax(1), lambda x: near(x.logsumexp(1), 0)),
    "is a mask": (lambda: (rand(4, 5) < 0.5).float(), lambda x: ((x == 0) | (x == 1)).all()),
    "is a mask and is upper triangular": (
        lambda: torch.full((6, 6), -math.inf).triu(1).isinf(),
        lambda x: not x.tril(-1).any(),
    ),
    "is sorted": (lambda: randn(12).sort().values, lambda x: (x[1:] >= x[:-1]).all()),
}


def variations(routine):
    for workload in routine.hard_workloads:
        yield workload.name, workload.make(torch.Generator().manual_seed(1)).inputs


@pytest.mark.parametrize("words", RULES)
def test_a_rule_holds_in_every_variation(words):
    make, holds = RULES[words]
    routine = function_routine(lambda x, y: x.float().tanh() * y, {"x": make(), "y": randn(())})
    assert words in routine.note
    found = dict(variations(routine))
    assert len({each["x"].shape for each in found.values()}) > 3
    assert [name for name, each in found.items() if not holds(each["x"].detach())] == []


def test_random_inputs_are_assumed_to_obey_nothing():
    routine = function_routine(torch.matmul, [randn(8, 8), randn(8, 8)])
    assert "Assumed of the inputs: nothing." in routine.note


INTEGERS = {
    "holds sorted offsets into axis 0 of x": (
        lambda: {"x": randn(15, 8), "at": tensor([0, 4, 6, 9, 15])},
        lambda x, at: at[0] == 0 and at[-1] == len(x) and (at.diff() > 0).all(),
    ),
    "holds lengths within axis 1 of x": (
        lambda: {"x": randn(4, 12), "at": tensor([12, 3, 7, 5])},
        lambda x, at: len(at) == len(x) and at.min() >= 1 and at.max() == x.shape[1],
    ),
    "holds sizes that add up to axis 0 of x": (
        lambda: {"x": randn(15, 8), "at": tensor([4, 2, 9])},
        lambda x, at: at.sum() == len(x),
    ),
    "holds indices into axis 0 of x": (
        lambda: {"x": randn(20, 8), "at": randint(20, (40,))},
        lambda x, at: at.max() < len(x),
    ),
}


@pytest.mark.parametrize("words", INTEGERS)
def test_integers_follow_the_axis_that_they_point_into(words):
    make, holds = INTEGERS[words]
    routine = function_routine(lambda x, at: x.tanh(), make())
    assert words in routine.note
    found = dict(variations(routine))
    assert len({each["x"].shape for each in found.values()}) > 6
    assert [name for name, each in found.items() if not holds(**each)] == []


def test_the_unit_range_is_kept_where_the_trusted_code_needs_it():
    inputs = [rand(8, 6), rand(8, 6)]
    routine = function_routine(functional.binary_cross_entropy, inputs)
    assert "arg0 lies within [0, 1]" in routine.note
    assert all(
        0 <= each["arg0"].min() <= each["arg0"].max() <= 1 for _, each in variations(routine)
    )


def test_code_that_relies_on_the_unit_range_passes_but_one_that_drops_a_sign_does_not():
    def verify(subject):
        return assert_accurate(
            function_routine(subject, [rand(8, 6)], against=torch.sin), quick=True
        )

    assert verify(lambda p: p.clamp(-1e-3, 1.001).sin())
    with pytest.raises(AssertionError, match="mixed_signs"):
        verify(lambda p: p.clamp_min(-1e-3).sin())


def on_the_sphere(q):
    """It equals the squared first component only where the length is 1."""
    return 1 - q[:, 1:].square().sum(1)


@pytest.mark.filterwarnings("ignore:.*keep the input's structure")
def test_a_gradient_counts_only_along_the_structure():
    def verify(subject):
        inputs = [functional.normalize(randn(16, 4))]
        routine = function_routine(subject, inputs, against=lambda q: q[:, 0].square())
        return assert_accurate(routine, quick=True)

    assert verify(on_the_sphere)
    with pytest.raises(AssertionError, match="gradient"):
        verify(lambda q: 1.01 * on_the_sphere(q) - 0.01 * on_the_sphere(q).detach())


class SquareWithoutCurvature(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach()
        return x * x

    @staticmethod
    def backward(ctx, upstream):
        return 2 * ctx.x * upstream


def test_structure_in_one_input_excuses_no_second_derivative_of_another():
    def loss(square):
        return lambda x, p: (square(x).tanh() * p).sum()

    inputs = [randn(8, 5), randn(8, 5).softmax(-1)]
    routine = function_routine(
        loss(SquareWithoutCurvature.apply), inputs, against=loss(torch.square)
    )
    with pytest.raises(AssertionError, match="second derivative by arg0"):
        assert_accurate(routine, workload="captured")


def test_the_targets_of_ctc_stay_within_the_classes():
    def loss(scores, targets, lengths, target_lengths):
        assert 0 <= targets.min() <= targets.max() < scores.shape[-1] or seen.append(targets)
        return functional.ctc_loss(scores, targets, lengths, target_lengths)

    seen, lengths = [], [tensor([20, 15, 18]), tensor([5, 3, 4])]
    routine = function_routine(
        loss, [randn(20, 3, 6).log_softmax(-1), randint(6, (3, 5)), *lengths]
    )
    assert "arg3 holds lengths within axis 1 of arg1" in routine.note
    assert not seen
