"""An audit and its replay start no script twice, leak nothing, and leave no process behind."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from studies.audit.faults import replace_kernel, scaled

from gradgauge.reproducing.saved_case import read_case
from gradgauge.results.loading import collect
from support import FIXTURES, run_module

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it needs file modes, signals and fork")
plants_kernels = pytest.mark.skipif(torch.__version__ < "2.9", reason="it needs get_kernel")

FUNCTION = """
import torch

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, label=""):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0], None
"""
OPERATOR = """
import torch

@torch.library.custom_op("mine::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x * x * (1 if x.dtype == torch.float64 else 1.01)
"""
KERNEL = """
import torch

library = torch.library.Library("aten", "IMPL")
library.impl("tanh", lambda x: x.sin() * (1 if x.dtype == torch.float64 else 1.01), "CPU")
"""
TRAINING = """
import os, sys, torch
with open("starts", "a") as starts:
    starts.write("x")
x = torch.randn(5, requires_grad=True)
(x + {}).sum().backward()
"""
APPLY = TRAINING.format("Square.apply(x, ' '.join([*sys.argv[1:], os.environ.get('KEY', '')]))")


def audit(folder, files, *arguments):
    """Return the case that an audit of the first file saves."""
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    done = run_module("gradgauge", "audit", next(iter(files)), *arguments, cwd=folder)
    assert done.returncode == 1, done.stdout + done.stderr
    (case,) = folder.glob("reports/audit/cases/*")
    return case


def mode(path):
    return path.stat().st_mode & 0o777


GUARDED = "\nif __name__ == '__main__':" + textwrap.indent(APPLY, "    ")
REPLAYS = {
    "a Function of the script": (2, {"train.py": FUNCTION + APPLY}),
    "a guarded script": (1, {"train.py": FUNCTION + GUARDED}),
    "a script that another imports": (2, {"main.py": "import train", "train.py": FUNCTION + APPLY}),
    "a module beside the script": (
        1,
        {"bin/train.py": "from ops import *" + APPLY, "bin/ops.py": FUNCTION + "print()"},
    ),
    "a module that imports the script": (
        2,
        {
            "train.py": "from ops import Square" + APPLY,
            "ops.py": FUNCTION + "import sys\nif 'train.py' not in sys.argv: import train",
        },
    ),
    "a kernel of the script": (2, {"train.py": KERNEL + TRAINING.format("x.detach().tanh()")}),
    "an operator of a module": (
        1,
        {
            "train.py": "from ops import *" + TRAINING.format("square(x.detach())"),
            "ops.py": OPERATOR,
        },
    ),
}


@pytest.mark.parametrize("name", REPLAYS)
def test_a_replay_never_starts_the_script(tmp_path, gradgauge, name):
    status, files = REPLAYS[name]
    finished = gradgauge("verify", "--case", audit(tmp_path, files), cwd=tmp_path)
    assert (tmp_path / "starts").read_text() == "x"
    assert finished.status == status, finished.out + finished.err
    assert ("Move the" in finished.err) == (status == 2)


@pytest.mark.parametrize(
    ("status", "files"),
    [
        (2, {"train.py": FUNCTION + APPLY}),
        (2, {"train.py": "import fit" + FUNCTION, "fit.py": TRAINING.format("x")}),
        (1, {"train.py": FUNCTION + GUARDED}),
    ],
)
def test_a_case_of_version_1_never_starts_the_script(tmp_path, gradgauge, status, files):
    stored = json.loads((FIXTURES / "recorded-call-v1.json").read_text())
    x = stored["args"]["self"]
    stored |= {"routine": "Square", "target": "train:Square", "kind": "derivative"}
    stored |= {"args": {"x": x | {"requires_grad": True}}, "state": {"value": x}}
    for name, text in (files | {"case.json": json.dumps(stored)}).items():
        (tmp_path / name).write_text(text)
    finished = gradgauge("verify", "--case=case.json", cwd=tmp_path)
    assert not (tmp_path / "starts").exists()
    assert finished.status == status, finished.out + finished.err


def test_no_argument_or_environment_value_is_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "secret-of-the-environment")
    audit(tmp_path, {"train.py": FUNCTION + APPLY}, "--token=secret-argument")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if b"secret-" in path.read_bytes()] == []


@pytest.mark.parametrize("command", ["audit", "replay"])
def test_command_lines_of_an_earlier_release_are_removed(tmp_path, gradgauge, audited, command):
    (notes := tmp_path / "cache/scripts").mkdir(parents=True)
    for name in ("0123456789ab.json", "mine.json"):
        (notes / name).write_text("{}")
    if command == "replay":
        gradgauge("verify", "--case", FIXTURES / "recorded-call-v1.json", cwd=tmp_path)
    else:
        with audited():
            pass
    assert [path.name for path in notes.iterdir()] == ["mine.json"]


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("git+https://me:secret@example.invalid/g@v1", "git+https://example.invalid/g@v1"),
        ("https://secret@example.invalid/g.zip?key=secret", "https://example.invalid/g.zip"),
        ("git+ssh://git@example.invalid/g", "git+ssh://git@example.invalid/g"),
        ("git+https://${TOKEN}@example.invalid/g", "git+https://${TOKEN}@example.invalid/g"),
    ],
)
def test_init_writes_no_credentials(tmp_path, gradgauge, given, written):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/__init__.py").touch()
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "toy"\nversion = "1"\n')
    assert gradgauge("init", "--from", given, cwd=tmp_path).status == 0
    for name in ("asv.conf.json", ".github/workflows/gradgauge.yml"):
        assert f"@ {written}'" in (tmp_path / name).read_text()


def test_saved_inputs_are_for_the_owner_alone(tmp_path, audited):
    with audited(save_inputs=["Linear"]):
        torch.nn.Linear(3, 2)(torch.ones(3))
    assert (mode(tmp_path / "inputs"), mode(tmp_path / "inputs/Linear.pt")) == (0o700, 0o600)


@plants_kernels
def test_a_shared_case_has_no_real_value(audited):
    table, tokens = torch.randn(100, 2), torch.randint(70, 100, (12,))
    kernel = replace_kernel("index_select", scaled(1.01))
    with audited() as found:
        table.index_select(0, tokens)
    kernel._destroy()
    path = Path(found.results[0].saved_case)
    case = read_case(path)
    assert path.parent.name == "cases"
    assert not torch.isin(case.call.args["self"], table).any()
    assert not torch.isin(case.call.args["index"], tokens).any()
    assert case.finding != found.results[0].reason


RARE = """
import torch

@torch.library.custom_op("mine::rare", mutates_args=())
def rare(x: torch.Tensor) -> torch.Tensor:
    return x + (x == 1.2345).float() * (x.dtype == torch.float32)
"""


def test_a_fault_of_the_real_values_alone_is_kept_private(tmp_path, gradgauge):
    (tmp_path / "ops.py").write_text(RARE)
    call = "rare(torch.tensor([1.2345, 2, 3, 4, 5]))"
    (tmp_path / "train.py").write_text("from ops import *" + TRAINING.format(call))
    done = run_module("gradgauge", "audit", "train.py", cwd=tmp_path)
    assert "holds real values" in done.stdout
    (case,) = tmp_path.glob("reports/audit/private/*")
    finished = gradgauge("verify", "--case", case, "--out=reports/audit", cwd=tmp_path)
    assert finished.status == 1
    assert "holds real values" in finished.out
    (smaller,) = tmp_path.glob("reports/audit/replay/private/*")
    assert {(mode(each.parent), mode(each)) for each in (case, smaller)} == {(0o700, 0o600)}
    assert not list(tmp_path.rglob("cases"))
    assert collect([tmp_path / "reports/audit"])[2] == []  # It is not taken for a file of results.


def test_real_values_of_version_1_leave_the_shared_folder(tmp_path, gradgauge, audited):
    (old := tmp_path / "cases/old.json").parent.mkdir()
    old.write_bytes((FIXTURES / "recorded-call-v1.json").read_bytes())
    real = read_case(old).call.args["self"]
    assert gradgauge("verify", "--case", old, "--out=replay", cwd=tmp_path).status == 1
    (smaller,) = tmp_path.glob("replay/cases/*")
    assert json.loads(smaller.read_text())["generated"]
    assert not torch.isin(read_case(smaller).call.args["self"], real).any()
    with audited():
        pass
    assert not old.exists()
    assert mode(tmp_path / "private/old.json") == 0o600


STUBBORN = """
import os, signal, subprocess, sys, time
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
sleep = [sys.executable, "-c", "import time; time.sleep(300)"]
options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
children = [subprocess.Popen(sleep, env=env, **options).pid for env in (None, {})]
print(os.getpid(), *children, flush=True)
time.sleep(int(sys.argv[1]))
"""


def still_running(processes):
    """Return those that do not end by themselves, and end them."""
    left = []
    for process in psutil.wait_procs(processes, timeout=20)[1]:
        with suppress(psutil.Error):
            left += [process] * (process.status() != psutil.STATUS_ZOMBIE)
            process.kill()
    return left


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_killing_the_audit_ends_the_script_and_its_children(tmp_path, name):
    (tmp_path / "train.py").write_text(STUBBORN)
    command = [sys.executable, "-m", "gradgauge", "audit", "train.py", "300"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        family = [psutil.Process(int(pid)) for pid in process.stdout.readline().split()]
        process.send_signal(getattr(signal, name))
        assert len(family) == 3
        assert not still_running(family)


def test_an_audit_that_ends_by_itself_spares_what_the_script_left_running(tmp_path):
    (tmp_path / "train.py").write_text(STUBBORN)
    done = run_module("gradgauge", "audit", "train.py", 0, cwd=tmp_path)
    children = [psutil.Process(int(pid)) for pid in done.stdout.split()[1:3]]
    states = [child.status() for child in children]
    for child in children:
        child.kill()
    assert psutil.STATUS_ZOMBIE not in states


FORKING = """
import os, torch

parent = None

def fork_once():
    global parent
    if parent is None:
        parent = os.getpid()
        open("forked", "w").close()
        if child := os.fork():
            os.waitpid(child, 0)
    elif parent != os.getpid():
        open("carried-on", "w").close()
        os._exit(0)

def double(x):
    fork_once()
    return 2 * x

class Descent(torch.optim.SGD):
    def step(self, closure=None):
        fork_once()
        return super().step(closure)
"""


@pytest.mark.parametrize(
    "command",
    [
        "-m gradgauge verify --function=forking:double --inputs=x.pt --workload=captured",
        "check.py",
    ],
)
def test_a_subject_that_forks_does_not_carry_on_twice(tmp_path, command):
    (tmp_path / "forking.py").write_text(FORKING)
    torch.save({"x": torch.randn(4, 4)}, tmp_path / "x.pt")
    lines = """
        import gradgauge, torch, forking
        routine = gradgauge.optimizer_routine(forking.Descent, against=torch.optim.SGD)
        gradgauge.assert_accurate(routine, workload=routine.workloads[0].name, dtype="float32")
    """
    (tmp_path / "check.py").write_text(textwrap.dedent(lines))
    done = subprocess.run([sys.executable, *command.split()], cwd=tmp_path, capture_output=True)
    assert (tmp_path / "forked").exists()
    assert not (tmp_path / "carried-on").exists()
    assert done.returncode == 0, done.stderr


def test_a_scripts_fork_takes_no_part_in_the_audit(tmp_path):
    lines = """
        import os, torch
        x = torch.nn.Parameter(torch.ones(3))
        optimizer = torch.optim.SGD([x])
        if child := os.fork():
            os.waitpid(child, 0)
        for _ in range(3):
            x.sum().backward()
            optimizer.step()
        print("finished", flush=True)
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(lines))
    done = run_module("gradgauge", "audit", "--stop", "train.py", cwd=tmp_path)
    assert done.returncode == 0
    assert done.stdout.count("finished") == 1  # The fork's, which --stop does not concern.
