"""On a real Ray cluster of two nodes with fake cards: `nox -s cluster`.

Ray calls its makers even with statistics off, so these run only where there is no network.
"""

import json
import os
import secrets
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch

import gradgauge
from gradgauge.gate.record import read_comparison
from gradgauge.results.store import read_run
from support import commit_all, install_fake_npu, make_project, run_module

pytestmark = pytest.mark.skipif(
    not find_spec("ray") or [name for _, name in socket.if_nameindex()] != ["lo"],
    reason="needs Ray, and a network of nothing but loopback; run `nox -s cluster`",
)
ADDRESS = "127.0.0.1:6399"
SUITE = """
import torch
from gradgauge import *

toy = FunctionRoutine(
    name="toy", oracle=lambda x: x + x, bound=Bound(),
    variants=[Variant("right", "mine:right", role="subject")]
    + [Variant(name, f"mine:{name}") for name in ("wrong", "crashes")],
    workloads=[Workload(f"w{n}", lambda g: {"x": torch.randn(15, generator=g)}) for n in range(8)],
)
"""
MINE = """
import os, time

def right(x):
    if mark := os.environ.get("STALL_AND_MARK"):
        if os.path.exists(f"{mark}.wanted"):
            open(mark, "w").close()
            time.sleep(600)
    return 2 * x

def wrong(x):
    return 3 * x

def crashes(x):
    os.abort()
"""


def end(process):
    with suppress(psutil.Error):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                each.kill()
    process.wait()


@contextmanager
def node(name, arguments, hidden, variables):
    """It sees an empty folder in place of `hidden`, as a host with a disk of its own would."""
    start = [
        Path(sys.executable).with_name("ray"),
        "start",
        "--block",
        "--node-ip-address=127.0.0.1",
    ]
    start += ["--num-cpus=1", '--resources={"NPU": 1}', "--object-store-memory=200000000"]
    script = f"mount -t tmpfs none {shlex.quote(str(hidden))} && exec "
    script += shlex.join(map(str, [*start, "--disable-usage-stats", *arguments]))
    process = psutil.Popen(
        ["unshare", "--mount", "sh", "-c", script],
        env=variables | {"GRADGAUGE_MACHINE": name, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        cwd="/",
    )
    try:
        assert any(b"Ray runtime started" in line for line in process.stdout)
        yield process
    finally:
        end(process)


class Cluster:
    def __init__(self, private, mark, second, variables):
        self.private, self.mark, self.second, self.variables = private, mark, second, variables

    def project(self, name):
        project = make_project(self.private / name, SUITE)
        (project / "mine.py").write_text(MINE)
        (project / ".gitignore").write_text("here\nthere\n__pycache__\n")
        return project

    def both(self, project, *arguments):
        """Runs the command here and on the cluster, into folders of those names."""
        finished = [
            run_module("gradgauge", *arguments, *where, cwd=project, env=self.variables)
            for where in (["--out=here"], ["--out=there", "--ray", ADDRESS])
        ]
        assert finished[0].returncode == finished[1].returncode, finished[1].stderr
        return finished[1]


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (private := folder / "d").mkdir()
        site, mark = install_fake_npu(folder / "site"), folder / "stalled"
        variables = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "FAKE_NPU": "works"}
        variables |= {"PYTHONPATH": str(site), "RAY_TMPDIR": name}
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        head = ["--head", "--port=6399", "--include-dashboard=false"]
        stalling = variables | {"STALL_AND_MARK": str(mark)}
        with (
            node("first", head, private, variables),
            node("second", [f"--address={ADDRESS}"], private, stalling) as second,
        ):
            yield Cluster(private, mark, second, variables | {"TMPDIR": str(private)})


def verdicts(folder):
    return [(r.key, r.status, r.reason) for r in read_run(folder / "results.json").results]


