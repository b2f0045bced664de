"""`compare`, `bisect`, `calibrate` and `merge` on a small repository. No test asserts a time."""

import json
import os
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest
from toy_project import (
    COARSER,
    FAKE_CLOCK,
    LARGER,
    RIGHT,
    SETTINGS,
    UNTIMED,
    project_with,
    regressions,
    write,
)

from gradgauge.gate.record import read_comparison
from gradgauge.gate.sequential import LOOKS
from support import FIXTURES, commit_all, git


def repository_state(project):
    files = (path for path in project.rglob("*") if path.is_file())
    return {p: p.read_bytes() for p in files if not {"reports", "__pycache__"} & set(p.parts)}


def test_every_kind_of_regression_and_nothing_else(gradgauge, tmp_path, monkeypatch):
    old = ("same", "larger", "coarser", "nan", "raises", "crashes", "gone")
    project = project_with(tmp_path, *old, "new", "fixed", "broken")
    write(project, **dict.fromkeys(old, RIGHT), fixed="x", broken="x")
    git(project, "checkout", "-q", "--detach", commit_all(project, "Before"))
    (project / "staged").touch()
    git(project, "add", "staged")
    write(
        project, same=RIGHT, larger=LARGER, coarser=COARSER, nan="x * torch.nan",
        crashes="os.abort()", raises="int('<b>|*_')", new=RIGHT, fixed=RIGHT, broken="x",
    )  # fmt: skip
    monkeypatch.syspath_prepend(project / "src")  # As an editable install would.
    before = repository_state(project)

    finished = gradgauge("compare", "HEAD", *UNTIMED, cwd=project)
    assert finished.status == 1
    assert repository_state(project) == before
    found = regressions(project / "reports/compare")
    assert found.pop("broken").startswith("still failed")
    assert found == {
        "same": "", "new": "new", "fixed": "fixed", "larger": ["peak_memory"],
        "coarser": ["error"], "nan": ["status", "results", "error"], "raises": ["status"],
        "crashes": ["status"], "gone": ["status"],
    }  # fmt: skip
    assert "6 of 10 cases regressed" in finished.out
    failed = ElementTree.parse(project / "reports/compare/junit.xml").findall(".//*[failure]")
    assert len({case.get("classname") for case in failed}) == 6
    markdown = (project / "reports/compare/comparison.md").read_text()
    assert "peak memory rose by 1 MB" in markdown
    assert "<b>" not in markdown

    same = read_comparison(project / "reports/compare/comparison.json").changes[0]
    assert same.base.imported.keys() == same.head.imported.keys() == {"thirds/__init__.py"}
    assert same.base.imported != same.head.imported
    assert (same.time.pairs, same.time.verdict) == (1, "inconclusive")


def test_each_verdict_on_time_on_a_fake_clock(gradgauge, tmp_path):
    ratios = {"same": 1.01, "slower": 1.05, "faster": 0.9, "tolerated": 1.05, "fixed": 3}
    project = project_with(tmp_path, *ratios)
    (project / "pyproject.toml").write_text(
        f"{SETTINGS}[tool.gradgauge.routines.tolerated]\ntime = 0.1"
    )
    before = dict.fromkeys(ratios, f"taking(0.01, {RIGHT})") | {"fixed": "taking(0.01, x)"}
    write(project, FAKE_CLOCK, **before)
    commit_all(project, "Before")
    after = {name: f"taking({0.01 * ratio}, {RIGHT})" for name, ratio in ratios.items()}
    write(project, FAKE_CLOCK, **after)

    finished = gradgauge("compare", "HEAD", "--budget", 600, cwd=project)
    assert finished.status == 1
    changes = read_comparison(project / "reports/compare/comparison.json").changes
    times = {change.head.setting.routine: change.time for change in changes if change.time}
    assert {name: each.ratio for name, each in times.items()} == pytest.approx(ratios)
    assert {name: each.verdict for name, each in times.items()} == {
        "same": "same", "slower": "slower", "faster": "faster", "tolerated": "same",
        "fixed": "slower",
    }  # fmt: skip
    assert {each.pairs for each in times.values()} == {LOOKS[0]}
    assert "2 of 5 cases regressed" in finished.out
    assert "5.0% slower" in finished.out


