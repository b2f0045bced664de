"""What cards do differently from the CPU. None of this runs on a card."""

import json
import os
import socket
from pathlib import Path

import pytest
import torch
from studies.audit.imitation import card, cuda_attention

from gradgauge.checkup.parts import anonymous
from gradgauge.reports.audit import coverage
from support import ROOT, install_fake_npu, needs_the_stand_in, run_module

aten = torch.ops.aten


@needs_the_stand_in
def test_an_imitated_910b():
    done = run_module("pytest", "-q", Path(__file__).with_name("on_an_imitated_card.py"), cwd=ROOT)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize(("dtype", "gain"), [(torch.float32, 1.001), (torch.bfloat16, 1.02)])
def test_cudas_attention(audited, monkeypatch, kind, dtype, gain):
    monkeypatch.setattr("gradgauge.training.ledger.Ledger.save_failures", lambda *_: [])
    names = [f"{kind}_attention", f"{kind}_attention_backward"]
    operator = getattr(aten, f"_scaled_dot_product_{names[0]}")
    q, k, v = (torch.randn(2, 2, 48, 16, dtype=dtype, requires_grad=True) for _ in range(3))
    extra = () if kind == "flash" else (torch.randn(2, 2, 48, 48, dtype=dtype), True)
    for factor, status in ((1, "ok"), (gain, "failed")):
        monkeypatch.setattr(card, "gains", dict.fromkeys(names, factor))
        with cuda_attention(), audited() as found:
            mixed = operator(q, k, v, *extra, 0.0, kind == "flash", scale=0.3)[0]
            mixed.backward(torch.randn_like(mixed))
        own = [each for name in names for each in found.of(f"aten._scaled_dot_product_{name}")]
        assert [result.status for result in own] == [status] * 2, own[0].reason
        assert coverage(found.runs[-1].environment["audit"]) == 1


def test_an_lstm_on_the_cpu_has_an_oracle(audited):
    model = torch.nn.LSTM(6, 8, 2, bidirectional=True)
    with audited() as found:
        output, (_, cell) = model(torch.randn(5, 3, 6))
        (output.square().sum() + cell.sum()).backward()
    assert found.failures == []
    assert coverage(found.runs[-1].environment["audit"]) == 1


def test_an_oracle_for_an_operator_of_ones_own(audited, tmp_path, monkeypatch):
    def kernel(x, y):
        if x.dtype != torch.float32:
            raise TypeError("float32 only")
        return 1.01 * x @ y

    with torch.library._scoped_library("own", "DEF") as library:
        library.define("matmul(Tensor x, Tensor y) -> Tensor")
        library.impl("matmul", kernel, "CPU")
        for folder, status in (("without", "unchecked"), ("with", "failed")):
            (tmp_path / folder).mkdir()
            table = '[tool.gradgauge.oracles]\nown.matmul = "torch:mm"' * (folder == "with")
            (tmp_path / folder / "pyproject.toml").write_text(table)
            monkeypatch.chdir(tmp_path / folder)
            with audited() as found:
                torch.ops.own.matmul(torch.randn(8, 8), torch.randn(8, 8))
            assert found.of("own.matmul")[0].status == status
            assert coverage(found.runs[-1].environment["audit"]) == (folder == "with")


GELU = """
import torch, torch_npu
library = torch.library.Library("aten", "IMPL")
tanh = lambda x, **_: torch.nn.functional.gelu(x.cpu(), approximate="tanh").to("npu")
library.impl("gelu", tanh, "PrivateUse1", allow_override=True)
torch.nn.functional.gelu(torch.randn(99).to("npu").requires_grad_()).sum().backward()
"""
README = """
import gradgauge, torch
mine, trusted = lambda x: x * x.sigmoid(), torch.nn.functional.silu
routine = gradgauge.function_routine(mine, [torch.randn(64, 128)], against=trusted)
gradgauge.assert_accurate(routine, device="npu", workload="captured")
"""


@pytest.fixture
def fake_npu(tmp_path):
    site = install_fake_npu(tmp_path / "site")
    return os.environ | {"PYTHONPATH": str(site), "FAKE_NPU": "works"}


@pytest.mark.parametrize(("compatible", "status"), [("0", 0), ("1", 1)])
def test_gelu_in_its_tanh_form_is_a_warning_unless_it_is_turned_off(
    tmp_path, fake_npu, compatible, status
):
    (tmp_path / "train.py").write_text(GELU)
    variables = {"TORCH_NPU_USE_COMPATIBLE_IMPL": compatible, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    done = run_module("gradgauge", "audit", "train.py", cwd=tmp_path, env=fake_npu | variables)
    assert (done.returncode, "in its tanh form" in done.stdout) == (status, not status), done.stdout
    stored = json.loads((tmp_path / "reports/audit/results.json").read_text())
    switches = stored["environment"]["accelerators"]["npu"]["switches"]
    assert switches["TORCH_NPU_USE_COMPATIBLE_IMPL"] == compatible


def test_the_readmes_example_on_a_card_that_is_loaded_after_a_backward_pass(tmp_path, fake_npu):
    (tmp_path / "example.py").write_text(README)
    done = run_module("example", cwd=tmp_path, env=fake_npu)
    assert done.returncode == 0, done.stderr


@needs_the_stand_in
def test_the_check_of_a_card_on_the_stand_in(gradgauge, tmp_path):
    done = gradgauge("devices", "--check", " NPU-standin", cwd=tmp_path)
    assert done.status == 0, done.out + done.err
    text = (tmp_path / "gradgauge-check.json").read_text()
    statuses = {part["name"]: part["status"] for part in json.loads(text)["parts"]}
    assert {name for name, status in statuses.items() if status != "held"} == {
        "events agree with the clock",
        "memory is counted in requested bytes",
        "accuracy of the Triton kernels",
    }
    assert not any(private in text for private in ("/tmp", str(ROOT), f'"{socket.gethostname()}"'))


def test_the_check_finds_a_wrong_assumption(tmp_path, fake_npu):
    done = run_module("gradgauge.checkup.assumptions", "npu", cwd=tmp_path, env=fake_npu)
    failed = [
        name
        for name, status, _ in map(json.loads, done.stdout.split("\n")[1::2])
        if status != "held"
    ]
    assert {"events agree with the clock", "memory is counted in requested bytes"} <= set(failed)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["npu"], "torch-npu is not installed"),
        (["cpu"], "takes a card"),
        (["cuda", "--out=mine"], "will not replace"),
    ],
)
def test_a_check_that_cannot_start(gradgauge, tmp_path, arguments, words):
    (tmp_path / "mine").write_text("mine")
    done = gradgauge("devices", "--check", *arguments, cwd=tmp_path)
    assert (done.status, words in done.err) == (2, True), done.err
    assert ((tmp_path / "mine").read_text(), list(tmp_path.glob("*.json"))) == ("mine", [])


def test_paths_and_the_hosts_name_are_removed(monkeypatch):
    monkeypatch.setenv("GRADGAUGE_MACHINE", "rack-7")
    text = r"on rack-7, at /opt/me/lib/a.py:3 and C:\Users\me\b.py, 3/4 of cuda/npu"
    assert anonymous(text) == "on (removed), at a.py:3 and b.py, 3/4 of cuda/npu"
