"""What every optimizer of ours must do, in both forms."""

import copy
import inspect
import io
import multiprocessing
from functools import partial

import pytest
import torch
from benchmarks.grda import grda
from benchmarks.rmsprop import rmsprop
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gradgauge.devices import open_device
from gradgauge.metrics.memory import peak_bytes
from gradgauge_impl import GRDA, FusedRMSprop
from gradgauge_impl.optim import chunks
from gradgauge_impl.optim.batch import Batch
from support import BACKENDS, DTYPES, checks_on, failures, randn

RECIPES = {
    "rmsprop": (FusedRMSprop, rmsprop, {"lr": 0.01}),
    "rmsprop_all": (
        FusedRMSprop,
        rmsprop,
        {
            "lr": 0.01,
            "centered": True,
            "momentum": 0.5,
            "weight_decay": 0.1,
            "master_weights": True,
        },
    ),
    "grda": (GRDA, grda, {"lr": 0.1, "c": 0.1}),
}


@pytest.fixture(params=RECIPES)
def recipe(request):
    return RECIPES[request.param]


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def ours(recipe, backend):
    return partial(recipe[0], **recipe[2], backend=backend)


@pytest.fixture
def oracle(recipe):
    return partial(
        recipe[1].oracle,
        **recipe[2] | ({"master_weights": False} if "centered" in recipe[2] else {}),
    )


def parameter(*shape, seed=0, dtype=torch.float64):
    return nn.Parameter(randn(*shape, seed=seed, dtype=dtype))


def train(optimizer, steps=range(3)):
    for step in steps:
        for param in (p for group in optimizer.param_groups for p in group["params"]):
            param.grad = randn(*param.shape, seed=100 + step, dtype=param.dtype)
        optimizer.step()


def replaced_gradient(make):
    param = parameter(7)
    train(make([param]))
    return [param]


def late_first_gradient(make):
    early, late = parameter(5), parameter(5, seed=1)
    optimizer = make([early, late])
    early.grad = randn(5, dtype=torch.float64)
    optimizer.step()
    train(optimizer)
    early.grad = None
    optimizer.step()
    return [early, late]


def added_group(make):
    first, second = parameter(5), parameter(3, seed=1)
    optimizer = make([first])
    train(optimizer)
    optimizer.add_param_group({"params": [second], "lr": 0.003})
    train(optimizer)
    return [first, second]


def replaced_data(make):
    param = parameter(4, 4)
    optimizer = make([param])
    train(optimizer)
    param.data = randn(4, 4, seed=5, dtype=torch.float64)
    train(optimizer)
    param.data = param.data.T  # The same address, in another order.
    train(optimizer)
    return [param]


def cleared_and_moved_state(make):
    param = parameter(6)
    optimizer = make([param])
    train(optimizer)
    optimizer.state.clear()
    train(optimizer)
    for value in optimizer.state[param].values():
        if torch.is_tensor(value):
            value.data = value.data * 2
    train(optimizer)
    return [param]


def odd_layouts(make):
    params = [
        nn.Parameter(randn(2, 3, 4, 5, dtype=torch.float64).to(memory_format=torch.channels_last)),
        nn.Parameter(randn(6, 8, dtype=torch.float64)[::2, 1::3]),
        parameter(0, 3),
        parameter(),
        parameter(1),
    ]
    optimizer = make(params)
    train(optimizer)
    params[0].grad = torch.ones((), dtype=torch.float64).expand(2, 3, 4, 5)
    optimizer.step()
    return params


def meddled_state_of_small_tensors(make):
    params = [parameter(3, 3, seed=n) for n in range(4)] + [parameter(5)]
    optimizer = make(params)
    train(optimizer)
    held = [[x for x in optimizer.state[p].values() if torch.is_tensor(x)] for p in params]
    aliases = [x.data for own in held for x in own]  # noqa: F841
    for x in held[0]:
        x.data = x.data * 2
    train(optimizer)
    state = optimizer.state[params[1]]
    state |= {name: x.T for name, x in state.items() if torch.is_tensor(x)}
    train(optimizer)
    params[2].grad = None
    optimizer.step()
    train(optimizer)
    params[3].data = randn(3, 3, seed=9, dtype=torch.float64)
    del optimizer.state[params[4]]
    train(optimizer)
    return params