def test_a_package_that_the_base_lacks_is_not_taken_from_the_working_tree(
    gradgauge, tmp_path, monkeypatch
):
    project = project_with(tmp_path, "third")
    commit_all(project, "Only the suite")
    write(project, third=RIGHT)
    monkeypatch.syspath_prepend(project / "src")
    assert gradgauge("compare", "HEAD", *UNTIMED, cwd=project).status == 0
    assert regressions(project / "reports/compare") == {"third": "new"}


def test_a_subject_that_no_commit_could_change_is_refused(gradgauge, simple, monkeypatch):
    (simple / "pyproject.toml").write_text('[tool.gradgauge]\nsuite = "suite"\nsource = "suite"\n')
    monkeypatch.syspath_prepend(simple / "src")
    finished = gradgauge("compare", "HEAD", *UNTIMED, cwd=simple)
    assert finished.status == 2
    assert "runs no tracked code from the folder 'suite'" in finished.err


def test_a_routine_can_have_its_own_threshold(gradgauge, simple):
    write(simple, third=LARGER)
    (simple / "pyproject.toml").write_text(
        f"{SETTINGS}[tool.gradgauge.routines.third]\nmemory = 2e6"
    )
    assert gradgauge("compare", "HEAD", *UNTIMED, cwd=simple).status == 0


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("memroy = 1", "Did you mean 'memory'?"),
        ("error = '10x'", "must be a factor above 1"),
        ("[tool.gradgauge.routines.third]\ntime = 5", "such as 0.05 for 5%"),
        ("[tool.gradgauge.routines.thrid]\ntime = 0.1", "Did you mean 'third'?"),
        ("[tool.gradgauge.treshold]", "Did you mean 'thresholds'?"),
    ],
)
def test_a_bad_setting_is_named(gradgauge, simple, lines, message):
    (simple / "pyproject.toml").write_text(SETTINGS + lines)
    finished = gradgauge("compare", "HEAD", cwd=simple)
    assert finished.status == 2
    assert message in finished.err


@pytest.mark.parametrize("base", ["HEAD~1", "origin/old", "hash"])
def test_a_shallow_clone_gets_the_fetch_that_works(gradgauge, simple, tmp_path, base):
    base = git(simple, "rev-parse", "HEAD") if base == "hash" else base
    git(simple, "branch", "old")
    commit_all(simple, "Later")
    git(tmp_path, "clone", "-q", "--depth=1", simple.as_uri(), "shallow")
    refused = gradgauge("compare", base, cwd=tmp_path / "shallow")
    assert refused.status == 2
    subprocess.run(refused.err.split("Run: ")[1], shell=True, cwd=tmp_path / "shallow", check=True)
    assert gradgauge("compare", base, *UNTIMED, cwd=tmp_path / "shallow").status == 0


def test_an_interruption_leaves_nothing_behind(simple, tmp_path):
    scratch = tmp_path / ("too long for a socket " * 5)
    scratch.mkdir()
    write(simple, third=f"(open({str(tmp_path / 'started')!r}, 'w'), time.sleep(600))")
    before = repository_state(simple)
    environment = os.environ | {"TMPDIR": str(scratch)}
    command = [sys.executable, "-m", "gradgauge", "compare", "HEAD"]
    with subprocess.Popen(command, cwd=simple, env=environment) as process:
        while not (tmp_path / "started").exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 130
    assert repository_state(simple) == before
    assert not list(scratch.glob("gradgauge-*"))


