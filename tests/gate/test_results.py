"""What counts as a change of results. Both versions run in this process."""

import math

import pytest
import torch
from torch.nn import functional

from gradgauge import Bound, Check, FunctionRoutine, Variant, Workload, optimizer_routine
from gradgauge.cases import Setting
from gradgauge.engine import open_driver
from gradgauge.subjects.fixes import OTHER_RESULTS, reach_of_mending, without_the_fix
from gradgauge.subjects.versions import Base, compute
from support import randn

X = randn(64, 256)


def between(drivers, room=None, **limits):
    old, new = drivers
    head = compute(new, new.routine.variants[-1])
    base = Base(old, old.routine.variants[-1], head.exact, **limits)
    return base.difference(without_the_fix(base, head, room) if room else head)


def of_functions(before, after, x=X, dtype="float32", **limits):
    def driver(function):
        routine = FunctionRoutine(
            name="f", oracle=before, bound=Bound(norm=1e-3), workloads=[given],
            variants=[Variant("ours", function, role="subject")],
        )  # fmt: skip
        return open_driver(routine, Setting("f", "given", dtype, "cpu", 1))

    given = Workload("given", lambda _: {"x": x})
    return between(map(driver, (before, after)), **limits)


def of_optimizers(before, after, workload="ordinary", **options):
    routines = [optimizer_routine(each, options=options) for each in (before, after)]
    return between(open_driver(r, Setting(r.name, workload, "float32", "cpu", 1)) for r in routines)


def rms_norm(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def last_element_times(factor):
    def changed(x):
        y = rms_norm(x)
        y[-1, -1] *= factor
        return y

    return changed


def refusing_float64(function):
    def refusing(x):
        assert x.dtype != torch.float64
        return function(x)

    return refusing


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("after", "found"),
    [
        (last_element_times(1.001), "one element at the end of the last row is 0.1% off"),
        (lambda x: rms_norm(x) * 1.00001, "a gain of 1.00001"),
        (lambda x: rms_norm(x) + 1e-5, "an offset of 1e-05"),
    ],
)
def test_a_small_change_is_found_and_described(after, found, dtype):
    check = of_functions(rms_norm, after, dtype=dtype)
    assert (check.status, check.diagnosis) == ("failed", found)


def test_a_changed_element_is_named_with_both_values():
    old = float(rms_norm(X.double())[-1, -1])
    check = of_functions(rms_norm, last_element_times(2))
    assert check.detail == f"[63, 255] is {2 * old:.9g}, was {old:.9g}"
    assert of_functions(rms_norm, last_element_times(math.nan)).detail.startswith(
        "[63, 255] is nan"
    )


@pytest.mark.parametrize("x", [X, X + 1000, X * 1e-20], ids=["ordinary", "offset", "tiny"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (rms_norm, lambda x: functional.rms_norm(x.float(), x.shape[-1:], eps=1e-6).to(x.dtype)),
        (lambda x: x.var(-1), lambda x: (x - x.mean(-1, keepdim=True)).square().sum(-1) / 255),
        (functional.gelu, lambda x: x * (1 + torch.erf(x * 0.70710678)) / 2),
        (lambda x: x / 3 - x.mean() / 3, lambda x: x * torch.tensor(1 / 3).item() - x.mean() / 3),
        (lambda x: x.cumsum(-1), lambda x: torch.from_numpy(x.numpy().astype("f").cumsum(-1))),
        (lambda x: x.argmax(-1), lambda x: x.topk(1).indices[:, 0]),
    ],
)
def test_another_way_to_the_same_result_passes(before, after, x):
    assert of_functions(before, after, x).passed


def test_a_threshold_is_the_users_word():
    def status(gain):
        return of_functions(rms_norm, lambda x: gain * rms_norm(x), threshold=0.01).status

    assert (status(1.009), status(1.011)) == ("ok", "failed")


@pytest.mark.parametrize(("gain", "status"), [(1.00009, "ok"), (1.00015, "failed")])
def test_code_that_refuses_float64_is_held_to_the_norm(gain, status):
    after = refusing_float64(lambda x: gain * rms_norm(x))
    assert of_functions(refusing_float64(rms_norm), after).status == status


def test_the_noise_of_code_that_refuses_float64_is_measured():
    before = refusing_float64(lambda x: x.square().mean(-1) - x.mean(-1).square())
    after = refusing_float64(lambda x: x.var(-1, correction=0))
    assert of_functions(before, after, X + 100).status == "ok"


@pytest.mark.parametrize(("spread", "passes"), [(1, True), (8, False)])
def test_other_random_numbers_may_differ_as_another_seeds_do(spread, passes):
    def after(x):
        return x + spread * torch.randn_like(x).flip(0)

    assert of_functions(lambda x: x + torch.randn_like(x), after).passed == passes


@pytest.mark.parametrize(("gain", "status"), [(1.0019, "ok"), (1.003, "failed")])
def test_a_fix_may_move_a_result_by_twice_its_old_error(gain, status):
    room = {OTHER_RESULTS: reach_of_mending(Check("value", 10, error=1e-3))}
    assert of_functions(rms_norm, lambda x: gain * rms_norm(x), room=room).status == status


def sgd(factor):
    class SGD(torch.optim.Optimizer):
        def __init__(self, params, lr=1e-3):
            super().__init__(params, {"lr": lr})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in (p for p in group["params"] if p.grad is not None):
                    p.copy_(p.float() - factor * group["lr"] * p.grad)

    return SGD


@pytest.mark.parametrize("factor", [2, 1.01])
def test_the_rounding_of_the_weights_hides_no_changed_step(factor):
    check = of_optimizers(sgd(1), sgd(factor), lr=1e-7)
    assert (check.status, check.cause) == ("failed", "gain")
    assert check.error == pytest.approx(factor - 1, rel=1e-3)


def in_numpy(formula, dtype="float32"):
    class Kernel(torch.optim.Optimizer):
        def __init__(self, params, lr=1e-3):
            super().__init__(params, {"lr": lr})

        def step(self):
            for group in self.param_groups:
                for p in (p for p in group["params"] if p.grad is not None):
                    w, g = (x.detach().numpy().astype(dtype) for x in (p, p.grad))
                    p.data.copy_(torch.as_tensor(formula(w, g, group["lr"])))

    return Kernel


@pytest.mark.parametrize("base_dtype", ["float32", "float64"])
@pytest.mark.parametrize(("factor", "passes"), [(1, True), (2, False)])
def test_a_kernel_that_keeps_float32_weights_may_round_them(base_dtype, factor, passes):
    before = in_numpy(lambda w, g, lr: w * (1 - lr / 10) - lr * g, base_dtype)
    after = in_numpy(lambda w, g, lr: w - factor * lr * (g + w / 10))
    assert of_optimizers(before, after, lr=1e-5).passed == passes


@pytest.mark.parametrize("form", ["foreach", "fused"])
def test_another_form_of_an_optimizer_passes(form):
    class Other(torch.optim.AdamW):
        def __init__(self, params, lr=1e-3):
            super().__init__(params, lr, **{form: True})

    assert of_optimizers(torch.optim.AdamW, Other).status == "ok"
