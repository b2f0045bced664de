"""`gradgauge audit` and `gradgauge.audit`, from a script to the report and the saved cases."""

import json
import re
import shutil
import textwrap

import pytest
import torch
from tiny_models import build, train

import gradgauge as library
from gradgauge.reproducing.saved_case import read_case
from gradgauge.training.settings import step_range
from support import FIXTURES, ROOT, install_fake_npu, needs_the_stand_in, run_module

SQUARE = """
import torch

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2.0 * g * ctx.saved_tensors[0]
"""
KERNEL = """
import torch
from studies.audit.faults import ignoring_strides

right = torch.library.get_kernel("aten::mm", "PrivateUse1").call_boxed
library = torch.library.Library("aten", "IMPL")
wrong = lambda keys, *args: ignoring_strides(lambda *x: right(keys, *x), *args)
library.impl("mm", wrong, "PrivateUse1", with_keyset=True, allow_override=True)
"""
SCRIPT = """
import argparse, os
os.environ["OMP_NUM_THREADS"] = "1"
import torch
from tiny_models import build, train
from square import Square

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--device", default="cpu")
parser.add_argument("--fault", action="store_true")
given = parser.parse_args()
torch.manual_seed(0)
model, batch, optimizer = build("gpt", given.device)
model.norm.register_forward_hook(lambda module, args, output: Square.apply(output))
if given.fault:
    import kernel
print("loss", train(model, batch, optimizer, given.steps), torch.get_num_threads(), torch.rand(1))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("GRADGAUGE_CACHE", str(tmp_path / "cache"))
    shutil.copy(ROOT / "tests/audit/tiny_models.py", tmp_path)
    for name, text in (("train", SCRIPT), ("square", SQUARE), ("kernel", KERNEL)):
        (tmp_path / f"{name}.py").write_text(text)
    return tmp_path


def audit(folder, *arguments):
    return run_module("gradgauge", "audit", *arguments, cwd=folder)


def test_an_unchanged_script_passes_with_its_own_results_and_gives_its_inputs(folder, gradgauge):
    plain = run_module("train", "--steps", 4, cwd=folder).stdout
    done = audit(folder, "--save-inputs", "norm, optimizer", "train.py", "--steps", 4)
    assert done.returncode == 0, done.stdout + done.stderr
    assert plain.startswith("loss")
    assert plain in done.stdout
    assert "step 2 of 3" in done.stderr
    table = library.load(folder / "reports/audit")
    assert {"aten.tanh", "Square"} <= set(table.routine[table.status == "ok"])
    assert set(table.source) == {"audit"}
    inputs = folder / "reports/audit/inputs"
    for flags in (
        ("--function=torch.nn.functional:silu", f"--inputs={inputs / 'Language.norm.pt'}"),
        ("--optimizer=torch.optim:SGD", f"--inputs={inputs / 'optimizer.pt'}"),
    ):
        finished = gradgauge("verify", *flags, "--workload=captured", cwd=folder)
        assert finished.status == 0, finished.err


def replay(folder, output):
    command = re.search(r"replay: gradgauge (.*)", output)[1].split()
    return run_module("gradgauge", *command, cwd=folder)


def test_a_wrong_function_is_replayed_until_it_is_fixed(folder):
    (folder / "square.py").write_text(SQUARE.replace("2.0", "2.01"))
    done = audit(folder, "--steps=1", "--stop", "train.py", "--steps", 10**9)
    assert done.returncode == 1
    assert re.search(r"Square, backward.*at train.py:\d+", done.stdout, re.S)
    (case,) = (folder / "reports/audit/cases").iterdir()
    assert str(folder) not in case.read_text()
    assert replay(folder, done.stdout).returncode == 1
    (folder / "square.py").write_text(SQUARE)
    assert replay(folder, done.stdout).returncode == 0


@needs_the_stand_in
def test_a_kernel_of_the_stand_in_is_named_replayed_and_shrunk(folder):
    script = ("train.py", "--steps=1", "--device=npu", "--fault")
    done = audit(folder, "--device=npu-standin", *script)
    assert done.returncode == 1, done.stdout + done.stderr
    first = library.load(folder / "reports/audit").iloc[0]
    assert (first.routine, first.device, first.msprobe_grade) == (
        "aten.mm",
        "npu-standin",
        "below L0",
    )
    assert replay(folder, done.stdout).returncode == 1
    (smaller,) = (folder / "reports/audit/replay/cases").iterdir()
    assert read_case(smaller).elements <= 8 < read_case(folder / first.saved_case).elements


def test_a_cards_fallbacks_are_listed(folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(install_fake_npu(folder / "site")))
    monkeypatch.setenv("FAKE_NPU", "works")
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    lines = """
        import torch, torch_npu
        torch.ones(4, device="npu", requires_grad=True).div(2).erfinv().sum().backward()
    """
    (folder / "train.py").write_text(textwrap.dedent(lines))
    done = audit(folder, "train.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search("Fell back to the CPU: .*erfinv", done.stdout)


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ("print(1)", 2, "nothing was audited"),
        ("import torch; torch.ones(3).exp()", 2, "no training step"),
        ("import torch; torch.ones(3).exp(); 1 / 0", 2, "ZeroDivisionError"),
        ("import os, torch; torch.ones(3).exp(); os.abort()", 2, "crashed with SIGABRT"),
        ("import torch; assert torch.zeros(1).div(0).isfinite()", 1, "exit status 1"),
    ],
)
def test_a_script_that_breaks_or_does_not_train(folder, text, status, words):
    (folder / "train.py").write_text(text)
    done = audit(folder, "train.py")
    assert done.returncode == status
    assert words in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("python", "train.py"), "there is no script python"),
        (("--steps=0", "train.py"), "steps are a count"),
        (("--steps=5-2", "train.py"), "steps are a count"),
        (("--device=cuda", "train.py"), "chooses its own device"),
    ],
)
def test_bad_flags(folder, gradgauge, arguments, words):
    finished = gradgauge("audit", *arguments, cwd=folder)
    assert finished.status == 2
    assert words in finished.err


@pytest.mark.parametrize("steps", ["4-6", " 4 - 6", "4:6", "4..6", "4\u20136", range(4, 7)])
def test_a_range_as_people_type_it(steps):
    assert step_range(steps) == (4, 6)


def test_the_context_manager(tmp_path):
    with library.audit(tmp_path, steps=1, save_inputs="nonesuch") as found:
        train(*build("resnet"))
    assert (found.failures, found.passed) == ([], False)
    assert "nonesuch" in found.doubt
    with library.audit(tmp_path) as found:
        torch.tensor([-1.0]).sqrt()
    assert found.failures == ["aten.sqrt"]
    assert found.table.status.iloc[0] == "failed"
    assert "aten.sqrt" in (tmp_path / "index.html").read_text()


def test_a_stored_case_opens_and_a_damaged_one_is_refused(tmp_path, gradgauge):
    stored = FIXTURES / "recorded-call-v1.json"
    finished = gradgauge("verify", "--case", stored, cwd=tmp_path)
    assert finished.status == 1
    assert "NaN" in finished.out
    document = json.loads(stored.read_text())
    for change, words in (
        ({"args": {"self": {"torch": "load"}}}, "damaged"),
        ({"target": "os:getcwd"}, "no autograd Function"),
        ({"target": "aten.nonesuch.default"}, "cannot find"),
    ):
        (tmp_path / "case.json").write_text(json.dumps(document | change))
        finished = gradgauge("verify", "--case=case.json", cwd=tmp_path)
        assert finished.status == 2
        assert words in finished.err
