"""asv drops a benchmark's history when its version changes, so that must follow its definition.

The fixture holds the versions that release 0.2.0 gave to the bundled suite and to the one below.
"""

import json

import pytest
import torch

from gradgauge import function_routine
from gradgauge.engine import series_version
from gradgauge.integrations.asv import asv_benchmarks
from support import FIXTURES, ROOT, make_project

RELEASED = json.loads((FIXTURES / "series-0.2.0.json").read_text())
OWN_SUITE = """
import torch
from gradgauge import function_routine, optimizer_routine

X = (torch.arange(512.0).view(8, 64) % 37 - 18) / 8

def silu(x):
    return x * x.sigmoid()

def softplus(x):
    return x.exp().log1p()

class Norm(torch.nn.LayerNorm):
    pass

routines = [
    function_routine(softplus, {"x": X}),
    function_routine(silu, {"x": X}, against="torch.nn.functional:silu"),
    function_routine(Norm(64), {"input": X}, against=torch.nn.LayerNorm(64)),
    optimizer_routine("torch.optim:SGD", options={"lr": 0.1, "momentum": 0.9}),
    optimizer_routine("torch.optim:Adam", against="torch.optim:AdamW", options={"weight_decay": 0}),
]
"""
# The errors of their gradients are now measured with other upstream gradients.
DIFFERENTIATED = {"entropy", "neglogp", "log_esp", "topk_loss"}
# That release made the list of a function's variations part of each version, and it has grown.
FROM_AN_EXAMPLE = {"softplus", "silu", "Norm"}


def versions(folder):
    return {each.benchmark_name: each.version for each in asv_benchmarks(folder).values()}


@pytest.mark.parametrize("suite", RELEASED)
def test_only_the_series_whose_definition_changed_start_anew(suite, tmp_path):
    own = make_project(tmp_path, OWN_SUITE) / "suite"
    now = versions(own if suite == "own" else ROOT / "benchmarks")
    changed = {
        (case, metric)
        for case, metrics in RELEASED[suite].items()
        for metric, version in metrics.items()
        if now[f"{case}.track_{metric}"] != version
    }
    assert changed == {
        (case, metric)
        for case, metrics in RELEASED[suite].items()
        for metric in metrics
        for routine in [case.partition(".")[0]]
        if routine in FROM_AN_EXAMPLE or (routine in DIFFERENTIATED and metric == "error")
    }


def test_a_functions_series_follows_its_example_and_not_its_variations():
    def version(x, **more):
        routine = function_routine(torch.tanh, [x], **more)
        return series_version(routine, routine.workloads[0], "time")

    x = torch.randn(4, 8)
    assert version(x) == version(x, valid=lambda x: len(x) == 4) != version(2 * x)
