"""Our side of the NPU and CUDA back ends, against fakes. No card has run any of this."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import gradgauge as package
from gradgauge.devices import Cuda
from gradgauge.devices.npu import _check_versions
from gradgauge.errors import UsageError
from gradgauge.results.environment import describe_processor
from support import make_project, run_module

SUITE = """
import torch
from gradgauge import *

toy = FunctionRoutine(
    name="toy", oracle=lambda x: x.erfinv(), bound=Bound(absolute=1e-5),
    variants=[
        Variant("first", lambda x: x.erfinv(), role="subject"),
        Variant("second", lambda x: x.erfinv()),
        Variant("host_only", lambda x: x.erfinv(), devices=("cpu",)),
    ],
    workloads=[Workload("w", lambda _: {"x": torch.ones(15) / 2}, {}, ("float32", "bfloat16"))],
)
"""


@pytest.fixture
def with_fake(gradgauge, tmp_path, monkeypatch):
    project, site = make_project(tmp_path, SUITE), tmp_path / "site"
    (information := site / "torch_npu-0.dist-info").mkdir(parents=True)
    (information / "METADATA").write_text(f"Name: torch-npu\nVersion: {torch.__version__}\n")
    (information / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:load\n")
    shutil.copy(Path(__file__).with_name("fake_torch_npu.py"), site / "torch_npu.py")

    monkeypatch.syspath_prepend(site)

    def invoke(mode, *arguments):
        monkeypatch.setenv("FAKE_NPU", mode)
        return gradgauge(*arguments, cwd=project)

    return invoke


def test_cpu_and_npu_in_one_run(with_fake, tmp_path):
    finished = with_fake("works", "run", "--device=cpu", "--device=npu", "--out=out")
    assert finished.status == 0, finished.err
    assert "cpu, 1 thread / npu" in finished.out
    table = package.load(tmp_path / "out")
    card = table.query("device == 'npu' and dtype == 'float32'")
    assert set(card.variant) == {"first", "second"}
    assert set(card.fallbacks) == {"erfinv"}  # Although it is announced only once.
    assert set(card.query("metric == 'peak_memory'").value) == {60}
    assert set(table.query("device == 'npu' and dtype == 'bfloat16'").reason) == {
        "Fake910A has no bfloat16"
    }
    assert table.query("dtype == 'float32'").checksum.nunique() == 1
    stored = json.loads((tmp_path / "out/results.json").read_text())["environment"]
    assert stored["accelerators"]["npu"]["versions"]["CANN"] == "9.0"
    assert stored["accelerators"]["npu"]["switches"]["inf_and_nan"] is False


@pytest.mark.parametrize(
    ("mode", "device", "remedy"),
    [
        ("no CANN", "npu", "set_env.sh"),
        ("no card", "npu", "npu-smi"),
        ("crashes", "npu", "SIGABRT"),
        ("works", "npu:1", "numbered 0 to 0"),
    ],
)
def test_an_absent_card_is_refused_with_the_remedy(with_fake, tmp_path, mode, device, remedy):
    finished = with_fake(mode, "run", "--device=cpu", "--device", device)
    assert finished.status == 2
    assert remedy in finished.err
    assert "Traceback" not in finished.err
    assert not (tmp_path / "reports").exists()


def test_without_cann_the_cpu_still_works(with_fake, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "FAKE_NPU": "no CANN"}
    assert run_module("gradgauge", "run", "--quick", cwd=tmp_path, env=environment).returncode == 0


def test_a_torch_of_another_version_is_named(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "2.1.0.post3")
    with pytest.raises(UsageError, match=r"torch-npu 2\.1\.0\.post3 needs torch 2\.1, and this is"):
        _check_versions("npu")


def test_cuda_records_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    for name, answer in (("is_available", True), ("device_count", 2), ("get_device_name", "Fake")):
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    card = Cuda("cuda:1")
    assert (card.place, card.description()["switches"]["matmul_tf32"]) == ("cuda:1", False)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        assert card.description()["switches"]["matmul_tf32"] is True
        assert describe_processor()["switches"]["float32_matmul_precision"] == "ieee"
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"


def test_devices_lists_each_kind(gradgauge, tmp_path):
    lines = gradgauge("devices", cwd=tmp_path).out.splitlines()
    kinds = [line.partition(":")[0] for line in lines if not line.startswith(" ")]
    assert kinds == ["cpu", "cuda", "npu", "npu-standin"]
