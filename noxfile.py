"""Every job of the project. `nox --list` shows them."""

import json
import os
import platform
import re
import tempfile
from pathlib import Path
from typing import Any

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
if os.environ.get("GRADGAUGE_ONE_ENVIRONMENT"):  # On a runner that has torch already.
    nox.options.force_venv_backend = "none"

# The versions that everything is measured with stand in asv's configuration, and only there.
_REQUIREMENTS = json.loads(Path("asv.conf.json").read_text())["matrix"]["req"]
PINS = [f"{name}=={version}" for name, version in _REQUIREMENTS.items() if version]
# In the order of tests/conftest.py, which starts with the slowest files.
_BY_FILE = ("--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder")
_INTERPRETER = {"TRITON_INTERPRET": "1"}
_HISTORY_BRANCH = "asv-history"


def pip(session: nox.Session, *arguments: str) -> None:
    """Unlike `session.install`, this also works where nox makes no environment."""
    session.run_install("python", "-m", "pip", "install", *arguments)


def install(session: nox.Session, extras: str) -> None:
    pip(session, "--no-compile", *PINS, "--editable", f".[{extras}]" if extras else ".")
    # pip would compile on one core, and the libraries' own tests too. Status 1 means that a file
    # is for a newer Python.
    compile_all = ("python", "-m", "compileall", "-qq", "-j0", "-x", "site-packages/.*/tests/")
    if isinstance(session.virtualenv, nox.virtualenv.VirtualEnv):
        session.run_install(*compile_all, session.virtualenv.location, success_codes=(0, 1))


