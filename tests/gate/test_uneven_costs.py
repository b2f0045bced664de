"""Costs that a few samples of the median miss. The clock is fake, so no test asserts a time."""

import pytest
from toy_project import FAKE_CLOCK, RIGHT, UNTIMED, project_with, regressions, write

from gradgauge.gate.record import read_comparison
from support import commit_all

COUNTING = FAKE_CLOCK + "import itertools\ncalls = itertools.count(1)\n"
KEEPING = "import collections\nkept, recent = [], collections.deque(maxlen=100)\n"


def taking(seconds):
    return f"taking({seconds}, {RIGHT})"


def timed_project(folder, preamble, **after):
    project = project_with(folder, *after)
    write(project, FAKE_CLOCK, **dict.fromkeys(after, taking(0.001)))
    commit_all(project, "Before")
    write(project, preamble, **{name: taking(seconds) for name, seconds in after.items()})
    return project


def test_a_slowdown_is_decided_after_the_budget_has_ended(gradgauge, tmp_path):
    noisy = FAKE_CLOCK + "import random\nluck = random.SystemRandom().uniform(0.9, 1.1)\n"
    project = timed_project(tmp_path, noisy, sleeps="2 * luck", triples="0.003 * luck")
    finished = gradgauge("compare", "HEAD", "--budget=0.01", cwd=project)
    assert regressions(project / "reports/compare") == {"sleeps": ["time"], "triples": ["time"]}
    assert (finished.status, "times slower" in finished.out) == (1, True)
    assert gradgauge("compare", "HEAD", *UNTIMED, cwd=project).status == 0


def test_a_slowdown_that_cannot_be_decided_is_no_pass(gradgauge, tmp_path, monkeypatch):
    monkeypatch.setattr("gradgauge.gate.sequential.LOOKS", (3, 6))
    turns = f"file = open({str(tmp_path / 'workers')!r}, 'a')\nfile.write('.')\nfile.flush()\n"
    project = timed_project(
        tmp_path, FAKE_CLOCK + turns, wild="0.01 if file.tell() % 2 else 0.0009"
    )
    finished = gradgauge("compare", "HEAD", "--budget=0.01", cwd=project)
    assert (finished.status, "too noisy to decide" in finished.err) == (2, True)


def test_a_rare_stall_shows_in_the_mean(gradgauge, tmp_path):
    project = timed_project(
        tmp_path, COUNTING, stalls="0.001 + 0.05 * (next(calls) % 200 == 0)", steady="0.001"
    )
    finished = gradgauge("compare", "HEAD", "--budget=0.01", cwd=project)
    assert regressions(project / "reports/compare") == {"stalls": ["mean_time"], "steady": ""}
    assert (finished.status, "slower in the mean" in finished.out) == (1, True)
    stalls = read_comparison(project / "reports/compare/comparison.json").changes[0]
    assert stalls.mean_time.ratio == pytest.approx(1 + 0.05 / 0.21)


def test_a_slow_first_call_is_reported(gradgauge, tmp_path):
    project = timed_project(tmp_path, COUNTING, compiles="3 if next(calls) == 1 else 0.001")
    finished = gradgauge("compare", "HEAD", *UNTIMED, cwd=project)
    assert (finished.status, "the first call takes 3" in finished.out) == (0, True)


def test_memory_that_grows_or_stays(gradgauge, tmp_path):
    effects = {
        "tensors": "kept.append(torch.empty(256))",
        "objects": "kept.append(x.tolist())",
        "stays": "hasattr(stays, 'cache') or setattr(stays, 'cache', torch.empty(250_000))",
        "bounded": "recent.append(x[:2].tolist())",
        "replaces": "setattr(replaces, 'last', x.clone())",
    }
    project = project_with(tmp_path, *effects)
    write(project, **dict.fromkeys(effects, RIGHT))
    commit_all(project, "Before")
    write(project, KEEPING, **{name: f"({effect}, {RIGHT})[1]" for name, effect in effects.items()})
    assert gradgauge("compare", "HEAD", *UNTIMED, cwd=project).status == 1
    assert regressions(project / "reports/compare") == {
        "tensors": ["memory_growth"], "objects": ["memory_growth"], "stays": ["retained_memory"],
        "bounded": "", "replaces": "",
    }  # fmt: skip
