"""What a release stored still opens, and its programs work after the changelog's upgrade steps.

The archive holds release 0.1.0's bundled suite, a repository that its `init` made, an asv history,
the versions of its series, and its optimizers' states.
"""

import json
import re
import shutil
import tomllib
from dataclasses import replace

import pytest
import torch

import gradgauge as package
import gradgauge_impl
from gradgauge.declarations.suite import load_suite
from gradgauge.engine import series_version
from support import FIXTURES, ROOT, commit_all, run_module

CHANGELOG = (ROOT / "CHANGELOG.md").read_text()
NEW_NAMES = dict(re.findall(r"\| `(\w+)` \| `(\w+)` \|$", CHANGELOG, re.M))


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(FIXTURES / "release-0.1.0.zip", folder)
    for file in folder.glob("bundled/benchmarks/*.py"):
        # The last pattern is a helper's parameter and variable, which it passes on as a keyword.
        old = rf"\b({'|'.join(NEW_NAMES)})(?==)|\bthrough(?=[:,)]| =)"
        file.write_text(re.sub(old, lambda found: NEW_NAMES[found[0]], file.read_text()))
    return folder


def test_its_suite_verifies_and_runs(gradgauge, release):
    project = release / "bundled"
    checked = gradgauge("verify", "--workload=ordinary", "--dtype=float32", cwd=project)
    assert (checked.status, "Subjects: 22 ok." in checked.out) == (0, True), checked.out
    timed = gradgauge("run", "--quick", "--workload=2000x50", cwd=project)
    assert (timed.status, "Subjects: 4 ok." in timed.out) == (0, True), timed.out


def test_a_repository_from_its_init_works(gradgauge, release):
    project = release / "initialised"
    commit_all(project, "Start")
    for command in (["verify"], ["run", "--quick"], ["compare", "HEAD", "--budget=0"]):
        finished = gradgauge(*command, cwd=project)
        assert finished.status == 0, finished.out + finished.err
    assert "2 passed" in run_module("pytest", "benchmarks", "--quick", cwd=project).stdout
    entry = {"__file__": str(project / "benchmarks/asv_suite.py")}
    exec((project / "benchmarks/asv_suite.py").read_text(), entry)
    (track,) = (f for f in entry.values() if getattr(f, "benchmark_name", "").endswith("_error"))
    torch.set_num_threads(2)
    assert torch.ones(1 << 20).sum() == 1 << 20  # A fork would now wait for this sum's threads.
    assert 0 < track("ours", "float32", "cpu", "1") < 1e-6


@pytest.mark.parametrize("suite", ["released", "current"])
def test_the_series_of_time_and_memory_go_on(release, suite):
    released = json.loads((release / "series_versions.json").read_text())
    folder = (release / "bundled" if suite == "released" else ROOT) / "benchmarks"
    routines = load_suite(folder).routines
    for name in (name for name in released if name.endswith(".time")):
        routine, workload, _ = name.split(".")
        if not workload.startswith(("distilgpt2", "cartpole")):  # These use `cached`.
            declared = routines[routine]
            assert series_version(declared, declared.workload(workload), "time") == released[name]


def test_its_asv_history_opens_whole(release):
    (file,) = release.glob("history/*/*-*.json")
    stored = [value for row in json.loads(file.read_text())["results"].values() for value in row[0]]
    table = package.load(release / "history")
    assert sorted(table.value.dropna()) == sorted(v for v in stored if v is not None and v == v)


@pytest.mark.parametrize("name", ["FusedRMSprop", "GRDA"])
def test_its_optimizer_states_resume(release, name):
    saved = torch.load(release / "optimizer_states.pt")[name]
    params = [weight.requires_grad_() for weight in saved["weights"]]
    optimizer = getattr(gradgauge_impl, name)(params, **saved["options"], backend="portable")
    optimizer.load_state_dict(saved["state"])
    for param, grad in zip(params, saved["grads"], strict=True):
        param.grad = grad
    optimizer.step()
    torch.testing.assert_close(params, saved["next"])


def test_its_results_merge_and_draw(gradgauge, tmp_path):
    (tmp_path / "old").mkdir()
    shutil.copy(FIXTURES / "results-v1.json", tmp_path / "old/results.json")
    assert gradgauge("merge", "old", "--out=new", cwd=tmp_path).status in (0, 1)
    before, after = (package.load(tmp_path / name).value.dropna() for name in ("old", "new"))
    assert sorted(before) == sorted(after)
    assert gradgauge("report", "old", cwd=tmp_path).status == 0


def test_nothing_is_kept_for_old_programs():
    assert len(NEW_NAMES) == 5
    routine = package.optimizer_routine(torch.optim.SGD)
    for declared in (package.Variant("v", torch.neg), package.Bound(), routine):
        for old in NEW_NAMES:
            assert not hasattr(declared, old)
            with pytest.raises(TypeError, match=old):
                replace(declared, **{old: None})
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert all(project["optional-dependencies"].values())


@pytest.mark.parametrize("folder", [ROOT, ROOT / "impl"], ids=["gradgauge", "impl"])
def test_the_version_has_one_source_and_leads_the_changelog(folder):
    settings = tomllib.loads((folder / "pyproject.toml").read_text())
    assert "version" not in settings["project"]
    source = folder / settings["tool"]["hatch"]["version"]["path"]
    assert source == ROOT / "impl/gradgauge_impl/__init__.py"
    assert re.findall(r"^## (.*)", CHANGELOG, re.M)[0] == gradgauge_impl.__version__


@pytest.mark.parametrize("name", sorted(set(package.__all__) - {"Inputs"}))
def test_every_export_explains_itself(name):
    exported = getattr(package, name)
    assert ">>>" in exported.__doc__ if callable(exported) else exported.__doc__
