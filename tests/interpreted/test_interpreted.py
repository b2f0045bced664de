"""The Triton kernels on CPU tensors, against the portable forms in float64."""

import math
from importlib import metadata

import pytest
import torch

from gradgauge_impl import GRDA, CategoricalPd, FusedRMSprop, _triton
from gradgauge_impl._backend import choose
from support import DTYPES as ALL_DTYPES
from support import randn

# triton-ascend has no float64.
DTYPES = ALL_DTYPES[any(metadata.distributions(name="triton-ascend")) :]
SHAPES = [(), (0,), (3,), (1024,), (5, 205), (2, 3, 4, 5), (3000,)]
FULL = {"centered": True, "momentum": 0.9, "weight_decay": 0.1, "maximize": True}
OPTIMIZERS = {
    "plain": (FusedRMSprop, {}),
    "full": (FusedRMSprop, FULL),
    "master": (FusedRMSprop, {"master_weights": True, **FULL}),
    "grda": (GRDA, {"c": 0.5}),
}


@pytest.fixture
def launches(monkeypatch):
    seen, launch = [], _triton.launch
    monkeypatch.setattr(_triton, "launch", lambda *a, **k: (seen.append(a[0]), launch(*a, **k)))
    return seen


def close(got, want, dtype, floor=0.0):
    share = torch.finfo(dtype).eps * (16 if dtype.itemsize > 2 else 1)
    torch.testing.assert_close(
        got.double(), want.double(), rtol=share, atol=floor * share, equal_nan=True
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_one_launch_and_right(launches, name, dtype):
    build, options = OPTIMIZERS[name]
    sides = [[randn(*shape, dtype=dtype) for shape in SHAPES] for _ in range(2)]
    optimizers = [
        build(w, backend=b, **options) for w, b in zip(sides, ("triton", "portable"), strict=True)
    ]
    for step in range(3):
        for weights, optimizer in zip(sides, optimizers, strict=True):
            for index, weight in enumerate(weights):  # The last gets its first gradient late.
                late = step == 0 and index == len(SHAPES) - 1
                weight.grad = None if late else randn(*weight.shape, seed=step + 1, dtype=dtype)
            optimizer.param_groups[0]["lr"] = 0.01 * (step + 1)
            optimizer.step()
    assert len(launches) == 3
    for got, want in zip(*sides, strict=True):
        close(got, want, dtype, floor=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_round_to_nearest_even(dtype):
    bits = torch.randint(-(2**31), 2**31, (4096,), generator=torch.Generator().manual_seed(0))
    ties = bits & ~0xFFFF | 0x8000
    values = torch.cat([bits, ties]).int().view(torch.float32)
    values = torch.cat([values, torch.tensor([math.inf, -math.inf, 3.4e38, 1e-40])])
    optimizer = GRDA([weight := torch.zeros(len(values), dtype=dtype)], backend="triton")
    weight.grad = torch.zeros_like(weight)
    optimizer.state[weight].update(step=1, threshold=0.0, accumulator=values.clone())
    optimizer.step()
    torch.testing.assert_close(weight, values.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_no_element_beside_a_weight_is_written_and_programs_take_turns(monkeypatch):
    monkeypatch.setattr(_triton, "MOST_PROGRAMS", 2)
    buffer = torch.ones(9000)
    weights = [buffer[1:2050], buffer[2051:5000], buffer[5001:8001:2]]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    FusedRMSprop(weights, backend="triton").step()
    assert (buffer != 1).sum() == sum(map(len, weights))
    assert torch.allclose(torch.cat(weights), torch.tensor(0.9))


LAYOUTS = {
    "narrow": lambda dtype: randn(150, 18, dtype=dtype),
    "wide": lambda dtype: randn(2, 5000, dtype=dtype),
    "one row": lambda dtype: randn(7, dtype=dtype),
    "shifted": lambda dtype: randn(3, 5, 33, dtype=dtype)[:, :-1],
    "transposed": lambda dtype: randn(40, 9, dtype=dtype).T,
    "scattered": lambda dtype: randn(3, 3, 3, 9, dtype=dtype)[:, :2, :2],
}


def information(backend, method, logits, *actions):
    logits = logits.detach().requires_grad_()
    values = getattr(CategoricalPd(logits, backend=backend), method)(*actions, reduction="none")
    upstream = randn(*values.shape, seed=2).bfloat16().half().to(values.dtype)
    return values, *torch.autograd.grad(values, logits, upstream)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", ["entropy", "neglogp"])
def test_each_pass_is_one_launch_and_right(launches, method, layout, dtype):
    logits = LAYOUTS[layout](dtype)
    logits[..., 1] = -math.inf
    actions = (torch.arange(logits[..., 0].numel()) % 5).view(logits.shape[:-1])
    given = [actions.masked_fill(actions == 3, -100)] * (method == "neglogp")
    found = information("triton", method, logits, *given)
    assert len(launches) == 2
    for got, want in zip(
        found, information("portable", method, logits.double(), *given), strict=True
    ):
        assert got.dtype == dtype
        close(got, want, dtype, floor=1)


@pytest.mark.parametrize("layout", ["shifted", "transposed"])
def test_strided_logits_are_not_copied(launches, monkeypatch, layout):
    logits, launch = LAYOUTS[layout](torch.float32), _triton.launch

    def same_memory(kernel, device, turns, scores, *args, **constants):
        assert scores.data_ptr() == logits.data_ptr()
        launch(kernel, device, turns, scores, *args, **constants)

    monkeypatch.setattr(_triton, "launch", same_memory)
    information("triton", "entropy", logits)
    assert len(launches) == 2


def test_an_action_out_of_range_gives_nan_in_its_row_alone():
    values, gradient = information(
        "triton", "neglogp", randn(4, 5), torch.tensor([1, 5, -1, 2**40])
    )
    assert values.isnan().tolist() == gradient.isnan().all(1).tolist() == [False, True, True, True]


def test_auto_keeps_off_and_a_distribution_still_draws(launches):
    assert choose("entropy", "auto", randn(4, 5)) != "triton"
    assert CategoricalPd(randn(4, 5), backend="triton").sample().shape == (4,)
    assert not launches


def test_a_freed_storage_and_a_lazy_gradient_do_not_reach_a_kernel():
    logits = randn(4, 5).requires_grad_()
    entropy = CategoricalPd(logits, backend="triton").entropy()
    logits.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        entropy.backward()
    weight = torch.ones(3, 3, requires_grad=True)
    torch.nn.functional.linear(torch.ones(3), weight.sgn()).sum().backward()
    FusedRMSprop([weight], backend="triton").step()
    assert weight.eq(1).all()