@nox.session
def run(session: nox.Session) -> None:
    """Measure every routine, on real inputs too. Arguments after -- go to `gradgauge run`."""
    install(session, "" if "--quick" in session.posargs else "real")
    session.run("gradgauge", "run", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments after -- go to pytest."""
    install(session, "test,lint")
    session.run("pytest", *_BY_FILE, *session.posargs)


@nox.session(venv_backend="micromamba", python="3.11")
def oldest(session: nox.Session) -> None:
    """Run the tests with torch 2.7 and NumPy 1.26. Needs micromamba, for torch's CPU build."""
    session.conda_install("pytorch=2.7.1=cpu_generic*", "numpy=1.26", channel="conda-forge")
    pip(session, "numpy==1.26.*", "numba==0.61.*", "--editable", ".[test]")
    session.run("pytest", *_BY_FILE, *session.posargs)


@nox.session
def newest(session: nox.Session) -> None:
    """Run the tests with the newest torch, which on Linux is a CUDA build of 5 GB."""
    pip(session, "--upgrade", "torch", "numpy", "numba", "--editable", ".[test]")
    session.run("pytest", *_BY_FILE, *session.posargs)


@nox.session(python=False)
def aarch64(session: nox.Session) -> None:
    """Run the kernels' tests under qemu. Needs Debian 12 and its qemu-user."""
    session.run("sh", "tests/aarch64.sh", ".nox/aarch64", *session.posargs)


@nox.session
def cluster(session: nox.Session) -> None:
    """Test --ray on two local nodes, cut off from the network. Needs Linux, root and iproute2."""
    install(session, "test,ray")
    isolated = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
    session.run(*isolated, "pytest", "tests/cluster", *session.posargs, external=True)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the direction of imports."""
    install(session, "test,lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def npu(session: nox.Session) -> None:
    """Test with the real torch-npu and msprobe installed, on a machine that has no CANN."""
    install(session, "test")
    pip(session, "--no-deps", f"torch-npu=={_REQUIREMENTS['torch']}.*")
    pip(session, *PINS, "mindstudio-probe==26.2.0")
    session.run("pytest", "tests/devices/test_real_wheel.py", "tests/devices/test_msprobe.py")
    session.run("gradgauge", "verify", "--device=npu-standin", "--variant=portable")


@nox.session
def triton(session: nox.Session) -> None:
    """Compile the Triton kernels, and verify them under the interpreter. It needs no card."""
    install(session, "test")
    pip(session, "--no-deps", "triton==3.7.1")
    session.run("python", "-m", "studies.triton_compilation")
    session.run("pytest", "tests/interpreted", env=_INTERPRETER)
    session.run("gradgauge", "verify", "--variant=triton", *session.posargs, env=_INTERPRETER)


@nox.session
def triton_ascend(session: nox.Session) -> None:
    """Test the Triton kernels under triton-ascend's interpreter. It needs no card."""
    pip(
        session,
        f"torch=={_REQUIREMENTS['torch']}",
        "numpy==1.26.*",
        "pybind11",
        "--editable",
        ".[test]",
    )
    pip(session, "--no-deps", "triton-ascend==3.2.0")
    session.run("pytest", "tests/interpreted/test_interpreted.py", env=_INTERPRETER)


@nox.session
def kernels(session: nox.Session) -> None:
    """Measure the kernels at ten times the size, on two threads and on their first call."""
    install(session, "test")
    session.run("python", "-m", "studies.kernel_scaling")


@nox.session
def dashboard(session: nox.Session) -> None:
    """Measure the dashboard: its change points, and its time for a large history."""
    install(session, "test")
    session.run("python", "-m", "studies.change_points")
    session.run("python", "-m", "studies.real_history")
    session.run("python", "-m", "studies.large_history")


@nox.session
def optimizers(session: nox.Session) -> None:
    """Verify other projects' optimizers, and reproduce each failure without gradgauge."""
    install(session, "")
    libraries = "pytorch-optimizer==4.1.0 torch-optimi==0.3.3 schedulefree==1.4.1 prodigyopt==1.1.2"
    session.install("--no-deps", *libraries.split(), "torchao==0.18.0")
    session.run("python", "-m", "studies.other_optimizers", *session.posargs)
    session.run("python", "studies/reproductions.py")


@nox.session
def functions(session: nox.Session) -> None:
    """Verify other projects' functions, and count catches. Words after -- choose the studies."""
    install(session, "real")
    session.install("--no-deps", "liger-kernel==0.8.7")  # Its chunked losses need no Triton.
    libraries = "kornia==0.10.0 timm==1.0.32 monai==1.6.2 pytorch-metric-learning==2.9.0"
    libraries += " torchvision==0.28.0 torchaudio==2.11.1 fla-core==0.6.2"
    session.install("--no-deps", *libraries.split())
    session.install("kornia_rs", "einops", "scikit-learn", "pillow")
    session.run("python", "-m", "studies.functions", *session.posargs)


@nox.session
def audit(session: nox.Session) -> None:
    """Measure the audit on pretrained models. Words after -- choose among the studies."""
    install(session, "real")
    session.install("expecttest")  # torch's samples of its operators import it.
    session.run("python", "-m", "studies.audit", *session.posargs)


@nox.session
@nox.parametrize("transformers", [">=4.46", "==4.45.2"], ids=["new", "old"])
def diff(session: nox.Session, transformers: str) -> None:
    """Measure `record` and `diff`. Words after -- choose among the studies."""
    is_old = transformers.startswith("==")
    install(session, "")
    trainers = ["accelerate==1.0.1"] if is_old else ["accelerate", "lightning"]
    session.install(f"transformers{transformers}", *trainers)
    session.run("python", "-m", "studies.diff", *["trainers"] * is_old or session.posargs)


@nox.session
def faults(session: nox.Session) -> None:
    """Check that `verify` catches every planted fault. Words after -- choose among them."""
    install(session, "test")
    session.run("python", "-m", "studies.planted_faults", *session.posargs)


@nox.session
def seeds(session: nox.Session) -> None:
    """Check that `verify` passes the real subjects on 20 seeds."""
    install(session, "test")
    each = [f"--seed={seed}" for seed in range(20)]
    session.run("gradgauge", "verify", "--variant=fused", "--variant=portable", *each)


@nox.session
def papers(session: nox.Session) -> None:
    """Try the papers' claims at small scale, and draw the plots of docs/papers.md."""
    install(session, "studies")
    session.run("python", "-m", "studies.papers", "docs/figures")


@nox.session
def rates(session: nox.Session) -> None:
    """Measure the gate's false alarms and catches. `-- --help` shows the options."""
    install(session, "test")
    session.run("python", "-m", "studies.gate_rates", *session.posargs)


@nox.session
def suites(session: nox.Session) -> None:
    """Run the gate on public projects' suites for asv and pytest-benchmark."""
    install(session, "test")
    session.install("asteval", "uncertainties", "dill", "emcee", "attrs", "msgspec", "orjson")
    session.run("python", "-m", "studies.public_suites", *session.posargs)


@nox.session
def bugs(session: nox.Session) -> None:
    """Run the gate on bugs from optimizer libraries' releases. Words after -- choose among them."""
    install(session, "test")
    session.install("opt_einsum")  # Without it, a step of Kron takes many seconds.
    session.run("python", "-m", "studies.released_bugs", *session.posargs)


@nox.session
def gate(session: nox.Session) -> None:
    """The regression gate: `-- BASE [--shard I/N] [--device NAME]`."""
    install(session, "bench")
    _with_job_summary(session, "compare", *session.posargs)


@nox.session
def verdict(session: nox.Session) -> None:
    """Join the shards of the gate: `-- FOLDER...`."""
    install(session, "bench")
    _with_job_summary(session, "merge", *session.posargs, "--out", "reports/compare")


def _with_job_summary(session: nox.Session, *arguments: str) -> None:
    markdown = Path("reports/compare/comparison.md")
    markdown.unlink(missing_ok=True)
    try:
        session.run("gradgauge", *arguments)
    finally:
        if markdown.exists() and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
            with Path(summary).open("ab") as file:
                file.write(markdown.read_bytes())


@nox.session
def track(session: nox.Session) -> None:
    """One runner's share of `asv run`: `-- COMMITS DEVICE I/N`."""
    install(session, "bench")
    commits, device, shard = session.posargs
    choose = (
        "import sys; from gradgauge.integrations.asv import selectors; "
        "print(*selectors('benchmarks', *sys.argv[1:]), sep='\\n')"
    )
    patterns = str(session.run("python", "-c", choose, device, shard, silent=True, stderr=None))
    # Hosted runners get a new name for every job, and any of several models of processor.
    model = "from gradgauge.results.environment import *; print(describe_processor()['model'])"
    processor = "-".join(
        re.findall(r"\w+", str(session.run("python", "-c", model, silent=True, stderr=None)))
    )
    machine = f"{os.environ.get('GRADGAUGE_MACHINE') or platform.node()}-{processor}-{device}"
    session.run("asv", "machine", "--yes")
    session.run("asv", "machine", "--yes", "--machine", machine)
    chosen = [f"--bench={pattern}" for pattern in patterns.splitlines()]
    # Status 2 means that a benchmark failed, which belongs in the history like any result.
    session.run(
        "asv", "run", commits, "--machine", machine, "--skip-existing-commits", *chosen,
        success_codes=(0, 2),
    )  # fmt: skip


@nox.session
def pairs(session: nox.Session) -> None:
    """Record the gate for each of the last commits that lacks it: `-- COUNT`."""
    install(session, "bench")
    listing = (
        "git",
        "rev-list",
        "--first-parent",
        "--min-parents=1",
        "-n",
        *session.posargs,
        "HEAD",
    )
    for commit in str(session.run(*listing, silent=True, external=True)).split():
        kept = Path("reports/history/comparisons", f"{commit}.json")
        with tempfile.TemporaryDirectory() as out:
            if not kept.exists():
                # A regression or a doubt belongs in the history like any other result.
                compare = ("gradgauge", "compare", f"{commit}^", commit, "--out", out)
                session.run(*compare, success_codes=(0, 1, 2))
            for made in Path(out).glob("comparison.json"):
                kept.parent.mkdir(exist_ok=True)
                kept.write_text(json.dumps(_without_details(json.loads(made.read_text()))))


def _without_details(comparison: dict[str, Any]) -> dict[str, Any]:
    """The dashboard reads none of these, and they are most of the file."""
    for side in (case[name] for case in comparison["cases"] for name in ("base", "head")):
        side.update(checks=[], imported=None, executed=None)
    return comparison


@nox.session
def publish(session: nox.Session) -> None:
    """Add the shards to the history and build the dashboard in reports/site: `-- FOLDER...`."""
    install(session, "bench")
    if session.posargs:
        session.run("gradgauge", "merge", *session.posargs, "--out", "reports/history")
    site = ("--out", "reports/site", "--asv-site", "reports/site/asv")
    session.run("gradgauge", "report", "reports/history", *site)
    session.run("asv", "publish", "--html-dir", "reports/site/asv")


@nox.session(python=False)
def workflows(session: nox.Session) -> None:
    """Check the GitHub Actions workflows. Needs actionlint on the PATH."""
    session.run("actionlint", *map(str, Path(".github/workflows").glob("*.yml")))


@nox.session(python=False)
def restore(session: nox.Session) -> None:
    """Unpack the results that CI keeps on the branch asv-history, once it exists."""
    if _fetch_history(session):
        files = ("git", "--work-tree=reports/history", "restore", "--overlay")
        session.run(*files, "--source=FETCH_HEAD", ".")


@nox.session(python=False)
def keep(session: nox.Session) -> None:
    """Commit reports/history to the branch asv-history, and push it."""
    parent = ["-p", "FETCH_HEAD"] if _fetch_history(session) else []
    with tempfile.TemporaryDirectory() as scratch:
        index = {"GIT_INDEX_FILE": f"{scratch}/index"}
        session.run("git", "--work-tree=reports/history", "add", "--all", env=index)
        tree = str(session.run("git", "write-tree", env=index, silent=True)).strip()
    commit = session.run("git", "commit-tree", tree, *parent, "-m", "Add results", silent=True)
    session.run("git", "push", "origin", f"{str(commit).strip()}:refs/heads/{_HISTORY_BRANCH}")


def _fetch_history(session: nox.Session) -> bool:
    exists = session.run(
        "git", "ls-remote", "--heads", "origin", _HISTORY_BRANCH, silent=True, stderr=None
    )
    if exists:
        session.run("git", "fetch", "origin", _HISTORY_BRANCH)
    return bool(exists)
