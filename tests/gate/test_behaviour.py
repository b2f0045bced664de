"""The head's results are held to the base's, and to the oracle's on hard inputs."""

import pytest
import torch
from toy_project import RIGHT, SETTINGS, UNTIMED, regressions, write

from gradgauge.gate.record import read_comparison
from support import commit_all, make_project

OPTIMIZER = """
import torch

class Momentum(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01, beta=0.9, nesterov=False{more}):
        super().__init__(params, dict(lr=lr, beta=beta, nesterov=nesterov{defaults}))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            lr, beta = group["lr"], group["beta"]
            for p in (p for p in group["params"] if p.grad is not None):
                g = p.grad
                m = self.state[p].setdefault("m", torch.zeros_like(p))
                {average}
                u = {ahead} if group["nesterov"] else m
                {update}
"""
USUAL = {
    "average": "m.lerp_(g, 1 - beta)", "ahead": "g.lerp(m, beta)", "update": "p.sub_(u * lr)",
    "more": "", "defaults": "",
}  # fmt: skip
SUITE = """
from dataclasses import replace
from gradgauge import *
from mine import Momentum

small = Workload("small", models.random_parameters(lambda: [(64,), (32, 8)]))
skip = ["*long*", "resumed"]
routine = replace(optimizer_routine(Momentum, skip=skip), workloads=[small])
"""


def optimizer(project, **changes):
    (project / "mine.py").write_text(OPTIMIZER.format(**USUAL | changes))


@pytest.fixture
def project(tmp_path):
    optimizer(make_project(tmp_path, SUITE))
    commit_all(tmp_path, "Usual")
    return tmp_path


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({"update": "p.add_(u * lr)"}, "results changed by 2 "),
        ({"update": "p.sub_(u * lr * 1.01)"}, "results changed by 0.01 "),
        ({"ahead": "g.lerp(m, 1 - beta)"}, "with_nesterov"),
        ({"update": "p.sub_(u * lr / (p.dtype != torch.bfloat16))"}, "bfloat16"),
        ({"update": "p.sub_(u * lr); g.zero_()"}, "gradients: were changed"),
    ],
)
def test_a_changed_optimizer_fails(gradgauge, project, change, found):
    optimizer(project, **change)
    finished = gradgauge("compare", "HEAD", *UNTIMED, cwd=project)
    assert finished.status == 1
    assert found in finished.out.partition("REGRESSION")[2]
    assert finished.out.count("its results changed") <= 1


def test_a_doubled_step_fails_beneath_the_rounding_of_the_weights(gradgauge, project):
    step = "p.copy_(p.float() - u * lr * {})"
    optimizer(project, update=step.format(1e-5))
    commit_all(project, "Tiny steps")
    optimizer(project, update=step.format(2e-5))
    finished = gradgauge("compare", "HEAD", *UNTIMED, "--dtype=float32", "--skip=*", cwd=project)
    assert (finished.status, "a gain of 2" in finished.out) == (1, True), finished.out


def test_losing_small_updates_in_bfloat16_fails(gradgauge, project):
    master = "w = self.state[p].setdefault('w', p.double().clone()); p.copy_(w.sub_(u * lr))"
    optimizer(project, update=master)
    commit_all(project, "Keeps master weights")
    optimizer(project)
    finished = gradgauge("compare", "HEAD", *UNTIMED, "--skip=[a-rt-z]*", cwd=project)
    assert (finished.status, "update lost rose" in finished.out) == (1, True)


def test_other_rounding_and_a_new_option_pass(gradgauge, project):
    optimizer(
        project,
        average="m.mul_(beta).add_(g, alpha=1 - beta)",
        update="p.add_(u.sign() if group['signed'] else u, alpha=-lr)",
        more=", signed=False",
        defaults=", signed=signed",
    )
    finished = gradgauge("compare", "HEAD", *UNTIMED, cwd=project)
    assert finished.status == 0, finished.out + finished.err


def test_an_old_failure_passes_and_hides_no_new_one(gradgauge, project):
    scribbles = "p.sub_(u * lr); g.zero_()"
    optimizer(project, update=scribbles)
    commit_all(project, "Overwrites the gradients")
    optimizer(project, update=scribbles, more=", unused=False")
    assert gradgauge("compare", "HEAD", *UNTIMED, cwd=project).status == 0
    forgets = "self.load_state_dict = lambda state: None; "
    optimizer(project, update=scribbles, defaults=")); " + forgets + "((")
    finished = gradgauge("compare", "HEAD", *UNTIMED, cwd=project)
    assert (finished.status, "saving and resuming" in finished.out) == (1, True)


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ("x * x.sigmoid()", "torch.nn.functional.silu(x)", 0),
        ("x * x.sigmoid()", "x * x.sigmoid() * 1.01", 1),
        ("x * x.sigmoid()", "x * x.sigmoid().detach()", 1),
        ("x * (torch.rand_like(x) > 0.5)", "x * (torch.rand_like(x) < 0.5)", 0),
    ],
)
def test_a_function_in_bfloat16_is_held_to_the_base(gradgauge, tmp_path, before, after, status):
    torch.save({"x": torch.randn(16, 32).bfloat16()}, tmp_path / "x.pt")
    source = "import torch\ndef f(x):\n    return {}\n"
    (tmp_path / "mine.py").write_text(source.format(before))
    commit_all(tmp_path, "Before")
    (tmp_path / "mine.py").write_text(source.format(after))
    flags = ["--function=mine:f", "--inputs=x.pt", "--skip=*rows*"]
    finished = gradgauge("compare", "HEAD", *flags, *UNTIMED, cwd=tmp_path)
    assert finished.status == status, finished.out + finished.err
    assert ("its results changed" in finished.out) == bool(status)


