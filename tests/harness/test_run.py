"""`gradgauge run` on a user's suite, from the command line to the files."""

import json
import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

import gradgauge as package
from support import FIXTURES, commit_all, make_project

SUITE = """
import os, pathlib, signal, time, torch
from gradgauge import *

def hang(x):
    pathlib.Path("hanging").write_text(str(os.getpid()))
    time.sleep(600)

def raises(x):
    raise RuntimeError("<b>[red]no $luck$")

def crashes_late(x, calls=[]):
    calls.append(1)
    return 2 * x if len(calls) < 30 else os.kill(os.getpid(), signal.SIGSEGV)

def needs_extra(generator):
    raise Unavailable("=install it")

def routine(name, variants, make=lambda generator: {"x": torch.ones(100)}):
    return FunctionRoutine(
        name=name, oracle=lambda x: x + x, bound=Bound(absolute=1e-5), gradients=("x",),
        variants=[Variant("right", lambda x: 2 * x, role="subject"), *variants],
        workloads=[Workload("small", make)],
    )

good = routine("good", [
    Variant("wrong_peer", lambda x: 2.01 * x),
    Variant("absent", "math:doubled"),
])
troubled = routine("troubled", [
    Variant("nan", lambda x: x * torch.nan, role="subject"),
    Variant("raises", raises, role="subject"),
    Variant("crashes_late", crashes_late, role="subject"),
    Variant("exits", lambda x: os._exit(3), role="subject"),
])
stuck = routine("stuck", [Variant("hangs", hang, role="subject")])
no_input = routine("no_input", [], needs_extra)
bad_input = routine("bad_input", [], lambda generator: os.abort())
"""


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path, SUITE)


def verdicts(folder):
    rows = package.load(folder).query("metric == 'time'")
    return {(row.routine, row.variant): (row.status, row.reason) for row in rows.itertuples()}


def test_a_good_run_writes_its_three_files(gradgauge, project):
    commit = commit_all(project, "Declare")
    finished = gradgauge("run", "--quick", "--routine", "good", cwd=project / "suite")
    assert finished.status == 0  # Neither a wrong peer nor an absent one fails a run.
    assert "good small float32 cpu 1 thread" in finished.err
    assert "Subjects: 1 ok. Peers: 1 failed, 1 unavailable." in finished.out

    folder = project / "suite/reports/latest"
    table = package.load(folder)
    right = table.query("variant == 'right'").set_index("metric")
    assert right.loc["error", "value"] == 0
    assert right.loc["peak_memory", ["value", "unit", "commit"]].tolist() == [812, "bytes", commit]
    assert right.loc["time", "low"] <= right.loc["time", "value"] <= right.loc["time", "high"]
    assert table.query(
        "variant == 'wrong_peer' and metric == 'error'"
    ).value.item() == pytest.approx(0.005, rel=1e-3)
    pd.testing.assert_series_equal(pd.read_csv(folder / "results.csv").value, table.value)
    assert "<svg" in (folder / "index.html").read_text()


def test_every_kind_of_trouble_becomes_a_row(gradgauge, project):
    names = [f"--routine={name}" for name in ("troubled", "no_input", "bad_input")]
    finished = gradgauge("run", "--quick", "--out", "out", *names, cwd=project)
    assert finished.status == 1
    assert verdicts(project / "out") == {
        ("troubled", "right"): ("ok", ""),
        ("troubled", "nan"): ("failed", "value: [0] is nan, should be 2"),
        ("troubled", "raises"): ("error", "RuntimeError: <b>[red]no $luck$"),
        ("troubled", "crashes_late"): ("error", "crashed: SIGSEGV"),
        ("troubled", "exits"): ("error", "crashed: exit status 3"),
        ("no_input", "right"): ("unavailable", "=install it"),
        ("bad_input", "right"): ("error", "in the workload or the oracle: crashed: SIGABRT"),
    }
    assert "<b>[red]no $luck$" in finished.out
    assert "&lt;b&gt;[red]" in (project / "out/index.html").read_text()
    assert ",'=install it," in (project / "out/results.csv").read_text()
    json.loads((project / "out/results.json").read_text(), parse_constant=pytest.fail)


