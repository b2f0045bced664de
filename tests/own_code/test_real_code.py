"""Functions are taken as they are written: their dtypes, structure, state and side effects."""

import functools
import shlex
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

import gradgauge as package
from gradgauge import assert_accurate, function_routine
from gradgauge.numerics.arithmetic import in_float64
from support import randn

X = {"x": randn(6, 10)}
MINE = """
import torch
from torch import nn

def softplus(x):
    return x.exp().log1p()

class Norm(nn.Module):
    def __init__(self, normalized_shape, eps):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(normalized_shape)), eps

    def forward(self, x):
        return self.weight * x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()

def mixed(batch, scale, bias):
    return {"y": (batch["x"].float() * batch["weights"][0] * scale).to(batch["x"].dtype)}
"""
SOFTPLUS = ["--function=mine:softplus", "--against=torch.nn.functional:softplus", "--inputs=x.pt"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    torch.save(X, tmp_path / "x.pt")
    return tmp_path


def check(function, trusted, inputs=X, workload="captured", **how):
    assert_accurate(function_routine(function, inputs, against=trusted), workload=workload, **how)


def sine(backward, decorate=lambda function: function):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        @decorate
        def backward(ctx, upstream):
            return backward(*ctx.saved_tensors, upstream)

    return lambda x: Sine.apply(x)


def test_the_oracle_stays_in_float64_through_casts_and_autocast():
    x = torch.tensor([[1 + 1e-12]], dtype=torch.float64)
    with in_float64():
        assert x.float().to(torch.bfloat16).type(torch.half).item() == x.item()
        assert torch.zeros(1, 1, dtype=torch.float32).add_(x).item() == x.item()
        assert x.sum(dtype=torch.float32).item() == x.item()
        with torch.autocast("cpu", torch.bfloat16):
            assert (x.float() @ torch.ones(1, 1)).item() == x.item()
    assert torch.get_default_dtype() == torch.float32


def test_the_trusted_function_decides_the_dtype():
    inputs = {"x": randn(6, 10).bfloat16()}
    check(lambda x: x.float().sin(), lambda x: x.float().sin(), inputs)
    with pytest.raises(
        AssertionError, match=r"is torch\.bfloat16 on cpu, should be torch\.float32"
    ):
        check(torch.sin, lambda x: x.float().sin(), inputs)


def test_every_tensor_of_a_named_tuple_is_checked():
    class Both(NamedTuple):
        sine: torch.Tensor
        cosine: torch.Tensor

    with pytest.raises(AssertionError, match=r"value\[1\]"):
        check(lambda x: Both(x.sin(), 1.01 * x.cos()), lambda x: Both(x.sin(), x.cos()))


def test_only_marked_inputs_are_differentiated():
    def scaled(x, by):
        return x * by.detach()

    inputs = {"x": randn(6, 10), "by": randn(10, seed=1)}
    with pytest.raises(AssertionError, match="gradient of by"):
        check(scaled, torch.mul, inputs)
    check(scaled, torch.mul, inputs | {"x": randn(6, 10).requires_grad_()})


def test_a_modules_buffers_are_checked_and_its_own_are_left_alone():
    subject = nn.BatchNorm1d(10, momentum=0.2)
    with pytest.raises(AssertionError, match="running_mean after the call"):
        check(subject, nn.BatchNorm1d(10))
    assert not subject.running_mean.any()
    assert subject.weight.grad is None


def test_autocast():
    def product(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return functional.linear(x, weight)

    inputs = X | {"weight": randn(4, 10, seed=1)}
    check(lambda x, weight: x.bfloat16() @ weight.bfloat16().T, product, inputs)
    with pytest.raises(AssertionError, match="value"):
        check(lambda x, weight: 1.1 * product(x, weight), product, inputs)


def test_a_wrong_second_derivative_names_the_remedy_and_can_be_skipped():
    def backward(x, upstream):
        return upstream * (x.detach().cos() + 0 * x)

    with pytest.raises(AssertionError, match="once_differentiable"):
        check(sine(backward), torch.sin)
    check(sine(backward, once_differentiable), torch.sin)
    with pytest.warns(UserWarning, match="second derivative.*skipped"):
        check(sine(backward), torch.sin, skip="second derivative")


def test_state_that_two_calls_share_is_found():
    last = {}

    def forgetful(x):
        last["x"] = x.detach()
        return sine(lambda _, upstream: upstream * last["x"].cos(), once_differentiable)(x)

    check(forgetful, torch.sin)
    with pytest.raises(AssertionError, match="gradient of x"):
        check(forgetful, torch.sin, workload="two_forwards")


def test_an_answer_cached_by_address_is_found():
    slopes = {}

    def backward(x, upstream):
        return upstream * slopes.setdefault(x.data_ptr(), (x, x.cos()))[1]

    with pytest.raises(AssertionError, match="gradient of x"):
        check(sine(backward, once_differentiable), torch.sin, workload="refilled")


def test_a_gradient_that_cannot_take_a_loss_scale_is_found():
    clipped = sine(lambda x, upstream: upstream.clamp(-9, 9) * x.cos())
    check(clipped, torch.sin)
    with pytest.raises(AssertionError, match="gradient of x"):
        check(clipped, torch.sin, workload="loss_scale")


def test_a_backward_pass_that_needs_every_upstream_gradient_is_found():
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return 2 * x, 3 * x

        @staticmethod
        def backward(ctx, first, second):
            return 2 * first + 3 * second

    check(Both.apply, lambda x: (2 * x, 3 * x))
    with pytest.raises(AssertionError, match="NoneType"):
        check(Both.apply, lambda x: (2 * x, 3 * x), workload="only_*_used")


def test_a_custom_operator_gets_opcheck():
    @torch.library.custom_op("gradgauge_tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    doubled.register_autograd(lambda ctx, upstream: 2 * upstream)
    doubled.register_fake(lambda x: x.new_empty(len(x)))
    with pytest.raises(AssertionError, match="opcheck: test_faketensor"):
        check(doubled, lambda x: x + x)
    doubled.register_fake(torch.empty_like)
    check(doubled, lambda x: x + x)


def test_a_cached_answer_fails_the_run():
    cached = functools.cache(lambda x: x.detach().sin())  # Tensors are hashed by identity.
    routine = function_routine(lambda x: cached(x), X, against=lambda x: x.detach().sin())
    table = package.measure(routine).query("variant == 'subject'")
    assert "ok" not in set(table.status)


def test_the_command_finds_a_fault_that_the_file_does_not_show(gradgauge, folder):
    assert gradgauge("verify", *SOFTPLUS, "--workload=captured", cwd=folder).status == 0
    found = gradgauge("verify", *SOFTPLUS, cwd=folder)
    assert found.status == 1
    replay = next(line for line in found.out.splitlines() if "replay: " in line)
    assert gradgauge(*shlex.split(replay)[2:], cwd=folder).status == 1
    skipped = gradgauge("verify", *SOFTPLUS, "--workload=[cl]a*", "--skip=large", cwd=folder)
    assert (skipped.status, "skipped on request" in skipped.out) == (0, True)


def test_the_search_saves_a_case_that_replays(gradgauge, folder):
    assert gradgauge("verify", *SOFTPLUS, "--search=6", "--variant=subject", cwd=folder).status == 1
    (case,) = (folder / "reports/verify/private").glob("*.json")  # It draws on --inputs.
    assert gradgauge("verify", *SOFTPLUS, f"--case={case}", "--out=again", cwd=folder).status == 1


def test_the_command_builds_modules_and_reads_nested_inputs(gradgauge, folder):
    modules = ["--function=mine:Norm", "--against=torch.nn:RMSNorm", "--inputs=x.pt"]
    options = ["--option=normalized_shape=10", "--option=eps=1e-6", "--workload=ordinary"]
    finished = gradgauge("verify", *modules, *options, cwd=folder)
    assert finished.status == 0, finished.out + finished.err
    batch = {"x": randn(6, 10).bfloat16(), "weights": [randn(10, seed=1)]}
    torch.save({"batch": batch, "scale": 0.5, "bias": None}, folder / "nested.pt")
    flags = ["--function=mine:mixed", "--against=mine:mixed", "--inputs=nested.pt", "--quick"]
    finished = gradgauge("run", *flags, cwd=folder)
    assert finished.status == 0, finished.out + finished.err


def test_a_file_that_cannot_be_read_safely_gets_its_true_cause(gradgauge, folder):
    torch.save(X, folder / "x.pt", pickle_protocol=4)
    finished = gradgauge("verify", *SOFTPLUS, cwd=folder)
    assert (finished.status, "pickle_protocol=4" in finished.err) == (2, True)


@pytest.mark.filterwarnings("ignore:unchecked")
def test_attention_in_bfloat16_is_not_blamed_for_tied_huge_scores():
    def attention(q, k, v):
        return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v

    inputs = [torch.randn(2, 3, 9, 8).bfloat16() for _ in "qkv"]
    routine = function_routine(attention, inputs, against=functional.scaled_dot_product_attention)
    assert_accurate(routine, workload=["ordinary", "huge"])