def shared_memory(make):
    first, second = parameter(9), parameter(9, seed=1)
    optimizer = make([first, second])
    train(optimizer)
    second.data = first.data
    train(optimizer)
    return [first]


def tied_model_with_scheduler_and_closure(make):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 4, bias=False))
    model[0].weight = model[2].weight = parameter(4, 4)
    optimizer = make(list(model.parameters()))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for _ in range(6):
        model.zero_grad()
        model(randn(3, 4, dtype=torch.float64)).square().sum().backward()
        optimizer.step()
        scheduler.step()
    return list(model.parameters())


def scaled_gradients_with_an_overflow(make):
    param = parameter(5)
    optimizer, scaler = make([param]), torch.amp.GradScaler("cpu")
    for factor in (1.0, torch.inf, 2.0):
        optimizer.zero_grad()
        scaler.scale((factor * param.sin()).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    return [param]


@pytest.mark.parametrize(
    "scenario",
    [
        replaced_gradient,
        late_first_gradient,
        added_group,
        replaced_data,
        cleared_and_moved_state,
        odd_layouts,
        meddled_state_of_small_tensors,
        shared_memory,
        tied_model_with_scheduler_and_closure,
        scaled_gradients_with_an_overflow,
    ],
)
def test_agrees_with_the_oracle(ours, oracle, scenario):
    torch.testing.assert_close(scenario(ours), scenario(oracle), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", DTYPES)
def test_is_within_its_bound(recipe, backend, dtype):
    inputs = {
        "weights": [0.02 * randn(1001), randn(3, 5, seed=1)],
        "grads": [0.01 * randn(1001, seed=2), randn(3, 5, seed=3)],
    }
    assert not failures(checks_on(recipe[1], inputs, recipe[2], dtype, backend))


@pytest.mark.parametrize("dtype", DTYPES)
def test_saving_and_resuming_is_bit_exact(ours, dtype):
    param = parameter(300, dtype=dtype)
    optimizer = ours([param])
    train(optimizer, range(20))
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    twin = nn.Parameter(param.detach().clone())
    resumed = ours([twin], lr=123.0)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    copied = copy.deepcopy(optimizer)
    for each in (optimizer, resumed, copied):
        train(each, range(20, 40))
    assert torch.equal(param, twin)
    assert torch.equal(param, copied.param_groups[0]["params"][0])
    assert copied.backend == optimizer.backend
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    assert {v.dtype for v in resumed.state[twin].values() if torch.is_tensor(v)} == {wide}


def test_loading_over_a_used_optimizer_replaces_its_state(ours):
    param = parameter(10)
    optimizer = ours([param])
    train(optimizer)
    saved, weights = copy.deepcopy(optimizer.state_dict()), param.detach().clone()
    outcomes = []
    for _ in range(2):
        train(optimizer)
        outcomes.append(param.detach().clone())
        optimizer.load_state_dict(saved)
        param.data.copy_(weights)
    assert torch.equal(*outcomes)


def test_a_foreign_state_is_refused_and_nothing_is_lost(ours):
    param = parameter(4)
    optimizer, adam, other = ours([param]), torch.optim.Adam([parameter(4)]), ours([parameter(5)])
    for each in (optimizer, adam, other):
        train(each)
    with pytest.raises(ValueError, match="another kind of optimizer"):
        optimizer.load_state_dict(adam.state_dict())
    with pytest.raises(ValueError, match="has shape"):
        optimizer.load_state_dict(other.state_dict())
    assert optimizer.state[param]["step"] == 3


def test_closure_runs_with_gradients_and_its_loss_is_returned(ours):
    param = parameter(3)

    def closure():
        loss = param.sum()
        loss.backward()
        return loss

    before = param.detach().clone()
    assert ours([param]).step(closure) == before.sum()
    assert not torch.equal(param, before)


def test_autograd_is_told_of_the_write(ours):
    param = parameter(3)
    loss = param.square().sum()
    train(ours([param]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_and_the_global_generator_are_left_alone(ours):
    param = parameter(50)
    param.grad = randn(50, dtype=torch.float64)
    random_state = torch.get_rng_state()
    ours([param]).step()
    assert torch.equal(param.grad, randn(50, dtype=torch.float64))
    assert torch.equal(random_state, torch.get_rng_state())


def test_a_resized_parameter_is_refused_before_any_write(ours):
    intact, resized = parameter(4), parameter(4)
    optimizer = ours([{"params": [intact]}, {"params": [resized]}])
    train(optimizer)
    resized.data, before = torch.zeros(4000, dtype=torch.float64), intact.detach().clone()
    with pytest.raises(ValueError, match="shape"):
        train(optimizer)
    assert torch.equal(intact, before)


def test_sparse_gradients_are_refused(ours):
    param = parameter(4)
    optimizer = ours([param])
    train(optimizer)
    param.grad = param.grad.to_sparse()
    with pytest.raises(ValueError, match="sparse"):
        optimizer.step()


@pytest.mark.parametrize("lr", [-1.0, float("nan"), "0.1"])
def test_a_bad_option_is_named(ours, lr):
    with pytest.raises(ValueError, match="lr"):
        ours([parameter(1)], lr=lr)
    with pytest.raises(ValueError, match="lr"):
        ours([{"params": [parameter(1)], "lr": lr}])


def test_the_kernel_is_the_default_and_is_never_silently_dropped(recipe, monkeypatch):
    monkeypatch.setattr(Batch, "chunks", None)
    train(recipe[0]([parameter(3)], **recipe[2]))
    elsewhere = torch.zeros(3, device="meta", requires_grad=True)
    elsewhere.grad = torch.zeros_like(elsewhere)
    with pytest.raises(ValueError, match="kernels run on the CPU"):
        recipe[0]([elsewhere], backend="fused").step()
    with pytest.raises(ValueError, match="backend"):
        recipe[0]([elsewhere], backend="fast")


def test_threads_do_not_change_a_bit(recipe):
    outcomes = []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        params = [parameter(size, dtype=torch.float32) for size in (7, 150_001, 0, 90_000)]
        train(recipe[0](params, **recipe[2], backend="fused"))
        outcomes.append(torch.cat(params))
        assert torch.get_num_threads() == threads
    assert torch.equal(outcomes[0], outcomes[1])
    assert torch.equal(outcomes[0], outcomes[2])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_kernel_rounds_every_half_value_as_torch_does(dtype):
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    outcomes = []
    for backend in BACKENDS:
        param = nn.Parameter(every_value.clone())
        param.grad = every_value.roll(1000)
        GRDA([param], lr=0.5, backend=backend).step()
        outcomes.append(param)
    torch.testing.assert_close(*outcomes, rtol=0, atol=0, equal_nan=True)


def test_works_under_distributed_data_parallel(ours, oracle, tmp_path):
    def fit(make, wrap):
        model = nn.Linear(4, 2, bias=False)
        model.weight = parameter(2, 4)
        wrapped, optimizer = wrap(model), make([model.weight])
        for _ in range(4):  # DDP moves the gradients into new buckets after its first step.
            optimizer.zero_grad(set_to_none=False)
            wrapped(randn(3, 4, dtype=torch.float64)).square().sum().backward()
            optimizer.step()
        return model.weight

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrap = partial(nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True)
        torch.testing.assert_close(fit(ours, wrap), fit(oracle, lambda model: model))
    finally:
        torch.distributed.destroy_process_group()


def test_the_kernel_survives_a_fork_after_threads():
    torch.set_num_threads(2)
    param = parameter(300_000, dtype=torch.float32)
    optimizer = FusedRMSprop([param])
    train(optimizer)
    child = multiprocessing.get_context("fork").Process(target=optimizer.step)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_rmsprop_takes_the_arguments_of_torchs_in_their_order():
    theirs = list(inspect.signature(torch.optim.RMSprop).parameters)
    assert list(inspect.signature(FusedRMSprop).parameters)[: len(theirs)] == theirs
    train(
        FusedRMSprop([parameter(3)], **torch.optim.RMSprop([parameter(3)], foreach=True).defaults)
    )


@pytest.mark.parametrize("name", ["capturable", "differentiable"])
def test_rmsprop_refuses_by_name_what_it_cannot_do(name):
    with pytest.raises(ValueError, match=f"{name}=True"):
        FusedRMSprop([parameter(1)], **{name: True})
    with pytest.raises(ValueError, match=f"{name}=True"):
        FusedRMSprop([{"params": [parameter(1)], name: True}])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_chunks_bound_the_portable_steps_memory_and_change_nothing(recipe, dtype, monkeypatch):
    def run():
        shapes = [(3,), (2, 3, 1000), (7000,), (0, 4), (1, 50, 50), (), (300,)]
        params = [parameter(*shape, dtype=dtype) for shape in shapes]
        params.append(nn.Parameter(randn(90, 80, dtype=dtype).T))
        optimizer = recipe[0](params, **recipe[2], backend="portable")
        params[0].grad = torch.ones_like(params[0])
        optimizer.step()  # Its step count, and so its threshold, now differs from the others'.
        train(optimizer)
        return params, peak_bytes(optimizer.step, open_device("cpu"))

    whole, _ = run()
    monkeypatch.setattr(chunks, "_ELEMENTS_PER_THREAD", 512)
    chunked, peak = run()
    torch.testing.assert_close(chunked, whole)
    assert peak <= 5 * 4 * 512


@pytest.mark.parametrize("shape", [(16,), (4, 4)])
def test_a_portable_step_on_small_tensors_has_three_operations_over_lists(recipe, shape):
    class Lists(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += any(isinstance(x, list) and len(x) == 100 for x in args)
            return func(*args, **(kwargs or {}))

    params = [parameter(*shape, dtype=torch.bfloat16) for _ in range(100)]
    train(optimizer := recipe[0](params, **recipe[2], backend="portable"))
    with Lists() as seen:
        optimizer.step()
    assert seen.count == (2 if recipe[0] is GRDA else 3)


def test_packed_state_keeps_its_tensors_and_no_idle_one_holds_the_buffer(ours):
    params = [parameter(8, seed=n) for n in range(50)]
    train(optimizer := ours(params))
    idle, busy = (next(filter(torch.is_tensor, optimizer.state[p].values())) for p in params[:2])
    assert idle.untyped_storage().nbytes() == 50 * idle.nbytes
    params[0].grad, before = None, (idle.clone(), busy.clone())
    optimizer.step()
    assert idle.untyped_storage().nbytes() == idle.nbytes
    assert (torch.equal(idle, before[0]), torch.equal(busy, before[1])) == (True, False)


@pytest.mark.parametrize("victim", range(3))
def test_a_small_tensors_freed_storage_is_noticed(ours, victim):
    train(optimizer := ours(params := [parameter(8), parameter(8)]))
    state = next(filter(torch.is_tensor, optimizer.state[params[1]].values()))
    (params[1], params[1].grad, state)[victim].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed or shrunk"):
        optimizer.step()


@pytest.mark.parametrize("dtype", DTYPES)
def test_packing_changes_no_result_and_resumes(ours, dtype, monkeypatch):
    monkeypatch.setattr(chunks, "_ELEMENTS_PER_THREAD", 1024)  # For several runs in one pack.
    together, apart = ([parameter(n % 30 + 1, dtype=dtype) for n in range(150)] for _ in range(2))
    train(first := ours(together))
    (resumed := ours(together)).load_state_dict(first.state_dict())
    with torch.inference_mode():
        resumed.step()
    train(resumed)
    for param in apart:
        train(alone := ours([param]))
        alone.step()
        train(alone)
    torch.testing.assert_close(together, apart)