def test_a_hang_costs_only_its_own_case(gradgauge, project):
    # Long enough that a busy machine does not make the right variant look hung too.
    finished = gradgauge("run", "--quick", "--routine", "stuck", "--timeout", 15, cwd=project)
    assert finished.status == 1
    found = verdicts(project / "reports/latest")
    assert found["stuck", "right"] == ("ok", "")
    assert found["stuck", "hangs"] == ("error", "hung: no progress for 15 s (see --timeout)")


def test_ctrl_c_keeps_what_was_measured_and_leaves_no_worker(project):
    command = [
        sys.executable,
        "-m",
        "gradgauge",
        "run",
        "--quick",
        "--routine=good",
        "--routine=stuck",
    ]
    with subprocess.Popen(
        command,
        cwd=project,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not (project / "hanging").exists() and process.poll() is None:
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 130
    assert "Traceback" not in errors
    assert verdicts(project / "reports/latest")["good", "right"] == ("ok", "")
    assert "was interrupted" in (project / "reports/latest/index.html").read_text()
    with pytest.raises(ProcessLookupError):
        os.kill(int((project / "hanging").read_text()), 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--routine", "goood"], "Did you mean 'good'?"),
        (["--routine", "good", "--variant", "hangs"], "there is no variant 'hangs'"),
        (["--dtype", "int8"], "there is no dtype 'int8'"),
        (["--threads", "0"], "threads must be"),
        (["--device", "npu"], "npu"),
        (["--out", "pyproject.toml"], "cannot make the folder"),
        (["--routine", "no_input"], "no case could be measured"),
    ],
)
def test_a_command_that_cannot_do_its_job_exits_2(gradgauge, project, arguments, message):
    finished = gradgauge("run", *arguments, cwd=project)
    assert finished.status == 2
    assert message in finished.err


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("pyproject.toml", "[tool.gradgauge]\nsuit = 'suite'", "Did you mean 'suite'?"),
        ("pyproject.toml", "[tool.gradgauge]\nsuite = 'gone'", "is not a folder"),
        ("pyproject.toml", "[tool.gradgauge]\nsuite = ''", "needs the folder"),
        ("pyproject.toml", "[tool.gradgauge]\nsource = '.'", "needs the folder"),
        ("pyproject.toml", "[tool.gradgauge", "cannot read"),
        *(
            ("pyproject.toml", f"[{name}]\nsuite = 'suite'", f"has a table [{name}]. Write it as")
            for name in (
                "tool.GradGauge",
                "tool.grad-gauge",
                "tool.gradguage",
                "tools.gradgauge",
                "gradgauge",
            )
        ),
        ("suite/toy.py", "exit(1)", "toy.py, line 1: SystemExit"),
        ("suite/toy.py", "x = 1\ny = 1 / 0", "toy.py, line 2: ZeroDivisionError"),
        ("suite/toy.py", "", "declares no routine"),
        ("index.html", "someone's page", "will not replace"),
        ("results.json", "{}", "will not replace"),
    ],
)
def test_a_bad_file_is_named_and_left_alone(gradgauge, project, file, text, message):
    (project / file).write_text(text)
    finished = gradgauge("run", "--out", ".", cwd=project)
    assert (finished.status, (project / file).read_text()) == (2, text)
    assert message in finished.err


def test_list_shows_the_bundled_suite_in_an_empty_folder(gradgauge, tmp_path):
    finished = gradgauge("list", "--routine", "rmsprop", "--quick", cwd=tmp_path)
    assert finished.status == 0
    assert "fused*" in finished.out


def test_format_version_1_opens_whole():
    stored = json.loads((FIXTURES / "results-v1.json").read_text())
    table = package.load(FIXTURES / "results-v1.json").dropna(subset="value")
    assert table.value.tolist() == [
        m["value"] for case in stored["cases"] for m in case["metrics"].values()
    ]
    assert set(table.commit) == {stored["environment"]["commit"]}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:100], "cut short"),
        (lambda text: "[]", "not a gradgauge results file"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 99'), "Upgrade"),
        (lambda text: text.replace('"variant"', '"other"'), "damaged"),
    ],
)
def test_load_names_what_is_wrong_with_a_file(tmp_path, damage, message):
    (tmp_path / "results.json").write_text(damage((FIXTURES / "results-v1.json").read_text()))
    with pytest.raises(package.UsageError, match=message):
        package.load(tmp_path)
