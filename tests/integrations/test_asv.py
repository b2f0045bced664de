"""Real asv, with the project's own configuration, on a history with planted faults."""

import json
import math
import resource

import pytest

import gradgauge
from gradgauge.numerics.checks import WORST
from support import commit_all, lend_dependencies, make_project, run_module, with_home

ENTROPY = "impl/gradgauge_impl/categorical/distributions.py"
RIGHT = '.entropy(self._form("entropy"), self._logits())'
BENCH = ["--bench", r"^entropy\.4096x18\.track_\w+\('portable'"]


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture(scope="module")
def asv(checkout, tmp_path_factory):
    configuration = json.loads((checkout / "asv.conf.json").read_text()) | {"matrix": {}}
    (checkout / "asv.conf.json").write_text(json.dumps(configuration))
    environment = with_home(tmp_path_factory.mktemp("home"))

    def limit_memory():  # Should an infinity get through, `asv publish` would eat it all.
        resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))

    def invoke(*arguments):
        return run_module("asv", *arguments, cwd=checkout, env=environment, preexec_fn=limit_memory)

    assert invoke("machine", "--yes").returncode == 0
    invoke("setup")  # Exits 1 even when it succeeds.
    lend_dependencies(*checkout.glob(".asv/env/*"))
    return invoke


@pytest.fixture(scope="module")
def history(checkout, asv):
    commits = {"right": commit_all(checkout, "Right")}
    edit(checkout / ENTROPY, RIGHT, f"{RIGHT} * math.nan")
    commits["nan"] = commit_all(checkout, "NaN")
    edit(checkout / ENTROPY, "* math.nan", "* math.inf")
    commits["inf"] = commit_all(checkout, "Infinity")
    edit(checkout / ENTROPY, "* math.inf", "* working_tree_was_measured")
    finished = asv("run", "ALL", *BENCH, "--show-stderr")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return commits


def stored(checkout, commit, metric):
    (file,) = checkout.glob(f"reports/history/*/{commit[:8]}-*.json")
    document = json.loads(file.read_text())
    row = document["results"][f"entropy.4096x18.track_{metric}"]
    columns = dict(zip(document["result_columns"], row, strict=False))
    portable = columns["params"][0].index("'portable'")
    return {
        name: [cells[portable]]
        for name, cells in columns.items()
        if name.startswith(("res", "stats")) and cells
    }


def test_an_old_commit_is_measured_with_its_own_routines(checkout, history):
    assert 0 < max(stored(checkout, history["right"], "error")["result"]) < 1e-6
    assert min(stored(checkout, history["right"], "peak_memory")["result"]) >= 4096 * 18 * 4
    assert stored(checkout, history["right"], "operations")["result"][0] > 10  # On the stand-in.


def test_asv_keeps_our_timers_statistics(checkout, history):
    time = stored(checkout, history["right"], "time")
    assert time["stats_repeat"][0] >= 7
    assert time["stats_q_25"][0] <= time["result"][0] * 1.001 <= time["stats_q_75"][0] * 1.002


def test_no_nan_or_infinity_is_stored_for_a_wrong_routine(checkout, history):
    for commit in (history["nan"], history["inf"]):
        assert set(stored(checkout, commit, "error")["result"]) == {WORST}
        assert all(map(math.isfinite, stored(checkout, commit, "time")["result"]))
    assert not [f for f in checkout.glob("reports/history/*/*.json") if "Infinity" in f.read_text()]


def test_a_nan_shows_as_a_regression(asv, history):
    table = asv("compare", history["right"], history["nan"], "--only-changed").stdout
    assert any(line.startswith("| +") and "track_error" in line for line in table.splitlines())
    finished = asv(
        "continuous",
        history["right"],
        history["nan"],
        "--bench",
        "^entropy.4096x18.track_error.'portable'",
    )
    assert finished.returncode == 1
    assert "PERFORMANCE DECREASED" in finished.stdout


CRASHING = """
import os, torch
from gradgauge import *

def counted(generator):
    print("made", file=open("made", "a"))
    return {"x": torch.ones(8)}

routine = FunctionRoutine(
    name="double", oracle=lambda x: x + x, bound=Bound(relative=1e-6),
    variants=[
        Variant("right", lambda x: 2 * x, role="subject"),
        Variant("other", lambda x: os._exit(1) if CRASHES else x * 2, role="subject"),
    ],
    workloads=[Workload("ones", counted)],
)
"""
SHARING = """
from gradgauge.integrations.asv import asv_benchmarks
first, *others = asv_benchmarks("suite").values()
first.setup_cache()
_, *figures = (track("right", "float32", "cpu", "1") for track in (first, *others))
print(figures)
"""


@pytest.mark.parametrize("crashes", [False, True])
def test_benchmarks_share_one_measurement_unless_another_subject_crashes(tmp_path, crashes):
    make_project(tmp_path, f"CRASHES = {crashes}\n{CRASHING}")
    (tmp_path / "script.py").write_text(SHARING)
    assert run_module("script", cwd=tmp_path, check=True).stdout.endswith(f"{2**-24}]\n")
    assert len((tmp_path / "made").read_text().split()) == 1 + crashes


def test_publish_ends(checkout, asv, history):
    assert asv("publish").returncode == 0
    assert "entropy.4096x18.track_error" in (checkout / "reports/asv/index.json").read_text()


def test_a_time_is_also_tracked_over_a_peer_that_is_no_code_of_the_commit(checkout, history):
    table = gradgauge.load(checkout / "reports/history").query("status == 'ok'")
    relative = table[table.metric == "relative_time"]
    assert set(relative.commit) == set(history.values())
    assert set(relative.baseline) == {"torch"}
    assert ((relative.low <= relative.value) & (relative.value <= relative.high)).all()
