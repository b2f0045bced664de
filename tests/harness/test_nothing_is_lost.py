"""Interruptions, busy and full folders, closed pipes, and what a command leaves behind."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

import gradgauge as package
from gradgauge.cli import measuring
from support import commit_all, make_project, run_module

SUITE = """
import errno, os, pathlib, subprocess, sys, tempfile, time, torch
from gradgauge import *

def make(name, generator):
    with open("made", "a") as log:
        print(name, file=log)
    return {"x": torch.full((9,), float(name[1]))}

def subject(x):
    if x[0] == 3 and os.path.exists("hang"):
        tempfile.mkdtemp()
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        pathlib.Path("hanging").write_text(f"{os.getpid()} {child.pid} {os.getppid()}")
        time.sleep(600)
    if os.path.exists("full"):
        raise OSError(errno.ENOSPC, "No space left on device", "kernel.cache")
    return (3 if x[0] == 2 and os.path.exists("wrong") else 2) * x

toy = FunctionRoutine(
    name="toy", oracle=lambda x: x + x, bound=Bound(), usual_dtypes=("float32",),
    variants=[Variant("ours", subject, role="subject")],
    workloads=[Workload(f"w{n}", lambda g, n=n: make(f"w{n}", g)) for n in (1, 2, 3, 4)],
)
"""
VERIFY = ["verify", "--jobs=1", "--out=out"]


@pytest.fixture
def project(tmp_path):
    (tmp_path / "scratch").mkdir()
    return make_project(tmp_path, SUITE)


def stored(folder):
    document = json.loads((folder / "results.json").read_text())
    return document["complete"], [case["workload"] for case in document["cases"]]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def hanging(project, folder):
    """A command in its third workload, with the first two saved in `folder`."""
    (project / "hang").touch()
    environment = os.environ | {"TMPDIR": str(project / "scratch")}
    command = [sys.executable, "-m", "gradgauge", *VERIFY]
    with subprocess.Popen(command, cwd=project, env=environment) as process:
        try:
            wait_for(lambda: (project / "hanging").exists() and (folder / "results.json").exists())
            wait_for(lambda: stored(folder) == (False, ["w1", "w2"]))
            yield process
        finally:
            process.kill()
    (project / "hang").unlink()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_behind_and_resumes(gradgauge, project, how):
    with hanging(project, project / "out") as process:
        busy = gradgauge(*VERIFY, cwd=project)
        assert (busy.status, "another gradgauge command" in busy.err) == (2, True)
        process.send_signal(how)
        assert process.wait(120) == (130 if how == signal.SIGTERM else -how)
    started = list(map(int, (project / "hanging").read_text().split()))
    wait_for(lambda: all(map(is_gone, started)) and not list((project / "scratch").iterdir()))

    other = gradgauge(*VERIFY, "--resume", "--seed=1", cwd=project)
    assert (other.status, "changed: the options" in other.err) == (2, True)
    (project / "made").unlink()
    assert gradgauge(*VERIFY, "--resume", cwd=project).status == 0
    assert (project / "made").read_text().split() == ["w3", "w4"]
    assert stored(project / "out") == (True, ["w1", "w2", "w3", "w4"])


def test_a_partial_run_keeps_clear_of_a_complete_report(gradgauge, project):
    assert gradgauge(*VERIFY, cwd=project).status == 0
    report = {file: file.read_bytes() for file in (project / "out").iterdir()}
    (project / "wrong").touch()
    assert gradgauge(*VERIFY, "--fail-fast", cwd=project).status == 1
    assert {file: file.read_bytes() for file in report} == report
    assert stored(project / "out/partial") == (False, ["w1", "w2"])
    assert set(package.load(project / "out").status) == {"ok"}

    declarations = (project / "suite/toy.py").read_text()
    (project / "suite/toy.py").write_text(declarations + "# Edited.")
    edited = gradgauge(*VERIFY, "--resume", cwd=project)
    assert (edited.status, "changed: suite/toy.py" in edited.err) == (2, True)
    (project / "suite/toy.py").write_text(declarations)
    assert gradgauge(*VERIFY, "--resume", cwd=project).status == 1
    assert sorted((project / "out").iterdir()) == sorted(report)


@pytest.mark.parametrize("command", [["verify"], ["run", "--quick"]])
def test_shards_merge_into_the_whole(gradgauge, project, command, monkeypatch):
    (project / "wrong").touch()
    for name, shard in (("one", "1/2"), ("two", "2/2"), ("again", "2/2")):
        monkeypatch.setenv("GRADGAUGE_MACHINE", name)
        gradgauge(*command, "--shard", shard, "--out", name, cwd=project)
    assert gradgauge("merge", "one", "two", "one", "--out=all", cwd=project).status == 1
    assert stored(project / "all") == (True, ["w1", "w2", "w3", "w4"])
    errors = package.load(project / "all").query("metric == 'error'")
    assert errors.machine.tolist() == ["one", "two", "one", "two"]
    assert "shard 2/2 on cpu is missing" in gradgauge("merge", "one", "--out=x", cwd=project).err
    assert "twice" in gradgauge("merge", "one", "two", "again", "--out=x", cwd=project).err
    assert "scratch has no results" in gradgauge("merge", "scratch", "--out=x", cwd=project).err


def test_a_closed_pipe_and_a_narrow_encoding_change_no_verdict(project):
    (project / "twice.py").write_text("def twice(x):\n    return 2 * x\n")
    suite = project / "suite/toy.py"
    suite.write_text(SUITE.replace('"ours", subject', '"我们", "twice:twice"'), encoding="utf-8")
    commit_all(project, "Start")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert run_module("gradgauge", *VERIFY, cwd=project, env=environment).returncode == 0

    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "gradgauge", "compare", "HEAD", "--budget=0", "--workload=w1"]
    assert subprocess.run(command, cwd=project, stdout=writer, stderr=writer).returncode == 0
    os.close(writer)
    assert (project / "reports/compare/junit.xml").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_an_unwritable_folder_is_refused_before_measuring(gradgauge, project):
    finished = gradgauge("verify", "--out=/proc", cwd=project)
    assert (finished.status, "cannot write to the folder /proc" in finished.err) == (2, True)
    assert not (project / "made").exists()


def test_a_full_disk_and_an_internal_error_are_not_the_subjects_fault(
    gradgauge, project, monkeypatch
):
    (project / "full").touch()
    finished = gradgauge(*VERIFY, cwd=project)
    assert (finished.status, "kernel.cache: No space left" in finished.err) == (2, True)
    (project / "full").unlink()
    monkeypatch.setattr(measuring.files, "to_csv", None)
    finished = gradgauge(*VERIFY, cwd=project)
    assert finished.status == 2
    assert "internal error at" in finished.err
    assert stored(project / "out")[0]


def test_help_does_not_import_torch(tmp_path):
    code = "import sys\nfrom gradgauge.cli import main\ntry: main()\nfinally: print(*sys.modules)"
    (tmp_path / "probe.py").write_text(code)
    words = run_module("probe", "verify", "--help", cwd=tmp_path).stdout.split()
    assert "--jobs" in words
    assert not {"torch", "pandas", "numpy"} & set(words)
