"""Faults that an oracle made from the subject's own parts, or a broad excuse, would let pass."""

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from gradgauge import assert_accurate, function_routine
from support import randn

pytestmark = pytest.mark.filterwarnings("ignore:unchecked")
X = {"x": randn(16, 32)}


def check(subject, trusted=None, inputs=X, **how):
    assert_accurate(function_routine(subject, inputs, against=trusted), **how)


class Positions(nn.Module):
    def __init__(self, base, name="frequencies"):
        super().__init__()
        self.name = name
        self.register_buffer(name, base ** -torch.linspace(0, 1, 32))

    def forward(self, x):
        return x * (torch.arange(len(x))[:, None] * getattr(self, self.name)).cos()


class CachedPositions(nn.Module):
    """The first call fills its buffer, which is still part of the formula."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.register_buffer("table", torch.zeros(32))

    def forward(self, x):
        if not self.table.any():
            self.table = self.base ** -torch.linspace(0, 1, 32)
        return x * self.table


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("matrix", torch.ones(32, 32).tril())

    def forward(self, x):
        return x @ self.matrix


@pytest.mark.parametrize("name", ["frequencies", "inv_freq"])
def test_each_module_keeps_the_buffers_of_its_formula(name):
    with pytest.raises(AssertionError, match="value"):
        check(Positions(1000.0, name), Positions(10000.0), workload="captured")
    check(Positions(10000.0, name), Positions(10000.0))


def test_a_cache_is_not_taken_for_an_accumulator():
    wrong, trusted = CachedPositions(1000.0), CachedPositions(10000.0)
    wrong(X["x"])
    with pytest.raises(AssertionError, match="value"):
        check(wrong, trusted, workload="captured")


def test_a_modules_own_buffers_follow_the_tested_dtype():
    check(Mixing(), Mixing(), workload="captured", dtype="bfloat16")


@pytest.mark.parametrize(
    "make",
    [lambda: nn.BatchNorm1d(32), lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(32, 4))],
    ids=["running statistics", "power iteration"],
)
def test_accumulated_buffers_are_shared_in_either_mode(make):
    trained = make()
    trained(3 + randn(16, 32, seed=1))
    check(trained.eval(), make().eval(), workload="captured")


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(32))

    def forward(self, x):
        return functional.layer_norm(x, (32,), self.gamma)


@pytest.mark.parametrize("subject", [nn.LayerNorm(32, bias=False), Scale()])
def test_a_parameter_that_only_the_trusted_module_has_fails(subject):
    with pytest.raises(AssertionError, match="only the trusted module has bias"):
        check(subject, nn.LayerNorm(32), workload="captured")
    check(subject, nn.LayerNorm(32, bias=False), workload="captured")


def unpacks(x):
    first, second = x.split(16, -1)
    return 2 * torch.cat([first, second], -1)


def misuses_torch(x):
    return 2 * x + 0 * functional.batch_norm(x.T, None, None, training=True).T.detach()


def raises(x):
    if x.shape[-1] != 32:
        raise ValueError("the width must be 32")
    return 2 * x


def asserts(x):
    assert x.shape[-1] == 32
    return 2 * x


def asserts_through_torch(x):
    torch._assert(x.shape[-1] == 32, "the width must be 32")
    return 2 * x


@pytest.mark.parametrize("subject", [unpacks, misuses_torch])
def test_an_accidental_value_error_is_a_failure(subject):
    with pytest.raises(AssertionError, match="ValueError"):
        check(subject, lambda x: x + x, workload=["captured", "x_dim1_*"])


@pytest.mark.parametrize("subject", [raises, asserts, asserts_through_torch])
def test_an_explicit_raise_or_assert_is_a_refusal(subject):
    with pytest.warns(UserWarning, match="refuses these inputs"):
        check(subject, lambda x: x + x, workload=["captured", "x_dim1_*"])


def cubed_tanh(slope):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.tanh() ** 3

        @staticmethod
        @once_differentiable
        def backward(ctx, upstream):
            (x,) = ctx.saved_tensors
            return upstream * slope(x) * (x.tanh() / x.clamp(-40, 40).cosh()) ** 2

    return lambda x: Cube.apply(x)


@pytest.mark.parametrize(
    "slope",
    [lambda x: 2, lambda x: 3.003, lambda x: 3 * (torch.arange(x.shape[-1]) < 32)],
    ids=["wrong factor", "a little off", "only in wide inputs"],
)
def test_without_trusted_code_a_backward_pass_is_held_to_its_forward_pass(slope):
    with pytest.raises(AssertionError, match="derivative by x"):
        check(cubed_tanh(slope), workload=["captured", "x_dim1_*"])


def test_a_right_backward_pass_needs_no_trusted_code():
    check(cubed_tanh(lambda x: 3))


def test_a_stopped_gradient_gets_a_warning():
    with pytest.warns(UserWarning, match="treats a part as constant"):
        check(lambda x: x * x.detach().sigmoid(), workload="captured")


@pytest.mark.parametrize("trusted", [torch.sin, None])
def test_a_compiled_subject_stays_compiled_in_every_variation(trusted):
    def compiler(graph, example_inputs):
        wrong = any(getattr(x, "shape", None) == (16, 4099) for x in example_inputs)
        return lambda *inputs: [(1.1 if wrong else 1) * x for x in graph(*inputs)]

    torch.compiler.reset()
    subject = torch.compile(lambda x: x.sin(), backend=compiler, dynamic=False)
    with pytest.raises(AssertionError, match="x_dim1_size4099"):
        check(subject, trusted, workload="x_dim*")
