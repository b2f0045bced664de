"""What the CPU kernels must do beyond being accurate."""

import math
import os
import shutil
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from benchmarks import topk

import gradgauge_impl as impl
from gradgauge.devices import open_device
from gradgauge.metrics.memory import peak_bytes
from gradgauge_impl.kernels import elements, functions, vectors
from support import ROOT, checks_on, failures, randn, seeded

SCORES, LABELS = randn(67, 2003), torch.randint(2003, (67,), generator=seeded())
DIFFERENTIABLE = {
    "entropy": lambda x, **how: impl.CategoricalPd(x, **how).entropy("sum"),
    "neglogp": lambda x, **how: impl.CategoricalPd(x, **how).neglogp(LABELS, "sum"),
    "log_esp": lambda x, **how: impl.log_esp(x, 5, **how).sum(),
    "topk_loss": lambda x, **how: impl.smooth_topk_loss(x, LABELS, reduction="sum", **how),
}
CHOICES = {
    "mode": lambda x: impl.CategoricalPd(x, backend="fused").mode(),
    "sample": lambda x: impl.CategoricalPd(x, backend="fused").sample(generator=seeded()),
    "noise_mode": lambda x: impl.CategoricalPd(x, backend="fused").noise_mode(generator=seeded()),
}


def gradient(function, x, **how):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x, **how), x)[0]


def peak(run):
    run()
    return peak_bytes(run, open_device("cpu"))


def lane_by_lane(function, values):
    @numba.njit
    def apply(address, count, prototype):
        data = elements.pointer(address, prototype)
        for start in range(0, count, vectors.LANES):
            loaded = vectors.load_until(data, start, count, 1)
            vectors.store_until(data, start, count, function(loaded))

    result = values.clone()
    apply(result.data_ptr(), len(result), elements.PROTOTYPES[values.dtype])
    return result


@pytest.mark.parametrize(("dtype", "lowest"), [(torch.float32, -86), (torch.float64, -707)])
def test_exp_is_right_to_rounding(dtype, lowest):
    x = torch.linspace(lowest, 0, 100_001, dtype=dtype)
    error = lane_by_lane(functions.exp, x).double() / x.double().exp() - 1
    assert error.abs().max() <= 2 * torch.finfo(dtype).eps
    special = lane_by_lane(functions.exp, torch.tensor([-math.inf, -1e9, 0, math.nan], dtype=dtype))
    assert str(special.tolist()) == "[0.0, 0.0, 1.0, nan]"


def test_log_is_right_to_rounding():
    x = torch.logspace(-12, 2, 100_001)
    torch.testing.assert_close(lane_by_lane(functions.log, x), x.log(), rtol=4e-7, atol=0)


def test_threefry_gives_the_published_answers():
    @numba.njit
    def block(first, second, key):
        word = np.int32(0)
        a, b = functions.threefry(vectors.spread(first, word), vectors.spread(second, word), key)
        return vectors.smallest_integer(a) & 0xFFFFFFFF, vectors.smallest_integer(b) & 0xFFFFFFFF

    assert block(0, 0, 0) == (0x6B200159, 0x99BA4EFE)
    assert block(0x243F6A88, 0x85A308D3, 0x03707344_13198A2E) == (0xC4923A9C, 0x483DF7A0)


@pytest.mark.parametrize("k", [1, 5, 64])
@pytest.mark.parametrize("pattern", ["ascending", "periodic", "barely enough ties"])
def test_top_k_on_rows_that_defeat_its_guess_of_the_leaders(pattern, k):
    x = torch.linspace(-3, 3, 3000)
    if pattern == "periodic":  # All the large scores fall into a few of the groups.
        x = x + 10 * (torch.arange(3000) % 256 == 0) + 5 * (torch.arange(3000) % 16 == 1)
    if pattern == "barely enough ties":  # Where the crowd's series falls most slowly.
        x = torch.zeros(2 * k + 1)
    assert not failures(checks_on(topk.log_esp, {"x": x[None]}, {"k": k}, variant="fused"))


def test_a_kernel_that_cannot_apply_says_why():
    with pytest.raises(ValueError, match="k up to 64"):
        impl.log_esp(SCORES, 65, backend="fused")
    with pytest.raises(ValueError, match="no gradient"):
        impl.fisher_vector_product(SCORES, SCORES[0].clone().requires_grad_(), backend="fused")
    with pytest.raises(ValueError, match=r"torch\.func"):
        torch.func.grad(lambda x: DIFFERENTIABLE["entropy"](x, backend="fused"))(SCORES)


