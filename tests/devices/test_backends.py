"""Our side of the NPU and CUDA back ends, against fakes. No card has run any of this."""

import json
import os
import subprocess
import sys
import venv

import pytest
import torch

import gradgauge as package
from gradgauge.core.errors import UsageError
from gradgauge.devices import Cuda
from gradgauge.devices.npu import _check_versions
from gradgauge.gate.record import read_comparison
from gradgauge.integrations import asv_environment
from gradgauge.results.environment import describe_processor
from gradgauge.results.store import read_run
from support import commit_all, install_fake_npu, make_project, run_module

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
    monkeypatch.syspath_prepend(install_fake_npu(tmp_path / "site"))

    def invoke(mode, *arguments, suite=SUITE):
        monkeypatch.setenv("FAKE_NPU", mode)
        return gradgauge(*arguments, cwd=make_project(tmp_path, suite))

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
    times = card.query("variant == 'first'").set_index("metric").value
    assert {"time", "device_time"} <= set(times.index)
    assert "device_time" not in set(table.query("device == 'cpu'").metric)
    assert "cold" in finished.out
    assert ">cold<" in (tmp_path / "out/index.html").read_text()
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
    command = "run", "--quick", "--routine=entropy"
    assert run_module("gradgauge", *command, cwd=tmp_path, env=environment).returncode == 0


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
    newer = hasattr(torch.backends, "fp32_precision")
    setting = ("fp32_precision", "tf32") if newer else ("allow_tf32", True)
    before = getattr(torch.backends.cuda.matmul, setting[0])
    setattr(torch.backends.cuda.matmul, *setting)
    try:
        assert card.description()["switches"]["matmul_tf32"] is True
        assert describe_processor()["switches"]["float32_matmul_precision"] == "ieee" or not newer
    finally:
        setattr(torch.backends.cuda.matmul, setting[0], before)


def test_devices_lists_each_kind(gradgauge, tmp_path):
    lines = gradgauge("devices", cwd=tmp_path).out.splitlines()
    kinds = [line.partition(":")[0] for line in lines if not line.startswith(" ")]
    assert kinds == ["cpu", "cuda", "npu", "npu-standin", "xpu", "mps"]


def suite_of(**variants):
    """Each variant is the body of a function of x. It returns 2x unless it says otherwise."""
    bodies = "".join(f"def {n}(x):\n    {body}\n    return 2 * x\n" for n, body in variants.items())
    return f"""
import torch, warnings
from gradgauge import *
{bodies}
roles = {{name: "peer" if "peer" in name else "subject" for name in {[*variants]}}}
make = lambda generator: {{"x": torch.randn(15, generator=generator)}}
toy = FunctionRoutine(
    name="toy", oracle=lambda x: x + x, bound=Bound(norm=1e-4),
    variants=[Variant(name, globals()[name], role=role) for name, role in roles.items()],
    workloads=[Workload(f"w{{n}}", make) for n in range(4)],
)
"""


def stored(folder):
    return read_run(folder / "out/results.json").results


ON_THE_CARD = "--device=npu", "--dtype=float32", "--out=out"
POISON = "torch.npu.card.poisoned = True"


@pytest.mark.parametrize("command", [("verify",), ("run", "--quick", "--workload=w[01]")])
@pytest.mark.parametrize("poison", [POISON, f"{POISON}; torch.npu.synchronize()"])
def test_a_poisoned_card_costs_only_the_case_that_did_it(with_fake, tmp_path, command, poison):
    healthy = "torch.npu.synchronize()"
    suite = suite_of(before=healthy, bad_peer=poison, after=healthy)
    assert with_fake("works", *command, *ON_THE_CARD, suite=suite).status == 0
    statuses = {(result.variant, result.status) for result in stored(tmp_path)}
    assert statuses == {("before", "ok"), ("bad_peer", "error"), ("after", "ok")}
    reason = stored(tmp_path)[1].reason
    assert "bad_peer left npu:0 unusable: RuntimeError: device-side assert" in reason


def test_bits_are_compared_in_deterministic_mode_and_time_is_not(with_fake, tmp_path):
    unsteady = "import random; x = x * (1 + 1e-6 * random.random() * (not deterministic()))"
    suite = suite_of(sums=f"deterministic = torch.are_deterministic_algorithms_enabled; {unsteady}")
    for command, mode in ((["verify"], True), (["run", "--quick", "--workload=w0"], False)):
        assert with_fake("works", *command, *ON_THE_CARD, suite=suite).status == 0
        assert {result.switches["deterministic"] for result in stored(tmp_path)} == {mode}