def test_bisect_blames_each_commit_and_skips_those_that_do_not_import(gradgauge, tmp_path):
    project = project_with(tmp_path, "first", "second")
    history = [
        ("Good", RIGHT, RIGHT),
        ("Harmless", f"({RIGHT})", RIGHT),
        ("Takes memory", LARGER, RIGHT),
        ("Does not parse", LARGER, "("),
        ("Loses digits", LARGER, COARSER),
        ("Harmless again", f"({LARGER})", COARSER),
    ]
    for subject, first, second in history:
        write(project, first=first, second=second)
        commit_all(project, subject)
    finished = gradgauge("bisect", "HEAD~5", "HEAD", *UNTIMED, cwd=project)
    assert finished.status == 1
    certain, uncertain = finished.out.split("One of these")
    assert [s for s, *_ in history if s in certain] == ["Takes memory"]
    assert [s for s, *_ in history if s in uncertain] == ["Does not parse", "Loses digits"]
    assert "peak memory rose" in certain
    assert "error (value) rose" in uncertain
    assert "is not an ancestor" in gradgauge("bisect", "HEAD", "HEAD~1", cwd=project).err


def test_shards_merge_with_nothing_lost_or_doubled(gradgauge, tmp_path):
    project = project_with(tmp_path, "a", "b", "c")
    write(project, a=RIGHT, b=RIGHT, c=RIGHT)
    commit_all(project, "Before")
    write(project, a=RIGHT, b=LARGER, c=RIGHT)
    for out, shard in (("reports/1", "1/2"), ("reports/2", "2/2"), ("reports/again", "2/2")):
        gradgauge("compare", "HEAD", "--shard", shard, "--out", out, *UNTIMED, cwd=project)

    def merge(*names):
        return gradgauge(
            "merge", *(f"reports/{name}" for name in names), "--out", "reports/all", cwd=project
        )

    assert merge("1", "2", "1").status == 1
    assert regressions(project / "reports/all") == {"a": "", "b": ["peak_memory"], "c": ""}
    assert "shard 2/2 on cpu is missing" in merge("1").err
    assert "measured twice" in merge("1", "2", "again").err


def test_asv_histories_merge_or_stay_as_they_were(gradgauge, tmp_path):
    def history(name, **results):
        (tmp_path / name / "box").mkdir(parents=True)
        (tmp_path / name / "benchmarks.json").write_text('{"version": 2}')
        document = {"version": 2, "result_columns": ["result"], "results": results}
        (tmp_path / name / "box/abc.json").write_text(json.dumps(document))

    history("kept", old=[[float("nan")]])
    history("one", old=[[float("nan")]], a=[[1]])
    history("two", b=[[2]])
    history("clash", c=[[3]], b=[[9]])
    assert gradgauge("merge", "one", "two", "--out", "kept", cwd=tmp_path).status == 0
    assert gradgauge("merge", "clash", "--out", "kept", cwd=tmp_path).status == 2
    assert list(json.loads((tmp_path / "kept/box/abc.json").read_text())["results"]) == [
        "old",
        "a",
        "b",
    ]


def test_calibrate_reports_its_counts(gradgauge, simple):
    write(simple, FAKE_CLOCK, third=f"taking(0.01, {RIGHT})")
    finished = gradgauge("calibrate", "--seconds", 0, "--budget", 600, cwd=simple)
    assert finished.status == 0
    assert "in 0 of 1 runs" in finished.out
    assert "third" in finished.out
    assert "The thresholds suit this machine" in finished.out
    refused = gradgauge("calibrate", "--seconds", 0, *UNTIMED, cwd=simple)
    assert (refused.status, "raise --budget" in refused.err) == (2, True)


def test_format_version_1_opens_whole():
    stored = FIXTURES / "comparison-v1.json"
    reopened = json.loads(read_comparison(stored).to_json())
    for case in reopened["cases"]:
        assert case["thresholds"].pop("results") is None
        for check in case["base"]["checks"] + case["head"]["checks"]:
            assert check.pop("status") == ("ok" if check["bound_used"] <= 1 else "failed")
    assert reopened == json.loads(stored.read_text())
