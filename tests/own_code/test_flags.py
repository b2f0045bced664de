"""--optimizer, --function and --inputs, and the same from Python."""

import shlex

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

import gradgauge as package
from support import commit_all, randn

MINE = """
import math, torch

class MyAdam(torch.optim.Optimizer):
    corrects = True

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            first, second = group["betas"]
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                t = state["t"] = state.get("t", 0) + 1
                m = state["m"] = first * state.get("m", 0) + (1 - first) * p.grad
                v = state["v"] = second * state.get("v", 0) + (1 - second) * p.grad**2
                if self.corrects:
                    m, v = m / (1 - first**t), v / (1 - second**t)
                p -= group["lr"] * m / (v.sqrt() + group["eps"])

class Uncorrected(MyAdam):
    corrects = False

class Broken(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["rate"]

class WithoutTail(torch.optim.SGD):
    def step(self):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            done = self.reach(p.numel())
            p.data.view(-1)[:done].add_(p.grad.view(-1)[:done], alpha=-self.param_groups[0]["lr"])

    def reach(self, size):
        return size - size % 16 if size >= 64 else size

class OneChunk(WithoutTail):
    def reach(self, size):
        return 65_536

def gelu(x):
    return x * (1 + torch.erf(x / math.sqrt(2))) / 2

def gelu_with_a_wrong_gradient(x):
    return 1.001 * gelu(x) - 0.001 * gelu(x).detach()
"""
AGAINST_ADAM = ["--against=torch.optim:Adam", "--option", "lr=1e-3"]
SMALL = ["--quick", "--workload=1000x256"]


class Payload:
    def __reduce__(self):
        return open, ("payload-ran", "w")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    save_file({"x": randn(8, 50)}, tmp_path / "x.safetensors")
    return tmp_path


def test_a_right_adam_passes_and_one_without_bias_correction_fails(gradgauge, folder):
    assert (
        gradgauge("run", "--optimizer=mine:MyAdam", *AGAINST_ADAM, *SMALL, cwd=folder).status == 0
    )
    assert set(package.load(folder / "reports/latest").variant) == {"subject", "against"}
    both = ["--dtype=float32", "--dtype=bfloat16"]
    right = gradgauge("verify", "--optimizer=mine:MyAdam", *AGAINST_ADAM, *both, cwd=folder)
    assert right.status == 0, right.out
    wrong = gradgauge(
        "verify", "--optimizer=mine:Uncorrected", *AGAINST_ADAM, "--fail-fast", cwd=folder
    )
    assert wrong.status == 1
    (replay,) = (
        line.partition("replay: ")[2] for line in wrong.out.splitlines() if "replay: " in line
    )
    assert gradgauge(*shlex.split(replay)[1:], cwd=folder).status == 1


@pytest.mark.parametrize("name", ["WithoutTail", "OneChunk"])
def test_an_optimizer_that_leaves_part_of_a_tensor_fails(gradgauge, folder, name):
    flags = [f"--optimizer=mine:{name}", "--against=torch.optim:SGD", "--fail-fast"]
    finished = gradgauge("verify", *flags, "--workload=ordinary,ordinary_wide", cwd=folder)
    assert (finished.status, "ordinary_wide" in finished.out) == (1, True)


def test_without_a_trusted_class_the_report_says_what_it_checks(gradgauge, folder):
    finished = gradgauge(
        "verify", "--optimizer=mine:Uncorrected", "--workload=ordinary", cwd=folder
    )
    assert finished.status == 0
    assert "checks rounding alone" in finished.out
    assert "checks rounding alone" in (folder / "reports/verify/index.html").read_text()


def test_compare_needs_no_configuration(gradgauge, folder):
    commit_all(folder, "Right")
    (folder / "mine.py").write_text(MINE.replace("corrects = True", "corrects = False"))
    arguments = ["--optimizer=mine:MyAdam", *AGAINST_ADAM, "--workload=1000x256", "--budget=0"]
    finished = gradgauge("compare", "HEAD", *arguments, cwd=folder)
    assert (finished.status, "was ok, now failed" in finished.out) == (1, True)