def test_what_a_subject_does_to_the_card_is_seen(with_fake, tmp_path):
    unsteady = "import os; x = x * (1 + 1e-5 * int.from_bytes(os.urandom(4)) / 2**30)"
    suite = suite_of(
        plain="pass",
        draws="torch.rand(1, generator=torch.npu.card.generator)",
        racy=unsteady,
        excused=f"warnings.warn('put_ does not have a deterministic implementation'); {unsteady}",
        hf32="torch.npu.matmul.allow_hf32 = True",
    )
    finished = with_fake("works", "verify", *ON_THE_CARD, suite=suite)
    failed = {(r.variant, r.decisive_check.quantity) for r in stored(tmp_path) if r.status != "ok"}
    assert failed == {("draws", "global random state"), ("racy", "a second call")}
    plain, *_, hf32 = stored(tmp_path)[:5]
    assert (plain.switches["matmul_hf32"], hf32.switches["matmul_hf32"]) == (False, True)
    assert "had matmul_hf32=True in cases of: hf32" in finished.out


@pytest.mark.parametrize("command", [("verify",), ("run", "--quick")])
def test_cases_are_spread_over_the_cards(with_fake, tmp_path, monkeypatch, command):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,5,6")
    own_card = "import os; assert torch.npu.card.index == int(os.environ['GRADGAUGE_CARD'])"
    suite = suite_of(first=own_card, second=own_card)
    assert with_fake("works", *command, *ON_THE_CARD, "--cards=2", suite=suite).status == 0
    table = package.load(tmp_path / "out")
    assert set(table.card) == {"npu:0", "npu:1"}
    assert set(table.groupby("workload").card.nunique()) == {1}
    assert (set(table.device), len(stored(tmp_path))) == ({"npu"}, 8)


def test_the_gate_is_spread_over_the_cards(with_fake, tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "0,1")
    suite = suite_of(ours="import twice; return twice.twice(x)")
    (tmp_path / "twice.py").write_text("def twice(x):\n    return 2 * x\n")
    (tmp_path / ".gitignore").write_text("site\nout\n")
    commit_all(make_project(tmp_path, suite), "Right")
    (tmp_path / "twice.py").write_text("def twice(x):\n    return 3 * x\n")
    arguments = "compare", "HEAD", *ON_THE_CARD, "--cards=all", "--budget=0"
    finished = with_fake("works", *arguments, suite=suite)
    assert finished.status == 1, finished.err
    changes = read_comparison(tmp_path / "out/comparison.json").changes
    timed = [(c.head.setting.workload, c.base.card, c.head.card) for c in changes[:4]]
    assert timed == [(f"w{n}", f"npu:{n % 2}", f"npu:{n % 2}") for n in range(4)]
    assert all(change.regressions() for change in changes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cards=2"], "such as --device npu"),
        (["--cards=1", "--device=npu:0"], "without an index"),
        (["--cards=2", "--device=npu"], "from 1 to 1"),
        (["--cards=0,1", "--device=npu"], "ASCEND_RT_VISIBLE_DEVICES"),
        (["--cards=all", "--ray=auto"], "not both"),
    ],
)
def test_cards_that_cannot_be_had_are_refused(with_fake, arguments, message):
    finished = with_fake("works", "run", *arguments)
    assert finished.status == 2
    assert message in finished.err


def test_pytest_benchmark_waits_for_a_card_once_in_a_batch(tmp_path):
    site, project = install_fake_npu(tmp_path / "site"), make_project(tmp_path, suite_of(a="pass"))
    (project / "suite/conftest.py").write_text("from gradgauge.integrations.pytest_plugin import *")
    (project / "suite/test_suite.py").write_text(
        "import torch\ndef test_case(benchmark, gradgauge_case):\n    gradgauge_case(benchmark)\n"
        "    assert benchmark.extra_info['device_time'] and benchmark.stats.iterations > 5\n"
        "    assert torch.npu.card.waits < 4 * benchmark.stats.stats.rounds + 50\n"
    )
    environment = os.environ | {"PYTHONPATH": str(site), "FAKE_NPU": "works"}
    arguments = "suite", "--device", "npu", "--quick", "--workload=w0"
    finished = run_module("pytest", *arguments, cwd=project, env=environment)
    assert "1 passed" in finished.stdout, finished.stdout


@pytest.mark.parametrize("pinned", [None, torch.__version__, "1.0"])
def test_asvs_environment_borrows_the_hosts_torch_npu(tmp_path, monkeypatch, pinned):
    monkeypatch.setenv("PYTHONPATH", str(install_fake_npu(tmp_path / "site")))
    venv.create(tmp_path / "env")
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    if pinned:
        (site / "torch-0.dist-info").mkdir()
        (site / "torch-0.dist-info/METADATA").write_text(f"Name: torch\nVersion: {pinned}\n")
    said = [asv_environment.borrow(sys.executable, site) for _ in range(2)][-1]
    monkeypatch.delenv("PYTHONPATH")
    probe = "import importlib.util as u; print(all(map(u.find_spec, ['torch', 'torch_npu'])))"
    found = subprocess.check_output([tmp_path / "env/bin/python", "-c", probe], text=True)
    assert (found.strip(), "does not pin" in said) == (str(pinned != "1.0"), pinned == "1.0")
