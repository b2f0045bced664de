"""The metric `error` is a distance from the oracle, and never a multiple of a bound."""

import json
import math

import pandas as pd
import pytest

import gradgauge as package
from gradgauge.integrations.asv import asv_benchmarks
from gradgauge.numerics.checks import WORST
from support import FIXTURES, make_project

SUITE = """
import math, torch
from gradgauge import *

def routine(name, used, **more):
    def judge(evaluation):
        figures = {"recall": torch.tensor(0.5), "loss": math.inf}
        yield Check("recall", used if evaluation.value.all() else 999, "is low", figures=figures)

    return FunctionRoutine(
        name=name, oracle=lambda x: x, judge=judge, usual_dtypes=("float32",), **more,
        variants=[Variant("ours", lambda x: x * (1 + 2**-13), role="subject")],
        workloads=[Workload("ones", lambda _: {"x": torch.ones(9)})],
    )

measured = routine("measured", 230, bound=Bound(norm=1e-3))
judged = routine("judged", 230, bound=None)
passing = routine("passing", 0.5, bound=Bound(norm=1e-3))
"""


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path, SUITE)


def figures(table, metric):
    return table[table.metric == metric].set_index("routine").value.dropna().to_dict()


def test_a_failed_check_without_an_error_shows_none(gradgauge, project):
    finished = gradgauge("verify", "--out=out", cwd=project)
    assert finished.status == 1, finished.err
    table = pd.read_csv(project / "out/results.csv")
    assert figures(table, "error") == {"measured": 2**-13, "passing": 2**-13}
    assert figures(table, "bound_used") == {"measured": 230, "judged": 230, "passing": 0.5}
    page = (project / "out/index.html").read_text()
    assert "✖ 1.2e-04<small>230x" in page
    assert "✖ fails<small>230x" in page
    assert "2.3e+02" not in page + finished.out


def test_a_checks_own_figures_are_stored(gradgauge, project):
    assert gradgauge("run", "--quick", "--routine=passing", "--out=out", cwd=project).status == 0
    (case,) = json.loads((project / "out/results.json").read_text())["cases"]
    assert [c["figures"] for c in case["checks"] if "figures" in c] == [
        {"recall": 0.5, "loss": WORST}
    ]


def test_asv_sees_a_failure_that_has_no_error(project):
    found = {
        track.benchmark_name.partition(".")[0]: track("ours", "float32", "cpu", "1")
        for track in asv_benchmarks(project / "suite").values()
        if track.benchmark_name.endswith("track_error")
    }
    assert found == {"measured": WORST, "judged": WORST, "passing": 2**-13}


def test_results_of_release_0_2_give_their_true_errors():
    file = FIXTURES / "results-v1-0.2.0.json"
    cases = json.loads(file.read_text())["cases"]
    assert [case["metrics"]["error"]["value"] for case in cases] == [230, 230]
    table = package.load(file)
    assert figures(table, "error") == {"measured": 2**-13}
    assert figures(table, "bound_used") == {"measured": 230, "judged": 230}


def test_pytest_benchmarks_files_of_release_0_2_give_no_false_error(tmp_path):
    names = dict.fromkeys(("routine", "workload", "dtype", "device", "variant", "role"), "x")
    extra = names | {"threads": 1, "status": "failed", "reason": "", "versions": {}}
    benchmarks = [
        {"fullname": "a", "stats": {}, "extra_info": extra | {"error": error, "bound_used": 230.0}}
        for error in (230.0, 0.25)
    ]
    (tmp_path / "a.json").write_text(json.dumps({"machine_info": {}, "benchmarks": benchmarks}))
    errors = package.load(tmp_path / "a.json").query("metric == 'error'").value.tolist()
    assert errors == pytest.approx([math.nan, 0.25], nan_ok=True)
