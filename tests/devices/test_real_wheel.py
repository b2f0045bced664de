"""With the real torch-npu installed and no card: `nox -s npu`."""

import ast
import itertools
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from gradgauge.devices import base, npu
from gradgauge.results.store import read_run
from support import ROOT, run_module

spec = find_spec("torch_npu")
pytestmark = pytest.mark.skipif(spec is None, reason="needs torch-npu; run `nox -s npu`")
WHEEL = Path(spec.origin).parent if spec else None
ONE_CASE = ["--quick", "--routine=mode", "--workload=4096x18", "--variant=portable"]


def test_without_cann_the_cpu_still_works(tmp_path):
    bare = subprocess.run([sys.executable, "-c", "import torch"], capture_output=True, check=False)
    assert bare.returncode, "CANN seems to be installed; these tests are for a machine without it"
    assert run_module("gradgauge", "run", *ONE_CASE, "--out", tmp_path, cwd=ROOT).returncode == 0
    assert "set_env.sh" in run_module("gradgauge", "devices", cwd=ROOT).stdout
    refused = run_module("gradgauge", "run", "--device=npu", *ONE_CASE, cwd=ROOT)
    assert (refused.returncode, "libhccl.so" in refused.stderr) == (2, True)

    benchmark = ["pytest", "benchmarks", "--benchmark-only", *ONE_CASE]
    assert "1 passed" in run_module(*benchmark, cwd=ROOT).stdout
    refused = run_module(*benchmark, "--device=npu", cwd=ROOT)
    assert (refused.returncode, "libhccl.so" in refused.stdout) == (2, True)


def test_asv_runs_on_the_cpu_and_fails_on_the_absent_card(checkout, tmp_path):
    from support import commit_all

    settings = checkout / "pyproject.toml"
    settings.write_text(settings.read_text().replace('"npu-standin"]', '"npu"]'))
    commit_all(checkout, "Track a card")
    options = {"cwd": checkout, "env": os.environ | {"HOME": str(tmp_path)}}
    run_module("asv", "machine", "--yes", **options)
    for device, status in (("cpu", 0), ("npu", 2)):
        chosen = rf"--bench=^mode\.4096x18\.track_error\('portable'.*'{device}'"
        finished = run_module("asv", "run", "--python=same", "--show-stderr", chosen, **options)
        assert finished.returncode == status, finished.stdout
    assert "libhccl.so" in finished.stdout


def names_defined_in(*files):
    found = set()
    for node in itertools.chain(*(ast.parse(file.read_text()).body for file in files)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.add(node.name)
        elif isinstance(node, ast.Assign):
            found.update(target.id for target in node.targets if isinstance(target, ast.Name))
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                source = WHEEL / "npu" / f"{node.module}.py"
                if alias.name == "*" and node.level == 1 and source.is_file():
                    found |= names_defined_in(source)
                found.add(alias.asname or alias.name)
    return found


def test_every_name_that_we_call_is_in_the_wheel():
    source = "".join(Path(module.__file__).read_text() for module in (base, npu))
    used = set(re.findall(r"(?:backend|_torch_npu\.npu)\.([\w.]+)", source))
    assert {"synchronize", "utils.get_cann_version", "matmul.allow_hf32"} <= used
    public = names_defined_in(WHEEL / "npu/__init__.py")
    for name in used:
        owner, _, member = name.partition(".")
        if owner == "utils":
            assert member in names_defined_in(WHEEL / "npu/utils.py")
        else:
            assert owner in public
            assert not member or f'name == "{member}"' in (WHEEL / "npu/npu_config.py").read_text()
    assert "NpuFusedRMSprop" in names_defined_in(WHEEL / "optim/__init__.py")
    assert "__version__" in names_defined_in(WHEEL / "__init__.py")

    binaries = b"".join(
        file.read_bytes() for file in [*WHEEL.glob("_C*.so"), *WHEEL.glob("lib/libtorch_npu.so")]
    )
    for word in ("requested_bytes", "allocated_bytes", *npu._VARIABLES):
        assert word.encode() in binaries
    cautions = re.findall(rb"CAUTION: The operator '?aten::[ -~]+", binaries)
    # The others are about an ignored argument.
    fall_back = [b"CPU" in text for text in cautions]
    assert sum(fall_back) > 3
    assert [bool(npu.ANNOUNCEMENT.search(text.decode())) for text in cautions] == fall_back


def test_the_stand_in_names_what_the_wheel_lacks(tmp_path):
    arguments = ["--routine=log_esp", "--workload=ordinary", "--dtype=float32", "--out", tmp_path]
    finished = run_module("gradgauge", "verify", "--device=npu-standin", *arguments, cwd=ROOT)
    lacking = {each.variant: each.fallbacks for each in read_run(tmp_path / "results.json").results}
    assert lacking["portable"] is None
    assert "logcumsumexp" in lacking["torch"]
    assert "not in torch-npu's kernel table" in finished.stdout


def test_portable_subjects_need_nothing_that_the_wheel_lacks(gradgauge, tmp_path):
    cases = ["--variant=portable", "--dtype=float32", "--dtype=bfloat16", "--workload=ordinary*"]
    assert (
        gradgauge("verify", "--device=npu-standin", *cases, "--out", tmp_path, cwd=ROOT).status == 0
    )
    assert not any(each.fallbacks for each in read_run(tmp_path / "results.json").results)


def test_the_vendors_rmsprop_agrees_with_ours_over_all_its_options(tmp_path):
    script = shutil.copy(Path(__file__).with_name("vendor_rmsprop.py"), tmp_path)
    finished = subprocess.run(
        [sys.executable, script, WHEEL], capture_output=True, text=True, check=False
    )
    assert finished.returncode == 0, finished.stderr
    differences = [float(line) for line in finished.stdout.split()]
    assert len(differences) == 64
    assert 0 < max(differences) < 1e-5
