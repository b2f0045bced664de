"""Compiled code, kernels that the dispatcher never sees, late layers, long runs and ranks."""

import runpy
import sys

import pytest
import torch
from studies.diff.changes import _UnseenAdamW
from torch import nn
from torch.nn import functional

import gradgauge as library
from gradgauge.reports.audit import doubt
from gradgauge.training.sampling import Sampler
from gradgauge_impl import FusedRMSprop
from support import FIXTURES, run_module

SCRIPT = FIXTURES / "training.py"


def network():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 16))


def train(model, optimizer=None, steps=2, autocast=False):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            model(torch.randn(64, 16)).float().square().mean().backward()
        optimizer.step()
    return [x.detach().clone() for x in model.parameters()]


@pytest.mark.parametrize(
    ("change", "culprit", "words"),
    [
        ("nan_data", "loss", "came with a batch"),
        ("nan_checkpoint", "weight", "Model.blocks.1.up.weight"),
        ("float32_only_function", "Float32Only", "a gain of -1"),
        ("miscompiled", "torch.compile", "in Model.blocks.1"),
    ],
)
def test_a_broken_script_is_named(monkeypatch, tmp_path, capsys, change, culprit, words):
    monkeypatch.setattr(sys, "argv", ["training.py", change])
    with library.audit(tmp_path, steps=2) as found:
        runpy.run_path(str(SCRIPT))
    assert found.failures == [culprit]
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("backend", "autocast"), [("inductor", False), ("aot_eager", True)])
def test_right_compiled_code_passes_and_keeps_its_bits(audited, backend, autocast):
    def run():
        torch.manual_seed(0)
        return train(torch.compile(network(), backend=backend, fullgraph=True), autocast=autocast)

    plain = run()
    with audited() as found:
        assert all(map(torch.equal, run(), plain))
    assert found.failures == []
    assert {(r.status, r.site["module"]) for r in found.of("torch.compile")} == {
        ("ok", "Sequential")
    }


def test_a_compiled_backward_pass_that_is_wrong(audited):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def wrong(graph, _):
        return make_boxed_func(lambda *x: [y if y is None else 1.001 * y for y in graph(*x)])

    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=wrong)
    with audited(first=2, last=2) as found:
        train(torch.compile(network(), backend=backend))
    assert found.failures == ["torch.compile"]
    assert "gradient of Sequential" in found.results[0].reason


def test_a_region_that_cannot_be_checked_is_no_pass(audited):
    with audited() as found:
        noisy = torch.compile(lambda x: x * torch.rand_like(x), backend="aot_eager")
        noisy(torch.ones(8, requires_grad=True).exp()).sum().backward()
    assert "--known torch.compile" in doubt(found.runs[-1].environment["audit"], of_a_script=False)


class Hasty(_UnseenAdamW):
    def step(self):
        self.param_groups[0]["lr"] *= 1.01
        super().step()
        self.param_groups[0]["lr"] /= 1.01


class Opaque(torch.optim.Optimizer):
    """It is no form of any of torch's, and rounds its update to `dtype`."""

    dtype = "float32"

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def step(self):
        for x in self.param_groups[0]["params"]:
            update = self.param_groups[0]["lr"] * x.grad.numpy()
            x.detach().numpy()[:] -= update.astype(self.dtype) if x.itemsize == 4 else update


@pytest.mark.parametrize(
    ("kind", "status"),
    [
        (_UnseenAdamW, "ok"),
        (Hasty, "failed"),
        (Opaque, "ok"),
        (type("Coarse", (Opaque,), {"dtype": "float16"}), "failed"),
        (FusedRMSprop, "ok"),
    ],
)
def test_an_optimizer_whose_kernels_are_unseen(audited, kind, status):
    model = network()
    with audited() as found:
        train(model, kind(model.parameters()), steps=3)
    assert [result.status for result in found.of(kind.__name__)] == [status]
    assert found.failures == [kind.__name__] * (status == "failed")


@pytest.mark.parametrize("steps", [1, 3])
def test_every_layer_is_replayed_once(steps):
    sampler, replayed = Sampler(steps), []
    for _ in range(steps):
        replayed += [n for n in range(12) if sampler.wants("mm", 1 << 22)]
        sampler.next_step()
    assert set(replayed) == set(range(12))
    assert len(replayed) <= 12 + steps


def test_the_replays_of_a_huge_model_reach_its_last_layers():
    sampler = Sampler(3)
    replayed = [n for n in range(100) if sampler.wants("mm", 1 << 26)]
    assert (len(replayed) < 10, max(replayed) > 60) == (True, True)


def test_a_fault_in_the_last_layer_only(audited, monkeypatch):
    monkeypatch.setattr("gradgauge.training.ledger.Ledger.save_failures", lambda *_: [])
    model = nn.Sequential(*(nn.Softsign() for _ in range(8)))
    weight = nn.Parameter(torch.ones(()))

    def absolute(x):
        late = x.dtype == torch.float32 and x.numel() > 1 and x.max() < 0.15
        return x * x.sign() * (1.01 if late else 1)

    with torch.library._scoped_library("aten", "IMPL") as own, audited() as found:
        own.impl("abs", absolute, "CPU", allow_override=True)
        optimizer = torch.optim.SGD([weight])
        for _ in range(3):
            (weight * model(torch.randn(1 << 20)).mean()).backward()
            optimizer.step()
    assert [r.site["module"] for r in found.results if r.fails_the_run] == ["Sequential.7"]


