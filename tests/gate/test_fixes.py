"""A fix excuses what it mends and what a trusted implementation confirms, and nothing else."""

import pytest
import torch
from toy_project import UNTIMED

from gradgauge.gate.record import read_comparison
from support import commit_all, make_project

SGD = """
import torch

class SGD(torch.optim.Optimizer):
    def __init__(self, params, lr=0.001, weight_decay=0.0):
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                g, decay = p.grad, group["weight_decay"]
                p.sub_(group["lr"] * ({}))
"""
OPTIMIZER_SUITE = """
from dataclasses import replace
from gradgauge import *

timed = Workload("timed", models.random_parameters(lambda: [(64,)]))
routine = optimizer_routine("mine:SGD", against={!r}, skip=["*long*", "[a-ch-r]*"])
routine = replace(routine, workloads=[timed])
"""
FUNCTION_SUITE = """
import torch
from gradgauge import *

def values(scale, first):
    def make(chance):
        x = scale * (1 + torch.rand(99, generator=chance))
        x[0] *= first
        return dict(x=x)
    return make

routine = FunctionRoutine(
    name="f", oracle=lambda x: x / 3, bound=Bound(absolute=1e-6, relative=1e-2), gradients=("x",),
    variants=[Variant("ours", "mine:f", role="subject")],
    workloads=[Workload("with_zero", values(1, 0))],
    # The results of "tiny" are smaller than the absolute bound, so it is unchecked.
    hard=[Workload("positive", values(2, 1)), Workload("tiny", values(1e-9, 1))],
    usual_dtypes=("float32",),
)
"""
RIGHT, NAN_AT_ZERO = "g + decay * p", "g * (g.norm() / g.norm()) + decay * p"


def compare(gradgauge, project, source, before, after, *flags):
    """The exit status, and the workloads whose change of results is a regression."""
    (project / ".gitignore").write_text("__pycache__\n")
    (project / "mine.py").write_text(source.format(before))
    commit_all(project, "Before")
    (project / "mine.py").write_text(source.format(after))
    finished = gradgauge("compare", "HEAD", *UNTIMED, *flags, cwd=project)
    assert finished.status in (0, 1), finished.err
    print(finished.out)
    changes = read_comparison(project / "reports/compare/comparison.json").changes
    assert any(change.base.status == "failed" for change in changes)
    changed = [c for c in changes if "results" in [r.metric for r in c.regressions()]]
    assert not [change.note for change in changed if "fix" in change.note]
    return finished.status, {change.head.setting.workload for change in changed}


@pytest.mark.parametrize(
    ("against", "before", "after", "changed"),
    [
        (None, NAN_AT_ZERO, RIGHT, None),
        (None, NAN_AT_ZERO, "g + 2 * decay * p", "with_weight_decay"),
        ("torch.optim:SGD", "2 * g + decay * p", RIGHT, None),
    ],
    ids=["honest", "doubled decay", "honest and trusted"],
)
def test_a_mended_optimizer_is_excused_no_other_change(
    gradgauge, tmp_path, against, before, after, changed
):
    project = make_project(tmp_path, OPTIMIZER_SUITE.format(against))
    status, found = compare(gradgauge, project, SGD, before, after, "--dtype=float32")
    assert (status, changed in found) == ((1, True) if changed else (0, False))


SOURCE = """
import torch

def with_gradient_times(factor, x):
    return x.detach() + factor * (x - x.detach())

def f(x):
    return {}
"""


@pytest.mark.parametrize(
    ("before", "after", "changed"),
    [
        ("x / 2", "x / 3", set()),
        ("x * x / x / 3", "x / 3 + (x * (x < 1e-6)).detach()", {"tiny"}),
        ("x * x / x / 3", "x / 3 * (1 + 0.005 * (x.min() > 1))", {"positive"}),
        ("with_gradient_times(4, x / 2)", "with_gradient_times(6, x / 3)", set()),
        (
            "with_gradient_times(4, x / 2)",
            "with_gradient_times(5, x / 3)",
            {"with_zero", "positive", "tiny"},
        ),
    ],
    ids=["honest", "unchecked", "within the bound", "half mended", "wrong in another way"],
)
def test_an_oracle_confirms_only_changes_that_lead_to_its_answer(
    gradgauge, tmp_path, before, after, changed
):
    project = make_project(tmp_path, FUNCTION_SUITE)
    assert compare(gradgauge, project, SOURCE, before, after) == (int(bool(changed)), changed)


@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("x * x / x", "x"),
        ("x.exp().log1p()", "torch.logaddexp(x, torch.zeros(()))"),
        ("x.half().to(x)", "x"),
    ],
    ids=["NaN", "overflow", "precision"],
)
def test_a_mended_case_is_held_to_the_rest_of_its_results(
    gradgauge, tmp_path, before, after, factor
):
    torch.save({"x": torch.tensor([0.0, 0.1, -1.3, 2.7, 1000.1] * 8)}, tmp_path / "x.pt")
    flags = ["--function=mine:f", "--inputs=x.pt", "--skip=[abd-uw-z]*"]
    status, changed = compare(gradgauge, tmp_path, SOURCE, before, f"{factor} * {after}", *flags)
    assert (status, "captured" in changed) == ((0, False) if factor == 1 else (1, True))
