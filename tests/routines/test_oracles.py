"""The oracles against 60-digit arithmetic, written straight from the definitions."""

import itertools
import math

import pytest
import torch
from benchmarks import categorical, conjugate_gradient, grda, rmsprop, sever, topk
from mpmath import mp

from support import randn

F64 = torch.float64


@pytest.fixture(autouse=True)
def _sixty_digits():
    with mp.workdps(60):
        yield


def assert_exact(got, want, tolerance=2e-15):
    want = torch.tensor([float(value) for value in want], dtype=F64)
    torch.testing.assert_close(got.detach().flatten(), want, rtol=tolerance, atol=tolerance)


def assert_function_is_exact(oracle, definition, x):
    """Value, gradient and one row of the Hessian."""
    point, places = [mp.mpf(value) for value in x.tolist()], range(len(x))

    def derivative(*axes):
        return mp.diff(lambda *y: definition(y), point, [axes.count(i) for i in places])

    assert_exact(oracle(x), [definition(point)])
    assert_exact(torch.autograd.functional.jacobian(oracle, x), [derivative(i) for i in places])
    assert_exact(
        torch.autograd.functional.hessian(oracle, x)[1], [derivative(1, i) for i in places]
    )


def subset_sum(x, size):
    return mp.fsum(mp.exp(mp.fsum(subset)) for subset in itertools.combinations(x, size))


@pytest.mark.parametrize("scale", [0, 1, 100])
@pytest.mark.parametrize("k", [1, 3, 7])
@pytest.mark.parametrize("column", [0, 1])
def test_log_esp_against_every_subset(scale, k, column):
    assert_function_is_exact(
        lambda x: topk.log_esp_oracle(x, k)[column],
        lambda x: mp.log(subset_sum(x, k - 1 + column)),
        scale * randn(7, dtype=F64),
    )


def test_log_esp_of_many_equal_scores_counts_the_subsets():
    counts = [mp.log(math.comb(10_000, j)) for j in (49, 50)]
    assert_exact(topk.log_esp_oracle(torch.zeros(10_000, dtype=F64), 50), counts)


@pytest.mark.parametrize(("k", "tau", "alpha"), [(1, 1.0, 0.0), (3, 0.25, 1.0), (5, 2.0, 0.5)])
def test_the_loss_against_its_sum_over_every_subset(k, tau, alpha):
    def definition(scores):  # Berrada et al.'s form, before it is split into polynomials.
        def total(terms):
            return tau * mp.log(mp.fsum(mp.exp(term / tau) for term in terms))

        subsets = list(itertools.combinations(range(len(scores)), k))
        means = {subset: mp.fsum(scores[i] for i in subset) / k for subset in subsets}
        with_margin = total(mean + alpha * (2 not in subset) for subset, mean in means.items())
        return with_margin - total(mean for subset, mean in means.items() if 2 in subset)

    assert_function_is_exact(
        lambda scores: topk.loss_oracle(scores, torch.tensor(2), k, "none", tau, alpha),
        definition,
        3 * randn(6, dtype=F64),
    )


@pytest.mark.parametrize("logits", [randn(5, dtype=F64), 30 * randn(5, dtype=F64) + 1e4])
def test_the_categorical_oracles(logits):
    def softmax(x):
        return [mp.exp(value) / mp.fsum(map(mp.exp, x)) for value in x]

    assert_exact(categorical.probabilities(logits), softmax(logits.tolist()))
    assert categorical.mode_oracle(logits) == logits.tolist().index(max(logits.tolist()))
    assert_function_is_exact(
        categorical.entropy_oracle, lambda x: -mp.fsum(p * mp.log(p) for p in softmax(x)), logits
    )
    assert_function_is_exact(
        lambda x: categorical.neglogp_oracle(x, torch.tensor(3)),
        lambda x: -mp.log(softmax(x)[3]),
        logits,
    )