def test_every_declared_dtype_is_checked(gradgauge, simple):
    write(simple, third="x / 3 / (x.dtype != torch.bfloat16)")
    finished = gradgauge("compare", "HEAD", *UNTIMED, cwd=simple)
    assert (finished.status, "bfloat16" in finished.out) == (1, True)


def test_two_wrong_versions_are_still_compared(gradgauge, simple):
    write(simple, third="x / 2")
    commit_all(simple, "Wrong")
    write(simple, third="x / 2.02")
    assert gradgauge("compare", "HEAD", *UNTIMED, cwd=simple).status == 1
    assert regressions(simple / "reports/compare") == {"third": ["results"]}
    write(simple, third=RIGHT)
    assert gradgauge("compare", "HEAD", *UNTIMED, cwd=simple).status == 0
    assert regressions(simple / "reports/compare") == {"third": "fixed"}


def test_an_intended_change_is_accepted_once(gradgauge, simple):
    def compare(*flags):
        return gradgauge("compare", "HEAD", *UNTIMED, "--dtype=float32", *flags, cwd=simple)

    write(simple, third="x / 3.002")
    assert "--accept ROUTINE" in compare().out
    assert "Did you mean 'third'?" in compare("--accept=thrid").err
    accepted = compare("--accept", "Third")
    assert (accepted.status, "accepted: its results changed" in accepted.out) == (0, True)

    (simple / "pyproject.toml").write_text(f'{SETTINGS}[tool.gradgauge.accept]\nthird = "Tuned."')
    assert compare().status == 0
    assert "Tuned" in (simple / "reports/compare/comparison.md").read_text()
    commit_all(simple, "Tuned")
    write(simple, third="x / 2.998")
    assert compare().status == 1
    write(simple, third="x / 2")  # The oracle still decides what is right.
    assert compare("--accept=third").status == 1


def test_bisect_finds_a_changed_result_on_a_hard_input(gradgauge, project):
    for subject, ahead in (("Harmless", "(g.lerp(m, beta))"), ("Wrong", "g"), ("Later", "(g)")):
        optimizer(project, ahead=ahead)
        commit_all(project, subject)
    finished = gradgauge("bisect", "HEAD~3", "HEAD", *UNTIMED, "--skip=[a-v]*", cwd=project)
    assert finished.status == 1
    assert [word in finished.out for word in ("Harmless", "Wrong", "Later")] == [False, True, False]


LATE = """
import torch

class Mine(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01, beta=0.9, foreach=False):
        super().__init__(params, dict(lr=lr, beta=beta, foreach=foreach, step=0))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            if group["foreach"] and {guard}:
                torch._foreach_mul_(params, 1.0)
            group["step"] += 1
            for p in params:
                state, mean = self.state[p], p.grad
                state["step"] = state.get("step", 0) + 1
                if {buffered}:
                    mean = state.setdefault("mean", torch.zeros_like(p))
                    mean.mul_(group["beta"]).add_(p.grad, alpha=1 - group["beta"])
                p.sub_(mean, alpha=group["lr"] / (1 - group["beta"] ** {counter}["step"]))
"""
RARE_FAULTS = {
    "status": {"guard": "True"},  # Under `foreach`, a group without gradients raises.
    "state_per_weight": {"buffered": "True"},  # A buffer is kept that a beta of 0 does not need.
    "results": {"counter": "group"},  # A late parameter takes the step count of its group.
}


@pytest.mark.parametrize("metric", RARE_FAULTS)
def test_a_fault_that_needs_a_rare_option_or_a_late_gradient(gradgauge, tmp_path, metric):
    right = {"guard": "params", "buffered": 'group["beta"]', "counter": "state"}
    (tmp_path / "mine.py").write_text(LATE.format(**right))
    commit_all(tmp_path, "Right")
    (tmp_path / "mine.py").write_text(LATE.format(**right | RARE_FAULTS[metric]))
    flags = ("--optimizer=mine:Mine", "--workload=1000x256", "--skip=*_long,resumed", *UNTIMED)
    assert gradgauge("compare", "HEAD", *flags, cwd=tmp_path).status == 1
    found = read_comparison(tmp_path / "reports/compare/comparison.json").changes
    assert {(c.accuracy_only, r.metric) for c in found for r in c.regressions()} == {(True, metric)}
