"""A first run lists extreme failures apart, and one flag makes today's failures known."""

import tomllib

import pytest
import torch

from gradgauge import assert_accurate, function_routine
from gradgauge.declarations.fingerprint import fingerprint

CODE = """
def length(x):
    return x.pow(8).sum(-1) ** (1 / 8){}

def trusted(x):
    return x.double().norm(8, dim=-1).to(x.dtype)
"""
FLAGS = ["--function=mine:length", "--against=mine:trusted", "--inputs=x.pt"]
FLAGS += ["--workload=captured,huge,zero_rows"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine.py").write_text(CODE.format(""))
    torch.save({"x": torch.randn(6, 8)}, tmp_path / "x.pt")
    return tmp_path


def test_failures_at_extreme_values_come_last_and_still_fail(gradgauge, folder):
    both = gradgauge("verify", *FLAGS, cwd=folder)
    places = map(both.out.index, ["float32, zero_rows", "only at extreme values", "float32, huge"])
    assert (both.status, (found := list(places)) == sorted(found)) == (1, True)
    assert "only at extreme values" in (folder / "reports/verify/index.html").read_text()
    assert gradgauge("verify", *FLAGS, "--skip=zero_rows", cwd=folder).status == 1


def test_written_failures_are_known_and_new_ones_are_not(gradgauge, folder):
    own = '\ufeff# Ours.\r\n[project]\r\nname = "mine"'
    (file := folder / "pyproject.toml").write_bytes(own.encode())
    file.chmod(0o640)
    assert gradgauge("verify", *FLAGS, "--write-known-failures", cwd=folder).status == 0
    written = file.read_bytes().decode()
    assert (written.startswith(own), file.stat().st_mode & 0o777) == (True, 0o640)
    assert tomllib.loads(written[1:])["tool"]["gradgauge"]["known_failures"]

    assert gradgauge("verify", *FLAGS, "--write-known-failures", cwd=folder).status == 0
    assert file.read_bytes().decode() == written
    (folder / "mine.py").write_text(CODE.format(" * 1.01"))
    assert gradgauge("verify", *FLAGS, cwd=folder).status == 1


@pytest.mark.parametrize("flag", ["--fail-fast", "--shard=1/2"])
def test_only_a_whole_run_writes_its_failures(gradgauge, folder, flag):
    refused = gradgauge("verify", *FLAGS, "--write-known-failures", flag, cwd=folder)
    assert (refused.status, (folder / "pyproject.toml").exists()) == (2, False)


@pytest.mark.filterwarnings("ignore:unchecked")
def test_a_quick_run_takes_no_long_axis():
    def subject(x):
        seen.append(x.numel())
        return x + x

    seen = []
    routine = function_routine(subject, [torch.randn(6, 8)], against=lambda x: 2 * x)
    assert_accurate(routine, quick=True)
    assert 48 < max(seen) < 1000


class MissingPackage:
    def __getattr__(self, name):
        raise ImportError("install it")


def test_a_placeholder_for_a_missing_package_has_a_fingerprint():
    assert fingerprint(MissingPackage()) != fingerprint(object())
