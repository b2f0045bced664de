"""gradgauge never vouches for what it did not check, and blames only the code under test."""

import math
from collections import namedtuple
from dataclasses import replace

import pytest
import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional

from gradgauge import (
    Bound,
    Call,
    Check,
    FunctionRoutine,
    HardInputs,
    OptimizerRoutine,
    UsageError,
    Variant,
    Workload,
    assert_accurate,
    function_routine,
    optimizer_routine,
)
from support import make_project, randn, verified


def declared(subject, oracle, inputs=None, **more):
    inputs = inputs or {"x": randn(8, 5)}
    variants = [Variant("subject", subject, role="subject"), *more.pop("peers", ())]
    more = {"bound": Bound(norm=1e-5), "workloads": [Workload("w", lambda _: inputs)]} | more
    return FunctionRoutine(name="toy", oracle=oracle, variants=variants, **more)


def result_of(routine, dtype="float32"):
    return verified(routine, routine.workloads[0].name, "subject", dtype)


def standardise(x):
    return (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)


class Normalised(torch.optim.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.data -= 1e-3 * param.grad / param.grad.abs()


@pytest.mark.parametrize("equal_rows", [8, 1])
def test_nan_from_the_users_own_inputs_fails_without_a_trusted_function(equal_rows):
    x = randn(8, 5).index_fill(0, torch.arange(equal_rows), 3)
    with pytest.raises(
        AssertionError, match=rf"is nan, should be finite\n  {5 * equal_rows} of 40"
    ):
        assert_accurate(function_routine(standardise, {"x": x}))


def test_so_does_an_overflow_that_float64_lacks_or_shares():
    for size in (100.0, 1000.0):
        assert (
            result_of(function_routine(torch.exp, {"0": torch.full((3,), size)})).status == "failed"
        )


def test_a_nan_that_a_trusted_function_shares_is_unchecked_and_no_pass():
    routine = function_routine(
        standardise, {"x": torch.ones(8, 5)}, against=lambda x: standardise(x)
    )
    assert "error" not in result_of(routine).metrics
    with pytest.raises(UsageError, match="value: the oracle gives no finite value"):
        assert_accurate(routine, workload="captured")


def test_the_finite_rest_is_still_checked_and_a_number_may_differ_from_a_nan():
    x = {"x": randn(8, 5).index_fill(0, torch.tensor([0]), 3)}
    assert result_of(declared(lambda x: standardise(x).nan_to_num(), standardise, x)).status == "ok"
    assert result_of(declared(lambda x: 1.01 * standardise(x), standardise, x)).status == "failed"


def test_nan_inputs_may_give_nan():
    x = randn(8, 5).index_fill(0, torch.tensor([0]), math.nan)
    assert result_of(function_routine(lambda x: 2 * x, {"x": x})).status == "ok"


@pytest.mark.filterwarnings("ignore:.*(gradient|derivative)")
def test_an_overflow_that_the_trusted_function_shares_is_a_warning():
    def naive(x):
        return x.exp().log1p()

    def worse(x):
        return (2 * x).exp().sqrt().log1p()

    x = {"x": torch.tensor([0.5, 1.0, 60.0, 100.0])}
    with pytest.warns(UserWarning, match="1 of 4 values are infinite, and the variant 'against'"):
        assert_accurate(function_routine(lambda x: naive(x), x, against=naive))
    for wrong in (worse, lambda x: 1.01 * naive(x)):
        assert result_of(function_routine(wrong, x, against=naive)).status == "failed"


def test_an_optimizer_that_divides_zero_by_zero():
    alone = verified(optimizer_routine(Normalised), "zeros", "subject")
    assert (alone.status, alone.checks[0].first_not_finite) == ("failed", 1)
    assert verified(optimizer_routine(Normalised), "sparse", "subject").status == "failed"
    shared = optimizer_routine(Normalised, against=type("Trusted", (Normalised,), {}))
    assert verified(shared, "zeros", "subject").status == "unchecked"
    assert verified(shared, "ordinary", "subject").status == "ok"


def test_an_optimizer_may_break_down_in_float16_only_where_the_trusted_one_does():
    routine = optimizer_routine(torch.optim.Adam, against=torch.optim.Adam)
    assert verified(routine, "ordinary", "against", "float16").status == "failed"
    assert not verified(routine, "ordinary", "subject", "float16").fails_the_run
    safe = optimizer_routine(Normalised, against=torch.optim.Rprop)
    assert verified(safe, "zeros", "subject", "float16").status == "failed"


def test_empty_inputs_check_nothing():
    routine = function_routine(lambda x: 5 * x, {"x": randn(0, 10)}, against=functional.silu)
    with pytest.raises(UsageError, match="the tensors are empty"):
        assert_accurate(routine, workload="captured")
    with pytest.raises(AssertionError, match="should be"):
        assert_accurate(routine)


@pytest.mark.parametrize(
    "bounds",
    [
        {"bound": Bound(absolute=10)},
        {"bound": Bound(relative=0.3)},
        {"bound": Bound(norm=0.3)},
        {"gradient_bound": Bound(absolute=10), "gradients": ("x",)},
        {"bound": None, "judge": lambda evaluation: ()},
        {"bound": None, "judge": lambda e: [Check.that("shape", e.value.dim() == 2, "is wrong")]},
        {"bound_from": "sloppy", "peers": [Variant("sloppy", lambda x: 1.2 * x.sin())]},
    ],
)
def test_a_tolerance_that_a_plainly_wrong_answer_would_pass_vouches_for_nothing(bounds):
    def subject(x):
        return x.sin() * (1.1 if "bound_from" in bounds else 1)

    result = result_of(declared(subject, lambda x: x.sin(), **bounds))
    assert (result.status, "25% off would pass" in result.reason) == ("unchecked", True)


def test_a_sloppy_peer_does_not_spoil_a_subject_that_meets_the_bound_itself():
    sloppy = {"bound_from": "sloppy", "peers": [Variant("sloppy", lambda x: 1.2 * x.sin())]}
    assert result_of(declared(lambda x: x.sin(), lambda x: x.sin(), **sloppy)).status == "ok"


def test_zero_can_be_the_right_answer():
    assert result_of(declared(lambda x: 0 * x, lambda x: x - x)).status == "ok"
    assert result_of(declared(lambda x: 1e-3 * x, lambda x: x - x)).status == "failed"


def test_a_step_that_rounding_hides_is_unchecked():
    routine = optimizer_routine(torch.optim.SGD, against=torch.optim.SGD, options={"lr": 1e-12})
    assert verified(routine, "ordinary", "subject").status == "unchecked"


def test_a_check_names_the_limit_that_decided_it():
    near = {"bound_from": "near", "peers": [Variant("near", lambda x: 1.001 * x)]}
    for more, kind, share in (({}, "norm", 1e-5), (near, "baseline", 4e-3)):
        limit = result_of(declared(lambda x: 2 * x, lambda x: x, **more)).decisive_check.limit
        assert (limit.kind, limit.value) == (
            kind,
            pytest.approx(share * randn(8, 5).norm().item(), 1e-3),
        )


def overwrites_what_it_saved(x):
    y = x.sigmoid()
    y *= x
    return y


def test_a_backward_pass_that_raises_is_an_error():
    for against in (None, functional.silu):
        routine = function_routine(overwrites_what_it_saved, {"x": randn(8)}, against=against)
        with pytest.raises(AssertionError, match="modified by an inplace operation"):
            assert_accurate(routine)
    with pytest.raises(UsageError, match="the oracle raises RuntimeError"):
        assert_accurate(
            function_routine(functional.silu, {"0": randn(8)}, against=overwrites_what_it_saved)
        )


def square_with(second):
    class Slope(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        backward = staticmethod(second)

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, upstream):
            return upstream * Slope.apply(*ctx.saved_tensors)

    return lambda x: Square.apply(x)


def raising(error):
    def backward(ctx, upstream):
        raise error

    return backward


@pytest.mark.parametrize(
    ("second", "status"),
    [
        (lambda ctx, upstream: 2 * upstream, "ok"),
        (once_differentiable(lambda ctx, upstream: 2 * upstream), "ok"),
        (lambda ctx, upstream: upstream @ upstream, "failed"),
        (lambda ctx, upstream: upstream[:3], "failed"),
        (raising(RuntimeError("CUDA error: an illegal memory access")), "failed"),
        (raising(NotImplementedError()), "unchecked"),
        (raising(RuntimeError("double backward is not supported")), "unchecked"),
    ],
)
def test_only_a_refusal_excuses_a_second_derivative(second, status):
    result = result_of(declared(square_with(second), lambda x: x * x, gradients=("x",)))
    (check,) = (check for check in result.checks if check.quantity.startswith("second"))
    assert (check.status, result.status) == (status, status.replace("unchecked", "ok"))


def test_a_generated_input_counts_only_where_the_oracle_accepts_it():
    def positive(x):
        if (x == 0).any():
            raise ValueError("x must not be 0")
        return 1 / x

    def sized(rows, columns):
        return lambda generator: {"x": 1 + torch.rand(rows, columns, generator=generator)}

    hard = [HardInputs(sized, (4, 4), ("x",), ["ordinary", "zeros"])]
    with pytest.warns(UserWarning, match=r"\(zeros\): the oracle raises ValueError"):
        assert_accurate(declared(lambda x: positive(x), positive, hard=hard), dtype="float32")


Pair = namedtuple("Pair", "loss metrics")


@pytest.mark.parametrize(
    "fault", [None, "value[1]['mean']", "gradient of weight", "dtype and device"]
)
def test_a_call_keeps_its_dtypes_and_every_tensor_of_the_result_is_checked(fault):
    def scaled(x, weight, shift, fault=None):
        if fault == "gradient of weight":
            weight = 1.5 * weight - 0.5 * weight.detach()
        y = x * weight + shift
        mean = y.mean().detach() + (fault == "value[1]['mean']")
        return Pair(
            y.sum(-1).to(x.dtype if fault == "dtype and device" else y.dtype), {"mean": mean}
        )

    x, weight = randn(8, 5).bfloat16(), randn(5, seed=1).requires_grad_()
    call = Call({"x": x}, {"weight": weight, "shift": 0.5})
    routine = declared(
        lambda *args, **kwargs: scaled(*args, **kwargs, fault=fault), scaled, call,
        bound_from="trusted", peers=[Variant("trusted", scaled)],
    )  # fmt: skip
    checks = result_of(routine, "bfloat16").checks
    assert next((check.quantity for check in checks if not check.passed), None) == fault
    assert "gradient of x" not in [check.quantity for check in checks]


@pytest.mark.parametrize(("momentum", "status"), [(0.1, "ok"), (0.2, "failed")])
def test_a_modules_state_is_shared_and_its_buffers_are_checked(momentum, status):
    trusted = torch.nn.BatchNorm1d(5)
    call = Call({"x": randn(8, 5)}, state=trusted.state_dict(keep_vars=True))
    result = result_of(declared(torch.nn.BatchNorm1d(5, momentum=momentum), trusted, call))
    assert result.status == status
    assert {"gradient of weight", "running_var after the call"} < {
        c.quantity for c in result.checks
    }
    assert not trusted.running_mean.any()


def test_an_overwritten_input_is_a_result():
    routine = declared(lambda x: x.sin_(), lambda x: x.sin_(), gradients=("x",), in_place=("x",))
    assert result_of(routine).status == "ok"
    forgets = replace(routine, variants=[Variant("subject", lambda x: x.sin())])
    assert result_of(forgets).reason.startswith("x after the call:")


def test_an_optimizer_gets_its_groups():
    class FirstRate(torch.optim.SGD):
        def step(self):
            for group in self.param_groups:
                group["lr"] = self.param_groups[0]["lr"]
            super().step()

    inputs = {"weights": [randn(4), randn(3)], "grads": [randn(4, seed=1), randn(3, seed=1)]}
    groups = [{"params": [0]}, {"params": [1], "lr": 0.5}]
    routine = OptimizerRoutine(
        name="sgd",
        oracle=lambda params: torch.optim.SGD(params, lr=0.1),
        tolerance=1e-5,
        variants=[Variant(cls.__name__, cls, {"lr": 0.1}) for cls in (torch.optim.SGD, FirstRate)],
        workloads=[Workload("w", lambda _: Call(inputs, state={"param_groups": groups}))],
    )
    assert [verified(routine, "w", name).status for name in ("SGD", "FirstRate")] == [
        "ok",
        "failed",
    ]


SUITE = """
import torch
from gradgauge import *

def broken(*_, **__):
    return [][1]

def routine(name, subject=lambda x: 2 * x, oracle=lambda x: x + x, make=None, size=9):
    return FunctionRoutine(
        name=name, oracle=oracle, bound=Bound(absolute=1e-5),
        variants=[Variant("ours", subject, role="subject")],
        workloads=[Workload("w", make or (lambda _: {"x": torch.ones(size)}))],
    )

good, empty, typo = routine("good"), routine("empty", size=0), routine("typo", "math:doubled")
bad_oracle, bad_input = routine("bad_oracle", oracle=broken), routine("bad_input", make=broken)
raises = routine("raises", broken)
"""


@pytest.mark.parametrize(
    ("routine", "status", "message"),
    [
        ("empty", 2, "no case of empty, ours was checked: value: the tensors are empty"),
        ("typo", 2, "no case of typo, ours was checked: this version has no math:doubled"),
        (
            "bad_oracle",
            2,
            "the oracle raises IndexError: list index out of range (at suite/toy.py:6)",
        ),
        ("bad_input", 2, "IndexError: list index out of range (at suite/toy.py:6)"),
        ("raises", 1, "  at suite/toy.py:6\n  also in: bfloat16, float16, float64\n"),
    ],
)
def test_the_exit_status_beside_a_good_routine(gradgauge, tmp_path, routine, status, message):
    finished = gradgauge("verify", f"--routine=good,{routine}", cwd=make_project(tmp_path, SUITE))
    assert (finished.status, (finished.out + finished.err).count(message)) == (status, 1), finished
    assert 'class="banner bad"' in (tmp_path / "reports/verify/index.html").read_text()
