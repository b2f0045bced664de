"""The choice of a back end, where Triton cannot run. tests/interpreted has its kernels."""

import subprocess
import sys

import pytest
import torch

from gradgauge import UsageError, assert_accurate
from gradgauge.declarations.suite import load_suite
from gradgauge_impl import GRDA, CategoricalPd, FusedRMSprop, _backend, log_esp
from support import ROOT, randn


def step(build):
    weight = torch.ones(3)
    weight.grad = torch.ones(3)
    build([weight], backend="triton").step()


@pytest.mark.parametrize(
    "call",
    [
        lambda: step(FusedRMSprop),
        lambda: step(GRDA),
        lambda: CategoricalPd(randn(2, 3), backend="triton").entropy(),
        lambda: CategoricalPd(randn(3), backend="triton").neglogp(torch.tensor(0)),
    ],
)
def test_asking_for_triton_where_it_cannot_run_gives_the_reason(call):
    with pytest.raises(ValueError, match=r"Install gradgauge\[triton\]|a tensor is on cpu"):
        call()


def test_a_routine_without_a_triton_kernel_says_so():
    with pytest.raises(ValueError, match="log_esp has no such kernel"):
        log_esp(randn(2, 5), 2, backend="triton")


def test_auto_takes_triton_only_on_a_kind_of_device_that_is_verified(monkeypatch):
    monkeypatch.setitem(_backend._OF_THE_DEVICE, "triton", lambda tensor: None)
    monkeypatch.setitem(_backend.VERIFIED_ON, "fused", ())
    assert _backend.choose("entropy", "auto", randn(3)) == "portable"
    monkeypatch.setitem(_backend.VERIFIED_ON, "triton", ("cpu",))
    assert _backend.choose("entropy", "auto", randn(3)) == "triton"
    assert _backend.choose("sample", "auto", randn(3)) == "portable"


def test_the_library_does_not_import_triton(tmp_path):
    (tmp_path / "triton.py").write_text("raise SystemExit(3)")
    code = "import torch, gradgauge_impl as g; g.CategoricalPd(torch.ones(3)).entropy()"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False).returncode == 0


def test_the_subject_is_left_out_here_unless_it_is_named(gradgauge, tmp_path):
    assert "triton" not in gradgauge("list", "--routine=entropy", cwd=ROOT).out
    flags = "--routine=entropy", "--workload=ordinary", "--variant=triton", "--out", tmp_path
    named = gradgauge("verify", *flags, cwd=ROOT)
    assert (named.status, "it needs" in named.err) == (2, True)


def test_assert_accurate_leaves_it_out_too():
    entropy = load_suite(ROOT / "benchmarks").routines["entropy"]
    assert_accurate(entropy, workload="ordinary", dtype="float32")
    with pytest.raises(UsageError, match="it needs"):
        assert_accurate(entropy, variant="triton", workload="ordinary")
