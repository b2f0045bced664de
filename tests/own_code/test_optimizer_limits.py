"""What an optimizer's verdict says, and the cases that lie just beyond each limit of the policy."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from tests.own_code import more_optimizers as more
from tests.own_code import sample_optimizers as sample

from gradgauge import OptimizerRoutine, Variant, Workload, optimizer_routine, stepwise
from gradgauge.subjects.optimizer import training
from support import randn, verified


def check_of(routine, workload, quantity, dtype="float32"):
    checks = verified(routine, workload, "subject", dtype).checks
    return next(check for check in checks if check.quantity == quantity)


def scaled(factors, base=sample.Adam):
    """An optimizer whose update is multiplied by `factors(update)`."""

    class Scaled(base):
        def move(self, p, update):
            super().move(p, update * factors(update))

    return optimizer_routine(Scaled, against=sample.Adam)


def with_gain(gain):
    return optimizer_routine(partial(sample.Adam, lr=gain * 1e-3), against=sample.Adam)


def with_last_element(factor):
    def factors(update):
        ones = torch.ones_like(update)
        ones.view(-1)[-1] = factor if update.dim() == 2 else 1
        return ones

    return scaled(factors)


def declared_sgd(gain, steps, **declared):
    inputs = {"weights": [torch.zeros(64)], "history": [randn(64).expand(steps, 64)]}
    return OptimizerRoutine(
        name="sgd",
        oracle=stepwise(lambda weight, grad, state: weight - grad),
        variants=[Variant("subject", partial(torch.optim.SGD, lr=gain), role="subject")],
        workloads=[Workload("steady", lambda _: inputs)],
        **declared,
    )


def test_a_failure_says_what_kind_of_error_it_is():
    assert check_of(with_gain(1.005), "ordinary", "drift").diagnosis == "a gain of 1.005"
    check = check_of(with_last_element(1.1), "ordinary", "drift")
    assert (check.cause, check.place) == ("elements", [1, 63, 7])
    assert check.diagnosis == "in weights[1], one element at the end of the last row is 10% off"


def test_a_failure_names_the_defaults_that_differ():
    routine = optimizer_routine(partial(sample.Adam, eps=1e-6), against=torch.optim.Adam)
    hint = verified(routine, "ordinary", "subject").hint
    assert hint == "The defaults differ: eps is 1e-06 in the subject and 1e-08 in the trusted code."


@pytest.mark.parametrize(("dtype", "most"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_the_faults_that_a_pass_names_do_fail(dtype, most):
    check = check_of(with_gain(1), "ordinary", "drift", dtype)
    assert check.status == "ok"
    assert check.smallest_gain < most
    for sign in (1, -1):
        gain = with_gain(1 + sign * check.smallest_gain)
        element = with_last_element(1 + sign * check.smallest_element)
        assert not check_of(gain, "ordinary", "drift", dtype).passed
        assert not check_of(element, "ordinary", "drift", dtype).passed


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_step_size_that_is_rounded_to_the_dtype_passes(dtype):
    """torch's SGD does that, and a large update then shows it as a gain."""
    oracle = stepwise(lambda weight, grad, state: weight - 1e-3 * grad)
    routine = optimizer_routine(torch.optim.SGD, against=lambda params: oracle(params))
    assert verified(routine, "large", "subject", dtype).status == "ok"


def test_a_declared_tolerance_replaces_the_judges_tests():
    assert not check_of(declared_sgd(1.001, 3), "steady", "drift").passed
    assert check_of(declared_sgd(1.001, 3, tolerance=2e-3), "steady", "drift").status == "ok"
    assert not check_of(declared_sgd(1.003, 3, tolerance=2e-3), "steady", "drift").passed


@pytest.mark.parametrize(("gain", "cause"), [(1.000015, None), (1.00003, "gain")])
def test_the_gain_that_an_update_may_have(gain, cause):
    """It lies far below the rounding of the weights, so only the test of the bias sees it."""
    inputs = {"weights": [1 + 0.1 * randn(20_000)], "history": [5e-4 * randn(1, 20_000, seed=1)]}
    routine = replace(declared_sgd(gain, 1), workloads=[Workload("small", lambda _: inputs)])
    assert check_of(routine, "small", "drift").cause == cause


@pytest.mark.parametrize(
    ("gain", "steps", "passes"), [(1.005, 700, False), (1.005, 1000, True), (1.015, 1000, False)]
)
def test_only_a_long_run_may_drift_and_only_so_far(gain, steps, passes):
    routine = declared_sgd(gain, steps, shares_state=False)
    assert check_of(routine, "steady", "drift").passed == passes


def test_the_drift_of_stochastic_rounding():
    class Shrinks(more.Stochastic):
        def move(self, p, update):
            super().move(p, update + (p.dtype == torch.bfloat16) * 0.1 * update.abs() * p.sign())

    check = check_of(optimizer_routine(Shrinks), "small_updates", "rounding", "bfloat16")
    assert (check.passed, "towards zero" in check.detail) == (False, True)


def test_the_share_that_stochastic_rounding_may_lose():
    routine = scaled(lambda update: 0.75, more.Stochastic)
    check = check_of(routine, "small_updates", "rounding", "bfloat16")
    assert (check.passed, "loses" in check.detail) == (False, True)


def test_the_progress_that_training_must_make(monkeypatch):
    monkeypatch.setattr(training, "_SEEDS", 2)
    assert not check_of(with_gain(0.65), "training", "training loss").passed


def test_a_small_vector_must_follow_its_gradient():
    class SkipsVectors(sample.Adam):
        def active(self, group):
            return [p for p in super().active(group) if p.dim() > 1]

    assert (
        "(16,), does not"
        in check_of(optimizer_routine(SkipsVectors), "convolutions", "descent").detail
    )


def test_an_optimizer_may_not_wait_for_ever():
    class Waits(sample.Adam):
        def rate(self, group, t):
            return super().rate(group, t) * (t > 30)

    assert not check_of(optimizer_routine(Waits), "convolutions", "descent").passed


def test_float16_rounds_a_small_eps_but_underflow_is_a_fault():
    assert check_of(optimizer_routine(torch.optim.Adadelta), "ordinary", "drift", "float16").passed
    oracle = stepwise(lambda weight, grad, state: weight - (grad.sign() * 1e-7) * 1e7 * grad.abs())
    routine = replace(declared_sgd(1.2, 1), oracle=oracle)
    assert not check_of(routine, "steady", "drift", "float16").passed
