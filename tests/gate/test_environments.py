"""Two interpreters, of which neither has gradgauge or any library but torch."""

import re
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from toy_project import FAKE_CLOCK, project_with, regressions, write

from gradgauge.gate.record import read_comparison
from support import commit_all


def environment(folder, version, constants):
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    needs = (re.match(r"[\w-]+", x)[0] for x in metadata.requires("torch") if "extra" not in x)
    for name in ("torch", "mpmath", "markupsafe", *needs):
        files = next((d.files for d in metadata.distributions(name=name)), ())
        for top in {file.parts[0] for file in files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(Path(sysconfig.get_path("purelib"), top))
    (site / "helper.py").write_text(constants)
    (site / f"helper-{version}.dist-info").mkdir()
    (site / f"helper-{version}.dist-info/METADATA").write_text(f"Name: helper\nVersion: {version}")
    return folder


def test_the_same_commit_in_two_environments(gradgauge, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    old = environment(tmp_path / "old", "1.0", "divisor, seconds, fine = 3, 0.01, True")
    new = environment(tmp_path / "new one", "2.0", "divisor, seconds, fine = 3.002, 0.02, False")
    project = project_with(tmp_path / "project", "same", "numbers", "speed", "crashes")
    write(
        project,
        FAKE_CLOCK + "from helper import *\n",
        same="taking(0.01, x / 3)",
        numbers="taking(0.01, x / divisor)",
        speed="taking(seconds, x / 3)",
        crashes="taking(0.01, x / 3) if fine else os.abort()",
    )
    commit_all(project, "Uses the helper")
    flags = ["--base-python", old / "bin/python", "--head-python", new]
    finished = gradgauge("compare", "HEAD", *flags, "--dtype=float32", cwd=project)
    assert finished.status == 1, finished.err
    assert regressions(project / "reports/compare") == {
        "same": "", "numbers": ["results", "error"], "speed": ["time"], "crashes": ["status"],
    }  # fmt: skip
    assert "helper 1.0 -> 2.0" in finished.out
    assert "SIGABRT" in finished.out
    stored = read_comparison(project / "reports/compare/comparison.json")
    assert stored.packages == {"helper": ["1.0", "2.0"]}


@pytest.mark.parametrize(
    ("given", "cause"), [("nowhere", "neither a Python interpreter"), ("empty", "named 'torch'")]
)
def test_an_unfit_interpreter_is_named(gradgauge, simple, tmp_path, given, cause):
    venv.create(tmp_path / "empty", symlinks=True)
    finished = gradgauge("compare", "HEAD", "--base-python", tmp_path / given, cwd=simple)
    assert (finished.status, cause in finished.err) == (2, True)