def test_two_threads_give_the_same_bits_every_time():
    def everything():
        rows = [gradient(function, SCORES, backend="fused") for function in DIFFERENTIABLE.values()]
        return rows + [choose(SCORES) for choose in CHOICES.values()]

    alone, solved = everything(), impl.conjugate_gradient(SCORES, SCORES[0])
    torch.set_num_threads(2)
    assert all(map(torch.equal, alone, everything()))
    shared = [impl.conjugate_gradient(SCORES, SCORES[0]) for _ in range(2)]
    assert torch.equal(*shared)
    torch.testing.assert_close(shared[0], solved, atol=1e-6, rtol=0)
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_buffer_of_the_inputs_size_beside_the_gradient(dtype):
    x = SCORES.to(dtype)
    for function in DIFFERENTIABLE.values():
        assert peak(lambda f=function: gradient(f, x)) < 1.1 * x.nbytes
    for choose in CHOICES.values():
        assert peak(lambda f=choose: f(x)) < 0.05 * x.nbytes
    samples = randn(2, 5000, 1000, dtype=dtype)
    assert peak(lambda: impl.sever(*samples, rounds=1)) < 0.05 * samples.nbytes


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("size", [16_384, 16_385, 16_416, 16_417, 140_003])
def test_rmsprop_updates_each_weight_of_a_long_tensor_once(size, threads):
    torch.set_num_threads(threads)
    results = []
    for backend in ("fused", "portable"):
        with_margin = randn(size + 32)
        param = with_margin[16:-16].requires_grad_()
        param.grad = randn(size, seed=1)
        impl.FusedRMSprop([param], backend=backend).step()
        results.append(with_margin)
    torch.testing.assert_close(*results)


def test_large_models_weights_are_written_past_the_cache_correctly():
    results = []
    for backend in ("fused", "portable"):
        whole = randn(5_000_003)
        params = [whole[:4_500_001].requires_grad_(), whole[4_500_001:].requires_grad_()]
        for param in params:
            param.grad = param.detach().flip(0)
        impl.GRDA(params, c=10, backend=backend).step()
        results.append(whole)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_compiled_model_keeps_the_kernel_in_one_graph(name):
    def model(x):
        return DIFFERENTIABLE[name](2 * x, backend="fused")

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert torch.equal(gradient(compiled, SCORES), gradient(model, SCORES))


def test_the_other_kernels_work_under_torch_compile():
    def model(x):
        torch.manual_seed(0)
        distribution = impl.CategoricalPd(x + 1, backend="fused")
        choices = distribution.mode(), distribution.sample(), distribution.noise_mode()
        solved = impl.conjugate_gradient(x, x[0], backend="fused")
        return *choices, solved, *impl.sever(x, x + 1, backend="fused")

    assert all(map(torch.equal, torch.compile(model, backend="aot_eager")(SCORES), model(SCORES)))


def test_batched_and_forward_mode_derivatives_are_right():
    x = randn(2, 9, dtype=torch.float64).requires_grad_()
    checks = {"check_forward_ad": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(lambda x: impl.CategoricalPd(x).entropy(None), x, **checks)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_kernels_run_in_and_beside_forked_data_loader_workers():
    torch.set_num_threads(2)
    expected = CHOICES["mode"](SCORES)
    loader = torch.utils.data.DataLoader(
        [SCORES] * 2,
        collate_fn=lambda batch: (torch.set_num_threads(2), CHOICES["mode"](batch[0]))[1],
        num_workers=1,
        multiprocessing_context="fork",
        timeout=120,
    )
    for chosen in loader:
        assert torch.equal(chosen, expected)
        assert torch.equal(CHOICES["mode"](SCORES), expected)


def test_an_install_that_cannot_be_written_to_caches_elsewhere_or_not_at_all(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(
        ROOT / "impl/gradgauge_impl", tmp_path / "gradgauge_impl", ignore=ignore
    )
    (package / "kernels/__pycache__").touch()  # Unlike permissions, this stops root too.
    script = (
        "import torch, gradgauge_impl as impl; impl.CategoricalPd(torch.eye(3)).mode();"
        "print(len(impl.kernels.drawing.mode._serial.stats.cache_hits))"
    )

    def cache_hits(home):
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(home)}
        environment.pop("NUMBA_CACHE_DIR", None)
        return int(subprocess.check_output([sys.executable, "-c", script], env=environment))

    assert [cache_hits(tmp_path / "cache") for _ in range(2)] == [0, 1]
    assert cache_hits(package / "__init__.py") == 0


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_hook_on_the_scores_runs_once_when_a_graph_is_made(name):
    x = SCORES.clone().requires_grad_()
    hooked = x * 1
    hooked.register_hook(lambda grad: 2 * grad)
    (doubled,) = torch.autograd.grad(DIFFERENTIABLE[name](hooked), x, create_graph=True)
    torch.testing.assert_close(doubled, 2 * gradient(DIFFERENTIABLE[name], SCORES))


def test_autocast_changes_nothing(backend):
    def everything():
        products = impl.fisher_vector_product, impl.conjugate_gradient
        solved = [function(SCORES, SCORES[0], backend=backend) for function in products]
        rows = [function(SCORES, backend=backend) for function in DIFFERENTIABLE.values()]
        return [*solved, *rows, *impl.sever(SCORES + 1, SCORES, backend=backend)]

    with torch.autocast("cpu"):
        inside = everything()
    assert all(map(torch.equal, inside, everything()))


def test_options_may_be_tensors_but_get_no_gradient():
    with pytest.raises(ValueError, match=r"^alpha is an option"):
        impl.smooth_topk_loss(SCORES, LABELS, alpha=torch.ones((), requires_grad=True))
    weight = torch.ones(2, requires_grad=True)
    weight.grad, optimizer = torch.ones(2), impl.GRDA([weight], c=torch.tensor(0.005))
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert type(optimizer.state[weight]["threshold"]) is float
