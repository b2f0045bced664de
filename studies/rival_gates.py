"""asv's and pytest-benchmark's own comparisons, at the gate's threshold of 2% and on its cases."""

import json
import os
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

from gradgauge.cases import Filters, select
from gradgauge.declarations.suite import load_suite
from gradgauge.gate.trees import exported
from studies.planted_changes import Repository


def asv_continuous_fails(repository: Repository, change: str, routine: str) -> bool:
    _prepare_asv(repository.folder)
    groups = select(load_suite(repository.project.suite).routines, Filters([routine], quick=True))
    chosen = [
        rf"--bench=^{routine}\.{group.setting.workload}\.track_time"
        r"\('portable', 'float32', 'cpu', '1'"
        for group in groups
    ]
    commits = (repository.commits[name] for name in ("base", change))
    finished = _python(repository.folder, "asv", "continuous", "--factor=1.02", *commits, *chosen)
    return _verdict(finished, "PERFORMANCE DECREASED")


def pytest_benchmark_fails(repository: Repository, change: str, routine: str) -> bool:
    command = [
        "pytest",
        "benchmarks",
        "--benchmark-only",
        "--quick",
        "--variant=portable",
        f"--routine={routine}",
    ]
    for name, options in (
        ("base", ["--benchmark-autosave"]),
        (change, ["--benchmark-compare", "--benchmark-compare-fail=median:2%"]),
    ):
        with exported(repository.project, repository.commits[name]) as tree:
            finished = _python(repository.folder, *command, *options, PYTHONPATH=str(tree.folder))
    return _verdict(finished, "Performance has regressed")


@cache
def _prepare_asv(folder: Path) -> None:
    """Lend asv's environment our packages, to spare it an install of torch."""
    file = folder / "asv.conf.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"matrix": {}}))
    _python(folder, "asv", "machine", "--yes")
    _python(folder, "asv", "setup")
    (site,) = folder.glob(".asv/env/*/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))


def _python(folder: Path, *arguments: str, **environment: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=folder,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def _verdict(finished: subprocess.CompletedProcess[str], alarm: str) -> bool:
    if finished.returncode and alarm not in finished.stdout:
        raise RuntimeError(f"{finished.args} broke:\n{finished.stdout}")
    return alarm in finished.stdout
