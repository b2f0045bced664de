"""A loss, gradient or weight that is not finite fails wherever it came from, and nothing else."""

import math
import threading

import numpy as np
import pytest
import torch
from torch import nn

import gradgauge
from gradgauge_impl import FusedRMSprop


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


def train(model, optimizer=None, steps=3, loss=lambda y: y.square().mean(), batch=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model(torch.randn(6, 4) if batch is None else batch)).backward()
        optimizer.step()


def spoiled(*shape, value=math.nan):
    """NumPy writes the value, so that the audit does not see it being made."""
    values = np.ones(shape, np.float32)
    values.flat[1] = value
    return torch.from_numpy(values)


def with_unused_row(value):
    model = nn.Embedding(5, 3)
    model.weight.detach().numpy()[4, 0] = value
    return model


def checkpoint():
    model = net()
    model.load_state_dict(model.state_dict() | {"2.bias": spoiled(3)})
    train(model)


def optimizer_checkpoint():
    model = net()
    train(model, optimizer := torch.optim.Adam(model.parameters()), 1)
    optimizer.state[model[0].bias]["exp_avg"] = spoiled(8)
    train(model, optimizer, 1)


def unseen_optimizer():
    model = nn.Embedding(5, 3)
    train(model, FusedRMSprop(model.parameters(), eps=0), 1, batch=torch.arange(2))


def unseen_gradient():
    model = net()
    model[0].bias.register_hook(lambda _: spoiled(8))
    model(torch.randn(4)).sum().backward()


def skipped_batch():
    loss = net()(spoiled(6, 4)).square().mean()
    assert not loss.isfinite()


def evaluation():
    with torch.no_grad():
        nn.functional.cross_entropy(net()(spoiled(2, 4)), torch.arange(2))


def behind_a_mask():
    mask, batch = torch.zeros(3), spoiled(3)
    mask[2] = -math.inf
    (net()(torch.randn(4)) + mask).sub(batch).softmax(0)[0].backward()


def scaled(model, optimizer, scale, steps=12, batch=None, careless=False):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(6, 4) if batch is None else batch).float().sum() + 100
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step() if careless else scaler.step(optimizer)
        scaler.update()


def with_scaler(scale=2.0**18, fused=False, model=None, **how):
    model = model or net()
    scaled(model, torch.optim.AdamW(model.parameters(), fused=fused), scale, **how)


def infinite_gradient():
    x = torch.zeros(3, requires_grad=True)
    torch.autograd.grad(x.sqrt().sum(), x)


# For each: what fails, and words of its origin.
BROKEN = {
    "batch": (lambda: train(net(), batch=spoiled(6, 4)), "loss", "input of aten.addmm"),
    "infinite target": (
        lambda: net()(torch.randn(4)).sub(spoiled(3, value=math.inf)).abs().sum().backward(),
        "loss",
        "input of aten.sub",
    ),
    "log of zero": (
        lambda: torch.zeros(2, requires_grad=True).log().sum().backward(),
        "loss",
        "from aten.log",
    ),
    "behind a mask": (behind_a_mask, "loss", "input of aten.sub"),
    "skipped batch": (skipped_batch, "loss", "batch"),
    "evaluation": (evaluation, "loss", "batch"),
    "checkpoint": (checkpoint, "weight", "input of aten.copy_"),
    "unused weight": (
        lambda: train(with_unused_row(math.inf), batch=torch.arange(2)),
        "weight",
        "checkpoint",
    ),
    "optimizer's state": (optimizer_checkpoint, "weight", "input of aten.lerp_"),
    "unseen optimizer": (unseen_optimizer, "weight", "step of FusedRMSprop"),
    "unseen gradient": (unseen_gradient, "gradient", "cannot see"),
    "infinite gradient": (infinite_gradient, "gradient", "from aten.div"),
    "batch under GradScaler": (lambda: with_scaler(batch=spoiled(6, 4)), "loss", "batch"),
    "step that is not skipped": (lambda: with_scaler(careless=True), "gradient", "from aten."),
}


@pytest.mark.parametrize("name", BROKEN)
def test_it_fails_and_says_where_it_came_in(audited, name):
    run, what, words = BROKEN[name]
    with audited() as found:
        run()
    assert found.failures == [what]
    assert words in found.results[0].decisive_check.remark


def test_a_weight_from_before_the_watched_steps_is_named_in_the_report(tmp_path, capsys):
    model = net()
    optimizer = torch.optim.SGD(model.parameters())
    with gradgauge.audit(tmp_path, steps="3-4") as found:
        train(model, optimizer, 1, batch=spoiled(6, 4))
        train(model, optimizer)
    assert found.failures == ["weight"]
    assert "before step 3" in (tmp_path / "index.html").read_text()
    assert "in Sequential.0.weight" in capsys.readouterr().err


def masked_class():
    model = net()
    model[2].bias.data[2] = -math.inf
    train(model, loss=lambda y: nn.functional.cross_entropy(y, torch.arange(6) % 2))


def missing_labels():
    labels = spoiled(6, 3)
    train(net(), loss=lambda y: (y - labels)[~labels.isnan()].square().mean())
    assert labels.mean().isnan()


def unseen_overflow():
    model, overflows = net(), iter([True])
    model[0].bias.register_hook(lambda g: spoiled(8) if next(overflows, False) else g)
    with_scaler(1.0, model=model)


RIGHT = {
    "GradScaler": with_scaler,
    "GradScaler and a fused optimizer": lambda: with_scaler(fused=True),
    "a scaled loss that overflows": lambda: with_scaler(2.0**125, steps=2),
    "an overflow in an unseen kernel": unseen_overflow,
    "a mask in a weight": masked_class,
    "missing labels": missing_labels,
    "a lazy module": lambda: train(nn.LazyLinear(3)),
    "sparse gradients": lambda: train(
        model := nn.Embedding(5, 3, sparse=True),
        torch.optim.SparseAdam(model.parameters()),
        batch=torch.arange(2),
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_training_passes(audited, name):
    with audited() as found:
        RIGHT[name]()
    assert not found.failures


def test_training_on_another_thread_is_no_pass(tmp_path):
    with gradgauge.audit(tmp_path) as found:
        thread = threading.Thread(target=train, args=(net(),))
        torch.ones(3).exp()
        thread.start()
        thread.join()
    assert "another Python thread" in found.doubt
