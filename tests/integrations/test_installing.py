"""gradgauge as pip installs it, away from any checkout."""

import subprocess
import sysconfig
import venv
from pathlib import Path

import gradgauge
from support import commit_all, run_module


def test_installed_from_a_git_url_it_runs_in_an_empty_folder(checkout, tmp_path):
    commit = commit_all(checkout, "Release")
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    url = f"git+{checkout.as_uri()}"
    installed = run_module("pip", "--python", python, "install", "--no-deps", url, cwd=tmp_path)
    assert installed.returncode == 0, installed.stderr
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    packages = {path.name for path in site.iterdir() if not path.name.endswith("-info")}
    assert packages == {"gradgauge", "gradgauge_impl", "gradgauge_suite"}

    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "empty").mkdir()
    command = [
        Path(python).with_name("gradgauge"),
        "run",
        "--quick",
        "--routine=grda",
        "--workload=1000x256",
    ]
    subprocess.run(command, cwd=tmp_path / "empty", check=True, timeout=600)
    table = gradgauge.load(tmp_path / "empty/reports/latest")
    assert set(table.status) == {"ok"}
    assert set(table.commit) == {commit}