def trajectory(routine, grads, rates, **options):
    weight = torch.tensor(0.5, dtype=F64, requires_grad=True)
    oracle = routine.oracle([weight], lr=0.0, **options)
    for grad, rate in zip(grads, rates, strict=True):
        weight.grad, oracle.param_groups[0]["lr"] = torch.tensor(grad, dtype=F64), rate
        oracle.step()
    return weight


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("grads", [randn(200).tolist(), [0.6875] * 200])
def test_the_rmsprop_oracle(grads, centered):
    alpha, eps, momentum, decay, lr = map(mp.mpf, (0.9, 1e-8, 0.5, 1e-12, 1e-4))
    w, v, m, b = mp.mpf(0.5), 0, 0, 0
    for grad in grads:
        g = grad + decay * w
        v, m = alpha * v + (1 - alpha) * g**2, alpha * m + (1 - alpha) * g
        b = momentum * b + g / (mp.sqrt(v - centered * m**2) + eps)
        w -= lr * b
    options = {"alpha": 0.9, "momentum": 0.5, "weight_decay": 1e-12, "centered": centered}
    assert_exact(trajectory(rmsprop.rmsprop, grads, [1e-4] * 200, **options), [w], 1e-13)


def test_the_grda_oracle_under_a_schedule():
    grads, rates = randn(200).tolist(), torch.linspace(0.02, 0.001, 200).tolist()
    a, threshold, mu = mp.mpf(0.5), 0, mp.mpf(0.7)
    for t, (grad, lr) in enumerate(zip(grads, map(mp.mpf, rates), strict=True), 1):
        a -= lr * grad
        threshold += lr ** (0.5 + mu) * (mp.power(t, mu) - mp.power(t - 1, mu)) / 2
    assert 0 < threshold < abs(a)
    assert_exact(trajectory(grda.grda, grads, rates, c=0.5), [mp.sign(a) * (abs(a) - threshold)])


def exact_conjugate_gradient(rows, b, x, steps):
    fisher = rows.T * rows + mp.mpf(0.1) * mp.eye(rows.cols)
    r = p = b - fisher * x
    for _ in range(steps):
        length = mp.fdot(r, r) / mp.fdot(p, fisher * p)
        x, following = x + length * p, r - length * fisher * p
        r, p = following, following + mp.fdot(following, following) / mp.fdot(r, r) * p
    return x


def test_the_conjugate_gradient_oracle():
    inputs = randn(30, 12, dtype=F64), randn(12, seed=1, dtype=F64), randn(12, seed=2, dtype=F64)
    exact = exact_conjugate_gradient(*(mp.matrix(tensor.tolist()) for tensor in inputs), steps=10)
    assert_exact(conjugate_gradient.oracle(*inputs).x, exact, 1e-14)


@pytest.mark.parametrize("distance", [1e2, 1e8])
def test_a_distant_start_leaves_no_rounding_in_the_conjugate_gradient_oracle(distance):
    inputs = randn(30, 8, dtype=F64), 30 * randn(8, seed=1, dtype=F64)
    inputs += (distance * randn(8, seed=2, dtype=F64),)
    exact = exact_conjugate_gradient(*(mp.matrix(tensor.tolist()) for tensor in inputs), steps=8)
    assert_exact(conjugate_gradient.oracle(*inputs).x, exact)


def test_the_sever_oracle():
    loss_grad, grad_logp = randn(20, 4, dtype=F64), randn(20, 4, seed=1, dtype=F64)
    kept, x = list(range(20)), mp.zeros(4, 1)
    for last in (False, False, False, True):
        losses, scores = (mp.matrix(tensor[kept].tolist()) for tensor in (loss_grad, grad_logp))
        mean = mp.ones(1, len(kept)) / len(kept)
        x = exact_conjugate_gradient(scores, (mean * losses).T, x, steps=2)
        if not last:
            residuals = mp.diag(list(scores * x)) * scores - losses
            residuals -= mp.ones(len(kept), 1) * (mean * residuals)
            sizes = [abs(score) for score in residuals * mp.svd_r(residuals)[2][0, :].T]
            kept = [row for row, size in zip(kept, sizes, strict=True) if size <= sorted(sizes)[-3]]
    options = {"rounds": 3, "fraction": 0.1, "nsteps": 2}
    found = sever.oracle(loss_grad, grad_logp, torch.zeros(20, dtype=torch.bool), **options)
    assert found.kept.tolist() == kept
    assert_exact(found.direction, x, 1e-14)
