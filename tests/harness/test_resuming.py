"""`--resume` never mixes the results of two versions of a package."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

import gradgauge as package
from gradgauge.results.watching import present_digest
from support import ROOT, lend_dependencies, make_project

SUITE = """
import torch
from gradgauge import *

def subject(x):
    import library
    return library.scale(x)

toy = FunctionRoutine(
    name="toy", oracle=lambda x: x + x, bound=Bound(), usual_dtypes=("float32",),
    variants=[Variant("ours", subject, role="subject")],
    workloads=[Workload(f"w{n}", lambda _, n=n: {"x": torch.full((9,), n + 0.0)}) for n in (1, 2)],
)
"""
LIBRARY = """
from pathlib import Path
def scale(x):
    return x * int(Path(__file__).with_name("factor").read_text())
"""


def write_library(folder, factor, source=LIBRARY):
    shutil.rmtree(folder / "library", ignore_errors=True)
    (folder / "library").mkdir(parents=True)
    (folder / "library/__init__.py").write_text(source)
    (folder / "library/factor").write_text(str(factor))


@pytest.fixture
def site(tmp_path):
    venv.create(tmp_path / "env", symlinks=os.name == "posix")
    lend_dependencies(tmp_path / "env")
    (folder,) = tmp_path.glob("env/lib/*/site-packages")
    (folder / "harness.pth").write_text(str(ROOT / "src"))
    return folder


@pytest.fixture
def verify(tmp_path, site):
    project = make_project(tmp_path / "project", SUITE)
    python = tmp_path / "env/bin/python"

    def invoke(*flags):
        command = [python, "-m", "gradgauge", "verify", "--jobs=1", "--resume", *flags]
        return subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=600)

    return invoke


def test_a_digest_does_not_depend_on_what_this_process_has_imported(monkeypatch, tmp_path):
    before = present_digest("the package _alias", tmp_path)
    monkeypatch.setitem(sys.modules, "_alias", pytest)  # As Cython's shared utilities do.
    assert present_digest("the package _alias", tmp_path) == before


def test_a_reinstalled_package_is_measured_again(verify, site):
    write_library(site, 2)
    assert verify().returncode == 0
    write_library(site, 2, LIBRARY.replace("x *", "x +"))
    assert verify().returncode == 1


def test_an_editable_install_is_watched_and_other_packages_are_not(verify, site, tmp_path):
    for name in ("first", "second"):
        write_library(tmp_path / name, 3)
    (site / "library.pth").write_text(str(tmp_path / "first"))
    assert verify("--fail-fast").returncode == 1

    (site / "library.pth").write_text(str(tmp_path / "second"))
    moved = verify()
    assert (moved.returncode, "changed: the package library." in moved.stderr) == (2, True)

    (site / "library.pth").write_text(str(tmp_path / "first"))
    (tmp_path / "first/library/kernel.so").touch()
    rebuilt = verify()
    assert (rebuilt.returncode, "changed: the package library." in rebuilt.stderr) == (2, True)

    (tmp_path / "first/library/kernel.so").unlink()
    (site / "unrelated.py").touch()
    assert verify().returncode == 1


def test_a_package_that_did_not_import_is_tried_again(verify, site, tmp_path):
    write_library(site, 2, "raise ImportError('built for another torch')")
    assert verify().returncode == 1
    write_library(site, 2)
    assert verify().returncode == 0
    assert set(package.load(tmp_path / "project/reports/verify").status) == {"ok"}