def long_run(fault, scaler=None, steps=30):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 8))
    optimizer, scaler = (
        torch.optim.SGD(model.parameters()),
        scaler or torch.amp.GradScaler("cpu", enabled=False),
    )
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        for part in range(2):
            with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
                y = model(torch.randn(4, 8)).float()
            bad = (step, part) == (20, 0)
            loss = functional.softplus(y).sub(9 * (bad and fault == "log")).log().mean()
            loss = loss + (y * (not (bad and fault == "sqrt"))).square().sum().sqrt()
            penalty = (model[0].weight * (not (bad and fault == "penalty"))).abs().sum()
            scaler.scale(loss + penalty.sqrt() / 100).backward()
        if step == 20 and fault == "clipping":
            model[0].weight.grad /= 0
        scaler.step(optimizer)
        scaler.update()
    return model.state_dict()


@pytest.mark.parametrize(
    ("fault", "culprit", "phase"),
    [
        ("log", "aten.log", "forward"),
        ("sqrt", "aten.mul", "backward"),
        ("penalty", "aten.mul", "backward"),
    ],
)
def test_the_first_bad_step_of_a_long_run_is_repeated(audited, fault, culprit, phase):
    plain = long_run(fault, steps=20), torch.rand(1)
    torch.manual_seed(0)
    with audited(until_nan=True) as found:
        watched = long_run(fault, steps=20), torch.rand(1)
    torch.testing.assert_close(watched, plain, rtol=0, atol=0, equal_nan=True)
    assert found.failures == [culprit]
    assert (found.results[0].site["step"], found.results[0].site["phase"]) == (20, phase)


def test_a_loss_that_is_built_in_place_is_repeated_and_a_running_total_is_left_alone(audited):
    model, seen = nn.Linear(4, 4), torch.zeros(())
    optimizer = torch.optim.SGD(model.parameters())
    with audited(until_nan=True) as found:
        for step in range(1, 4):
            y, parts, loss = model(torch.randn(2, 4)), torch.zeros(2), torch.zeros(())
            parts[0] = (y * (step != 3)).square().sum()
            parts[1] = model.bias.abs().sum()
            loss += parts.sqrt().sum()
            seen += torch.ones_like(loss)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert (found.failures, found.results[0].site["step"]) == (["aten.mul"], 3)
    assert seen == 3


def test_a_nan_that_does_not_come_again_is_not_blamed_on_a_kernel(tmp_path, capsys):
    with library.audit(tmp_path, until_nan=True) as found:
        long_run("clipping", steps=20)
    assert found.failures == ["gradient"]
    assert "--steps 20-20 audits all of that step" in " ".join(capsys.readouterr().err.split())


def test_a_long_run_that_stays_finite_passes_despite_gradscalers_overflows(tmp_path, capsys):
    scaler = torch.amp.GradScaler("cpu", 2.0**20)
    with library.audit(tmp_path, until_nan=True) as found:
        long_run("", scaler)
    assert (found.passed, scaler.get_scale() < 2**20) == (True, True), found.doubt
    assert "the losses and the gradients were finite" in capsys.readouterr().err


def test_wrappers_have_no_place_in_a_name(audited):
    with audited() as found:
        train(nn.DataParallel(nn.Sequential(nn.DataParallel(network()))), steps=1)
    modules = {result.site["module"] for result in found.results}
    assert {"Sequential.0.3", "Sequential.0.3.weight"} <= modules
    assert not any("module" in name for name in modules)


def test_a_block_that_ends_before_the_watched_steps(tmp_path):
    with library.audit(tmp_path, steps="5-6") as found:
        train(network())
    assert found.doubt == "the block ended after step 2, before the first step to watch"


RANKS = """
import torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4)))
optimizer = torch.optim.SGD(model.parameters())
while True:
    (model(torch.ones(2, 4)).exp() - 99 * torch.distributed.get_rank()).log().sum().backward()
    optimizer.step()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Gloo")
def test_several_ranks_give_one_report(tmp_path):
    (tmp_path / "train.py").write_text(RANKS)
    launch = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--no-python"
    command = sys.executable, "-m", "gradgauge", "audit", "--stop", "--steps=1", "train.py"
    done = run_module("torch.distributed.run", *launch, *command, cwd=tmp_path)
    assert (done.returncode, done.stdout.count("Report:")) == (1, 1), done.stdout + done.stderr
    assert ("on rank 1, at train.py:7" in done.stdout, "--stop has ended" in done.stderr) == (
        True,
        True,
    )
    first = library.load(tmp_path / "reports/audit/results.json").iloc[0]
    assert (first.routine, first["rank"]) == ("aten.log", 1)
