"""Helpers that several test files share."""

import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from gradgauge import Workload
from gradgauge.cases import Group, Setting
from gradgauge.engine import evaluate
from gradgauge.metrics.definitions import ACCURACY

ROOT = Path(__file__).parent.parent
FIXTURES = Path(__file__).parent / "fixtures"
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
BACKENDS = ["portable", "fused"]
needs_the_stand_in = pytest.mark.skipif(torch.__version__ < "2.10", reason="it needs torch 2.10")
# The bundled hard inputs that are empty, or whose answer is infinite or smaller than its bound.
UNCHECKED_IN_FLOAT32 = {
    **dict.fromkeys(("grda", "conjugate_gradient", "sever"), ()),
    **dict.fromkeys(("neglogp", "mode", "sample", "noise_mode", "topk_loss"), ("no_rows",)),
    "entropy": ("tiny", "small", "zeros", "no_rows"),
    "rmsprop": ("tiny", "tiny_full"),
    "log_esp": ("one_unmasked", "one_unmasked_1e9", "no_rows", "log_probabilities_k1"),
}


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=seeded(seed), dtype=torch.float64).to(dtype)


def checks_on(routine, inputs, options=None, dtype=torch.float32, variant="portable", **workload):
    """The harness's checks of one variant on these inputs."""
    given = Workload("given", lambda _: inputs, options or {}, **workload)
    setting = Setting(routine.name, "given", str(dtype).removeprefix("torch."), "cpu", 1)
    (result,) = evaluate(replace(routine, workloads=[given]), Group(setting, (variant,)), ACCURACY)
    assert result.checks, result.reason
    return result.checks


def verified(routine, workload, variant, dtype="float32", seed=0):
    """What `verify` makes of one case."""
    group = Group(Setting(routine.name, workload, dtype, "cpu", 1), (variant,), seed)
    return evaluate(routine, group, ACCURACY, thorough=True)[0]


def failures(checks):
    return [str(check) for check in checks if not check.passed]


def make_project(folder, declarations):
    """A user's project whose suite is this source."""
    (folder / "suite").mkdir(parents=True, exist_ok=True)
    (folder / "pyproject.toml").write_text('[tool.gradgauge]\nsuite = "suite"\n')
    (folder / "suite" / "toy.py").write_text(textwrap.dedent(declarations))
    return folder


def install_fake_npu(site):
    """A folder for the import path, in which tests/devices/fake_torch_npu.py is torch-npu."""
    if torch.__version__ < "2.10":
        pytest.skip("the fake rests on the stand-in, which needs torch 2.10")
    (information := site / "torch_npu-0.dist-info").mkdir(parents=True)
    (information / "METADATA").write_text(f"Name: torch-npu\nVersion: {torch.__version__}\n")
    (information / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:load\n")
    (information / "RECORD").write_text(f"torch_npu.py,,\n{information.name}/METADATA,,\n")
    shutil.copy(ROOT / "tests/devices/fake_torch_npu.py", site / "torch_npu.py")
    return site


def run_module(module, *arguments, cwd, **options):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600, **options)


def with_home(home):
    """Variables that keep asv's machine file out of the real home folder."""
    home.mkdir(exist_ok=True)
    for name in (".config", ".pip", ".cache"):
        (home / name).symlink_to(Path.home() / name)
    # asv starts pip a dozen times from a copy without bytecode, so let the first start write it.
    return os.environ | {"HOME": str(home), "PYTHONDONTWRITEBYTECODE": ""}


def lend_dependencies(environment):
    """To spare an install of torch. Path files are not read so, and our own install stays out."""
    (site,) = environment.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    command = ["git", *identity, "-C", str(folder), *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit_all(folder, subject):
    if not (folder / ".git").exists():
        git(folder, "init", "-q", "-b", "main")
    git(folder, "add", "-A")
    git(folder, "commit", "-q", "--allow-empty", "-m", subject)
    return git(folder, "rev-parse", "HEAD")
