"""`gradgauge init` in a stranger's repository, with gradgauge installed as a stranger would."""

import json
import os
import shutil
import subprocess
import venv

import pytest
import yaml

import gradgauge as package
from support import ROOT, commit_all, git, lend_dependencies, run_module, with_home

SETUPTOOLS = '[project]\nname = "mine"\nversion = "1"\n'
SETUP = 'from setuptools import *\nsetup(ext_modules=[Extension("mine._native", ["native.c"])])\n'
NATIVE = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, NULL};
PyMODINIT_FUNC PyInit__native(void) {
    PyObject *made = PyModule_Create(&module);
    PyModule_AddIntConstant(made, "FACTOR", 1);
    return made;
}
"""
SOFTPLUS = "import torch\n\ndef softplus(x):\n    return FACTOR * torch.nn.functional.softplus(x)\n"
LAYOUTS = {
    "flat": {"mine/__init__.py": f"FACTOR = 1\n{SOFTPLUS}"},
    "src": {"src/mine/__init__.py": f"FACTOR = 1\n{SOFTPLUS}", "benchmarks/theirs.py": "exit(9)"},
    "built": {
        "src/mine/__init__.py": f"from mine._native import FACTOR\n{SOFTPLUS}",
        "setup.py": SETUP,
        "native.c": NATIVE,
        ".gitignore": "build/\n*.egg-info",
    },
}


def repository(folder, layout):
    for name, text in {"pyproject.toml": SETUPTOOLS, **LAYOUTS[layout]}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    commit_all(folder, "Start")
    return folder


def use_their_function(project):
    (example,) = project.glob("*/example.py")
    example.write_text(example.read_text().replace('"ours", example', '"ours", "mine:softplus"'))
    return commit_all(project, "Measure")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_commands_work_after_it(gradgauge, tmp_path, layout):
    project = repository(tmp_path, layout)
    before = {name: (project / name).read_text() for name in ("pyproject.toml", *LAYOUTS[layout])}
    assert gradgauge("init", cwd=project).status == 0
    assert all((project / name).read_text().startswith(text) for name, text in before.items())
    assert {line.split()[0] for line in gradgauge("init", cwd=project).out.splitlines()[:8]} == {
        "kept"
    }
    assert gradgauge("verify", cwd=project).status == 0

    use_their_function(project)
    file = project / ("native.c" if layout == "built" else next(iter(LAYOUTS[layout])))
    file.write_text(file.read_text().replace("FACTOR = 1", "FACTOR = 2").replace('R", 1', 'R", 2'))
    finished = gradgauge("compare", "HEAD", "--budget=0", cwd=project)
    assert (finished.status, "was ok, now failed" in finished.out) == (1, True), finished.err


@pytest.mark.parametrize(("origin", "layout"), [("wheel", "built"), ("git", "flat")])
def test_the_whole_path_from_an_installed_copy(checkout, tmp_path, origin, layout):
    commit = commit_all(checkout, "Release")
    source = f"git+{checkout.as_uri()}"
    if origin == "wheel":
        run_module("pip", "wheel", "--no-deps", "-w", tmp_path, checkout, cwd=tmp_path, check=True)
        (source,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run_module("pip", "--python", python, "install", "--no-deps", source, cwd=tmp_path, check=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    packages = {path.name for path in site.iterdir() if not path.name.endswith("-info")}
    assert packages == {"gradgauge", "gradgauge_impl", "gradgauge_suite"}
    lend_dependencies(tmp_path / "env")

    project, home = repository(tmp_path / "theirs", layout), tmp_path / "home"
    environment = with_home(home)

    def run(*arguments, cwd=project, check=True):
        command = [python, "-P", "-m", *arguments]
        finished = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert not (check and finished.returncode), finished.stdout + finished.stderr

    if origin == "git":  # The bundled suite, away from any project.
        run("gradgauge", "run", "--quick", "--routine=mode", "--workload=4096x18", cwd=home)
        assert set(package.load(home / "reports/latest").commit) == {commit}

    run("gradgauge", "init")
    use_their_function(project)
    expected = source.as_uri() if origin == "wheel" else f"{source}@{commit}"
    workflow = yaml.safe_load((project / ".github/workflows/gradgauge.yml").read_text())
    assert expected in workflow["jobs"]["gate"]["steps"][2]["run"]
    run("gradgauge", "run", "--quick")

    settings = project / "asv.conf.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"matrix": {}}))
    run("asv", "machine", "--yes")
    run("asv", "setup", check=False)  # Exits 1 even when it succeeds.
    lend_dependencies(*project.glob(".asv/env/*"))
    run("asv", "run", "--show-stderr")
    results = ["reports/latest", "benchmarks/history"]
    if layout == "flat":
        run("pytest", "benchmarks", "--quick", "--benchmark-json=pytest.json")
        results.append("pytest.json")
    run("gradgauge", "report", *results)
    ours = package.load(*(project / name for name in results)).query("variant == 'ours'")
    assert ours.source.nunique() == len(results)
    assert set(ours.status) == {"ok"}


def test_asv_runs_in_an_existing_environment_with_an_ignored_configuration(gradgauge, tmp_path):
    (project := tmp_path / "theirs").mkdir()
    (project / ".gitignore").write_text("asv.conf.json\n")
    assert "git add -f asv.conf.json" in gradgauge("init", cwd=repository(project, "src")).out
    commit, home = use_their_function(project), with_home(tmp_path / "home")
    run_module("asv", "machine", "--yes", cwd=project, env=home, check=True)
    flags = ("-E", "existing", "--set-commit-hash", commit)
    run_module("asv", "run", *flags, cwd=project, env=home, check=True)
    table = package.load(*project.glob("*/history"))
    assert set(table.status) == {"ok"}
    assert {"time", "error"} <= set(table.metric)


def test_outside_a_repository_it_says_so(gradgauge, tmp_path):
    finished = gradgauge("init", cwd=tmp_path)
    assert (finished.status, "git init" in finished.err) == (2, True)
    assert not list(tmp_path.iterdir())


def test_the_history_keeps_the_gates_comparison_of_each_push(gradgauge, tmp_path):
    (project := tmp_path / "theirs").mkdir()
    assert gradgauge("init", cwd=repository(project, "flat")).status == 0
    git(tmp_path, "init", "--bare", "remote")
    git(project, "remote", "add", "origin", str(tmp_path / "remote"))
    workflow = yaml.safe_load((project / ".github/workflows/gradgauge-history.yml").read_text())
    (keeping,) = (
        x["run"] for x in workflow["jobs"]["history"]["steps"] if "push" in x.get("run", "")
    )
    (project / "reports/compare").mkdir(parents=True)
    shutil.copy(
        ROOT / "tests/fixtures/comparison-v1.json", project / "reports/compare/comparison.json"
    )
    for push in "ab":
        variables = os.environ | {"RUNNER_TEMP": str(tmp_path / push), "GITHUB_SHA": push}
        subprocess.run(["bash", "-ec", keeping], cwd=project, env=variables, check=True)
    kept = git(tmp_path / "remote", "ls-tree", "--name-only", "gradgauge-history")
    assert kept.split() == ["a.json", "b.json"]
    assert gradgauge("report", "b/history", cwd=tmp_path).status == 0
