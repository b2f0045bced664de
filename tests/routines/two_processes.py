"""Run as each of two local processes by test_distributed.py. It prints what has passed."""

import copy
import sys
from datetime import timedelta
from functools import partial
from itertools import product

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor

from gradgauge_impl import GRDA, FusedRMSprop

OPTIMIZERS = {
    "rmsprop": partial(FusedRMSprop, lr=1e-3),
    "rmsprop_all": partial(FusedRMSprop, lr=1e-3, centered=True, momentum=0.5, master_weights=True),
    "grda": partial(GRDA, lr=0.05, c=0.5, init_noise=0.01),
}


def build(dtype=torch.float32, seed=0, sharded=False):
    torch.manual_seed(seed)
    # Five rows split unevenly, and one row leaves a process with nothing.
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).to(dtype)
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,))) if sharded else model


def train(model, optimizer, steps):
    for step in steps:
        x = torch.randn(3, 4, generator=torch.Generator().manual_seed(step))
        model(x.to(next(model.parameters()).dtype)).square().sum().backward()
        if isinstance(optimizer, FusedRMSprop):
            optimizer.clip_grad_norm_(1e9)
        optimizer.step()
        optimizer.zero_grad()


def weights(model):
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def sharding_changes_nothing(make, _folder):
    for dtype, backend in product((torch.float32, torch.bfloat16), ("auto", "portable", "fused")):
        models = build(dtype, sharded=True), build(dtype)
        noisy = make.func is GRDA
        generators = [
            {"generator": torch.Generator().manual_seed(1)} if noisy else {} for _ in models
        ]
        sharded, plain = (
            make(m.parameters(), backend=backend, **g)
            for m, g in zip(models, generators, strict=True)
        )

        def follow(*_, models=models, plain=plain):
            # With the same gradients, since torch 2.7 does not average them on a CPU.
            for theirs, own in zip(*(model.parameters() for model in models), strict=True):
                own.grad = theirs.grad.full_tensor()
            plain.step()

        sharded.register_step_pre_hook(follow)
        train(models[0], sharded, range(4))
        torch.testing.assert_close(*map(weights, models))
        assert not noisy or sharded.sparsity() == plain.sparsity() > 0


def a_partial_gradient_is_summed(make, _folder):
    mesh, plain = init_device_mesh("cpu", (2,)), nn.Parameter(torch.ones(3))
    spread = nn.Parameter(distribute_tensor(torch.ones(3), mesh, [Replicate()]))
    plain.grad = torch.full((3,), -1.0)
    spread.grad = DTensor.from_local(torch.full((3,), 1.0 - 3 * dist.get_rank()), mesh, [Partial()])
    for param in (plain, spread):
        make([param], **({"init_noise": 0} if make.func is GRDA else {})).step()
    assert torch.equal(spread.to_local(), plain)


def replicas_stay_equal(make, _folder):
    # In older versions FSDP2 cannot replicate on a CPU.
    for sharded in (False, True) if torch.__version__ >= "2.13" else (False,):
        model = build(seed=dist.get_rank())
        if sharded:
            mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
            model = fully_shard(build(), mesh=mesh)
            torch.manual_seed(dist.get_rank())
        else:
            model = nn.parallel.DistributedDataParallel(model)
        train(model, make(model.parameters()), range(3))
        both = [None, None]
        dist.all_gather_object(both, [w.detach() for w in weights(model)])
        assert all(map(torch.equal, *both))


def a_checkpoint_resumes_exactly(make, folder):
    for taken, dtype, sharded in product((0, 3), (torch.float32, torch.bfloat16), (False, True)):
        place, ends = f"{folder}/{taken}-{dtype}-{sharded}", []
        for role in ("undisturbed", "saves", "loads"):
            model = build(dtype, seed=int(role == "loads"), sharded=sharded)
            torch.manual_seed(0)
            optimizer = make(model.parameters())
            train(model, optimizer, range(0 if role == "loads" else taken))
            if role != "undisturbed":
                state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
                (dcp.save if role == "saves" else dcp.load)(state, checkpoint_id=place)
            if role == "loads":
                set_state_dict(
                    model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
                )
            train(model, optimizer, range(3, 6))
            ends.append(weights(model))
        torch.testing.assert_close(ends[1:], [ends[0]] * 2, rtol=0, atol=0)


def weights_loaded_after_the_hidden_step_are_kept(make, _folder):
    model, pretrained = build(), build(seed=1)
    optimizer = make(model.parameters())
    get_state_dict(model, optimizer)
    model.load_state_dict(copy.deepcopy(pretrained.state_dict()))
    train(model, optimizer, range(2))
    train(pretrained, make(pretrained.parameters()), range(2))
    assert all(map(torch.equal, weights(model), weights(pretrained)))


CHECKS = [
    sharding_changes_nothing,
    a_partial_gradient_is_summed,
    replicas_stay_equal,
    a_checkpoint_resumes_exactly,
    weights_loaded_after_the_hidden_step_are_kept,
]

if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=3)
    )
    for check, (name, make) in product(CHECKS, OPTIMIZERS.items()):
        check(make, f"{folder}/{name}")
        print(check.__name__, name, flush=True)
    dist.barrier()
    dist.destroy_process_group()