@pytest.mark.parametrize(("name", "status"), [("gelu", 0), ("gelu_with_a_wrong_gradient", 1)])
def test_a_function_is_held_to_its_values_and_gradients(gradgauge, folder, name, status):
    flags = [
        f"--function=mine:{name}",
        "--against=torch.nn.functional:gelu",
        "--inputs=x.safetensors",
    ]
    finished = gradgauge("verify", *flags, cwd=folder)
    assert (finished.status, "\n  gradient of x: " in finished.out) == (status, bool(status))


def test_built_in_routines_take_captured_inputs(gradgauge, folder):
    np.savez(folder / "topk.npz", scores=randn(4, 9).numpy(), target=np.arange(4, dtype=">i4"))
    torch.save({"weights": {"a": randn(3)}, "grads": {"a": randn(3, seed=1)}}, folder / "step.pt")
    save_file(
        {"loss_grad": randn(50, 3), "grad_logp": randn(50, 3, seed=1)}, folder / "s.safetensors"
    )
    for flags in (
        ["--routine=topk_loss", "--inputs=topk.npz", "--option=k=2"],
        ["--routine=rmsprop", "--inputs=step.pt"],
        ["--routine=sever", "--inputs=s.safetensors"],
    ):
        finished = gradgauge("verify", "--variant=portable", *flags, cwd=folder)
        assert (finished.status, "Subjects: 1 ok." in finished.out) == (0, True), finished.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer mine:Broken", "a step raises KeyError: 'rate' (at mine.py:"),
        ("--optimizer mine:MyAdam --option rate=1", "unexpected keyword argument 'rate'"),
        ("--optimizer mine:Absent", "cannot import mine:Absent"),
        ("--optimizer mine.MyAdam", "MODULE:NAME"),
        ("--optimizer mine:MyAdam --option lr", "NAME=VALUE"),
        ("--optimizer mine:MyAdam --option lr=1 --subject-option lr=2", "lr is set twice"),
        ("--against torch.optim:Adam", "needs --optimizer or --function"),
        ("--function mine:gelu", "needs --inputs"),
        (
            "--function mine:gelu --inputs y.pt",
            "mine:gelu takes (x), and the inputs are y (float32, 2)",
        ),
        ("--function mine:gelu --inputs code.pt", "pickled code"),
        ("--function mine:gelu --inputs code.npz", "allow_pickle=False"),
        ("--routine neglogp --inputs y.pt", "expects logits (float, n x m), actions (integer, n)"),
        ("--routine neglogp --inputs short.pt", "actions (int64, 1)"),
        ("--routine grda --inputs y.pt", "weights.NAME and grads.NAME"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_reason(gradgauge, folder, flags, message):
    torch.save({"y": randn(2)}, folder / "y.pt")
    torch.save({"logits": randn(2, 3), "actions": torch.tensor([0])}, folder / "short.pt")
    torch.save({"x": Payload()}, folder / "code.pt")
    np.savez(folder / "code.npz", x=np.array([Payload()]))
    finished = gradgauge("run", *flags.split(), cwd=folder)
    assert finished.status == 2
    assert message in finished.err
    assert not (folder / "payload-ran").exists()


def test_from_python():
    inputs, random_state = {"x": 50 * randn(8, 50)}, torch.get_rng_state()
    naive = package.function_routine(lambda x: x.exp().log1p(), inputs, against=functional.softplus)
    with pytest.raises(AssertionError, match=r"(?s)value: \[\d+, \d+\] is inf, should be .*replay"):
        package.assert_accurate(naive)
    stable = package.function_routine(
        lambda x: -functional.logsigmoid(-x), inputs, against=functional.softplus
    )
    package.assert_accurate(stable)
    table = package.measure(stable, threads=2)
    assert set(table.query("metric == 'time'").variant) == {"subject", "against"}
    assert torch.get_num_threads() == 1
    assert torch.equal(random_state, torch.get_rng_state())
    package.assert_accurate(package.optimizer_routine(torch.optim.Rprop), workload="ordinary")


def test_an_oracle_without_a_second_derivative_blames_no_one():
    def attention(q, k, v):
        return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v

    inputs = {name: randn(1, 2, 5, 8, seed=seed) for seed, name in enumerate("qkv")}
    trusted = functional.scaled_dot_product_attention
    package.assert_accurate(package.function_routine(attention, inputs, against=trusted))