@pytest.mark.parametrize("command", [["verify"], ["run", "--quick", "--workload=w[0-3]"]])
def test_the_verdicts_are_a_local_runs(cluster, command):
    project = cluster.project(command[0])
    finished = cluster.both(project, *command, "--device=npu", "--dtype=float32")
    assert finished.returncode == 0
    assert verdicts(project / "there") == verdicts(project / "here")
    table = gradgauge.load(project / "there")
    assert set(table.machine) == {"first", "second"}
    assert set(table.groupby("workload").machine.nunique()) == {1}
    assert "Measured on these hosts: first (Fake910A" in finished.stdout


def test_a_host_that_runs_no_node(cluster):
    project, arguments = cluster.project("away"), ["verify", "--device=npu", "--dtype=float32"]
    run_module("gradgauge", *arguments, "--out=here", cwd=project, env=cluster.variables)
    # It sees neither the nodes' processes nor their sockets.
    script = 'mount -t tmpfs none "$RAY_TMPDIR/ray" && exec "$@"'
    away = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", script, "sh"]
    command = [*away, sys.executable, "-m", "gradgauge", *arguments, "--out=there"]
    subprocess.run(
        [*command, "--ray", ADDRESS], cwd=project, env=cluster.variables, check=True, timeout=300
    )
    assert verdicts(project / "there") == verdicts(project / "here")


def test_a_function_and_its_inputs_reach_the_nodes(cluster):
    project = cluster.project("function")
    torch.save({"x": torch.randn(4, 5)}, cluster.private / "inputs.pt")
    flags = "--function=mine:wrong", "--against=mine:right", "--inputs=../inputs.pt"
    assert cluster.both(project, "verify", *flags, "--dtype=float32").returncode == 1
    assert verdicts(project / "there") == verdicts(project / "here")


@pytest.mark.parametrize(("answer", "status"), [("x + x", 0), ("2.01 * x", 1)])
def test_each_of_the_gates_pairs_stays_on_one_host(cluster, answer, status):
    project = cluster.project(f"gate{status}")
    commit_all(project, "Right")
    (project / "mine.py").write_text(MINE.replace("2 * x", answer))
    arguments = "compare", "HEAD", "--device=npu", "--dtype=float32", "--budget=0"
    finished = cluster.both(project, *arguments)
    assert finished.returncode == status
    here, there = (
        read_comparison(project / f"{x}/comparison.json").changes for x in ("here", "there")
    )
    assert [(c.key, c.regressions(), c.doubt) for c in here] == [
        (c.key, c.regressions(), c.doubt) for c in there
    ]
    assert {(c.base.host, c.head.host) for c in there} == {("first",) * 2, ("second",) * 2}
    assert "on second npu:0" in finished.stdout


@pytest.mark.parametrize(
    ("device", "message"), [("cuda", "has the resource GPU"), ("npu:0", "chooses the card itself")]
)
def test_a_device_that_the_cluster_cannot_give_is_refused(cluster, device, message):
    arguments = "verify", f"--device={device}", "--ray", ADDRESS
    finished = run_module("gradgauge", *arguments, cwd=cluster.project("x"), env=cluster.variables)
    assert (finished.returncode, message in finished.stderr) == (2, True), finished.stderr


def test_a_node_that_is_killed_loses_and_doubles_no_case(cluster):
    project, arguments = cluster.project("killed"), ["verify", "--device=npu", "--dtype=float32"]
    run_module("gradgauge", *arguments, "--out=here", cwd=project, env=cluster.variables)
    cluster.mark.with_suffix(".wanted").touch()
    command = [sys.executable, "-m", "gradgauge", *arguments, "--out=there", "--ray", ADDRESS]
    with subprocess.Popen(command, cwd=project, env=cluster.variables) as running:
        while not cluster.mark.exists():  # Until the second node is in the middle of a case.
            assert running.poll() is None
            time.sleep(0.1)
        end(cluster.second)
        assert running.wait(600) == 0
    assert verdicts(project / "there") == verdicts(project / "here")
    cases = json.loads((project / "there/results.json").read_text())["cases"]
    assert {case["host"] for case in cases} == {"first"}
