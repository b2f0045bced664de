"""RMSprop against torch.optim, gRDA against its definition, and both over many steps."""

import copy
import itertools
from functools import partial

import pytest
import torch
from benchmarks.grda import grda
from benchmarks.rmsprop import rmsprop

from gradgauge_impl import GRDA, FusedRMSprop, published
from support import BACKENDS, randn, seeded

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
SWITCHES = {"centered": True, "momentum": 0.9, "weight_decay": 0.1, "maximize": True}
EVERY_COMBINATION = [
    dict(chosen) for size in range(5) for chosen in itertools.combinations(SWITCHES.items(), size)
]


def start(make, dtype=torch.float32, size=500):
    param = (0.02 * randn(size)).to(dtype).requires_grad_()
    return param, make([param])


def advance(param, optimizer, steps, seed=1):
    for grad in 0.01 * randn(steps, len(param), seed=seed):
        param.grad = grad.to(param.dtype)
        optimizer.step()
    return param.detach().double()


def final(make, steps, dtype=torch.float32):
    return advance(*start(make, dtype), steps)


@pytest.mark.parametrize("options", EVERY_COMBINATION, ids=lambda options: "+".join(options))
def test_rmsprop_is_torchs(backend, options):
    ours = final(partial(FusedRMSprop, **options, backend=backend), 20, torch.float64)
    theirs = final(partial(torch.optim.RMSprop, **options), 20, torch.float64)
    torch.testing.assert_close(ours, theirs, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize(
    ("ours", "routine", "yardstick", "options"),
    [
        (FusedRMSprop, rmsprop, torch.optim.RMSprop, {}),
        (FusedRMSprop, rmsprop, torch.optim.RMSprop, SWITCHES),
        (GRDA, grda, published.GRDA, {"lr": 0.1, "c": 0.005}),
    ],
)
def test_drift_and_one_late_step(backend, ours, routine, yardstick, options):
    right = final(partial(routine.oracle, **options), 1000, torch.float64)
    param, optimizer = start(partial(ours, **options, backend=backend))
    drift = (advance(param, optimizer, 1000) - right).norm()
    assert drift <= 2 * (final(partial(yardstick, **options), 1000) - right).norm()

    before = param.detach().double()
    twin = before.clone().requires_grad_()
    oracle = routine.oracle([twin], **options)
    oracle.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    right = advance(twin, oracle, 1, seed=2)
    rounding = 2**-24 * oracle.state[twin].get("accumulator", right).norm()
    error = (advance(param, optimizer, 1, seed=2) - right).norm()
    assert error <= 1e-5 * (right - before).norm() + rounding


@pytest.mark.parametrize("options", [{}, SWITCHES])
def test_rmsprop_state_travels_to_torch_and_back(backend, options):
    makers = [partial(FusedRMSprop, backend=backend), torch.optim.RMSprop] * 2
    param, optimizer = start(partial(makers[0], **options), torch.float64)
    right, steady = start(partial(torch.optim.RMSprop, **options), torch.float64)
    for leg, make in enumerate(makers):
        saved = copy.deepcopy(optimizer.state_dict())
        optimizer = make([param])
        optimizer.load_state_dict(saved)
        torch.testing.assert_close(
            advance(param, optimizer, 5, leg), advance(right, steady, 5, leg)
        )
    for name, value in steady.state_dict()["state"][0].items():
        torch.testing.assert_close(optimizer.state_dict()["state"][0][name], value)


def test_centered_rmsprop_stays_finite_under_a_steady_gradient(backend):
    param, optimizer = start(partial(FusedRMSprop, centered=True, backend=backend))
    param.grad = randn(500)
    for _ in range(2000):
        optimizer.step()
    assert param.isfinite().all()


def test_master_weights_follow_a_change_from_outside(backend):
    param = torch.ones(4, dtype=torch.bfloat16, requires_grad=True)
    optimizer = FusedRMSprop([param], lr=1e-5, master_weights=True, backend=backend)
    param.grad = torch.ones_like(param)
    optimizer.step()
    param.data[:2] = 3
    optimizer.step()
    assert param.tolist() == [3, 3, 1, 1]
    assert optimizer.state[param]["master_weight"][3] == pytest.approx(1 - 1.7089e-4, abs=2e-7)


@pytest.mark.parametrize("max_norm", [0.5, 1e9])
def test_clipping_covers_all_groups(backend, max_norm):
    params = [torch.zeros(size, requires_grad=True) for size in (1, 1, 5)]
    params[0].grad, params[1].grad = torch.tensor([3.0]), torch.tensor([-4.0])
    optimizer = FusedRMSprop([{"params": [param]} for param in params], backend=backend)
    assert optimizer.clip_grad_norm_(max_norm) == 5
    assert params[1].grad.item() == pytest.approx(-4 * min(max_norm / 5, 1), rel=1e-5)


def test_grda_without_a_penalty_is_sgd(backend):
    ours = final(partial(GRDA, lr=0.1, backend=backend), 10, torch.float64)
    torch.testing.assert_close(ours, final(partial(torch.optim.SGD, lr=0.1), 10, torch.float64))


def test_grda_has_the_oracles_zeros(backend):
    options = {"lr": 0.1, "c": 0.01}
    param, optimizer = start(partial(GRDA, **options, backend=backend), size=20_000)
    right, oracle = start(partial(grda.oracle, **options), torch.float64, size=20_000)
    ours, theirs = advance(param, optimizer, 100) == 0, advance(right, oracle, 100) == 0
    state = oracle.state[right]
    clear = (state["accumulator"].abs() - state["threshold"]).abs() > 1e-7
    assert torch.equal(ours[clear], theirs[clear])
    assert 0.2 < optimizer.sparsity() == ours.double().mean() < 0.8


@pytest.mark.parametrize("generator", [lambda: None, seeded])
def test_grda_noise_is_uniform_and_repeatable(backend, generator):
    random_state, outcomes = torch.get_rng_state(), []
    for _ in range(2):
        params = [torch.zeros(5000, requires_grad=True) for _ in range(2)]
        for param in params:
            param.grad = torch.zeros(5000)
        GRDA(params, init_noise=0.1, generator=generator(), backend=backend).step()
        outcomes.append(torch.stack(params).detach())
    assert torch.equal(*outcomes)
    assert not torch.equal(*outcomes[0])
    assert outcomes[0].abs().max() <= 0.1
    assert outcomes[0].std() == pytest.approx(0.1 / 3**0.5, rel=0.03)
    assert torch.equal(random_state, torch.get_rng_state())
