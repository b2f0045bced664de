"""The gate's false alarms and catches, beside those of asv's and pytest-benchmark's comparisons.

A small project has three functions of about a millisecond, and the same three benchmarks for asv
and for pytest-benchmark. Each function does 100 rounds of work. A planted commit gives one of them
a few rounds more, so the true slowdown is known. Every tool has a threshold of 2%, and the tools
take turns, so that they meet the same noise.
"""

import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from gradgauge.git import git
from studies.repositories import commit, compare

_FUNCTIONS = ("products", "elementwise", "interpreted")
_PACKAGE = """
import numpy

MATRIX, VECTOR = numpy.full((48, 48), 0.02), numpy.linspace(0, 1, 2000)

def products():
    for _ in range({products}):
        MATRIX @ MATRIX @ MATRIX

def elementwise():
    for _ in range({elementwise}):
        numpy.tanh(VECTOR * 2 + 1)

def interpreted():
    for _ in range({interpreted}):
        {{n: n * n for n in range(200)}}
"""
_COPY = "import shutil, sysconfig; shutil.copy('toy.py', sysconfig.get_path('purelib'))"
_FILES = {
    ".gitignore": "__pycache__\nreports\nenv\nresults\n.benchmarks\n.pytest_cache\nside\n",
    "asv.conf.json": json.dumps({
        "version": 1, "project": "toy", "repo": ".", "branches": ["HEAD"],
        "environment_type": "virtualenv", "build_command": [], "uninstall_command": [],
        "install_command": [f'in-dir={{build_dir}} python -c "{_COPY}"'],
    }),
    "benchmarks/__init__.py": "import toy\n"
    + "".join(f"def time_{name}(): toy.{name}()\n" for name in _FUNCTIONS),
    "tests/test_speed.py": "import toy\n"
    + "".join(f"def test_{name}(benchmark): benchmark(toy.{name})\n" for name in _FUNCTIONS),
    "pyproject.toml": '[tool.gradgauge]\nnot_gated = ["tests"]\n',
}  # fmt: skip
Count = Annotated[int, typer.Option(min=0)]
# Takes the folder, the two commits and the slower function. Gives words for the outcome.
Tool = Callable[[Path, str, str, str | None], str]


def gradgauge(folder: Path, base: str, head: str, slower: str | None, *flags: str) -> str:
    status, found = compare(folder, base, head, *flags)
    regressed = [change for change in found.changes if change.regressions()]
    if not regressed:
        return f"exit {status}"
    if not slower or [change.subject[0].rpartition("_")[2] for change in regressed] != [slower]:
        return "failed on another benchmark"
    causes = regressed[0].causes.get("time", [])[:1]
    named = any(cause.name.startswith(slower) or cause.within == slower for cause in causes)
    return "failed" + ", cause missed" * (not named)


def asv_continuous(folder: Path, base: str, head: str, slower: str | None) -> str:
    output = _run(folder, "asv", "continuous", "--factor=1.02", base, head)
    return _outcome([line for line in output.splitlines() if line.startswith("| +")], slower)


def pytest_benchmark(folder: Path, base: str, head: str, slower: str | None) -> str:
    compared = ("--benchmark-compare", "--benchmark-compare-fail=median:2%")
    (side := folder / "side").mkdir(exist_ok=True)
    for revision, options in ((base, ("--benchmark-autosave",)), (head, compared)):
        (side / "toy.py").write_text(git(folder, "show", f"{revision}:toy.py"))
        output = _run(folder, "pytest", "tests", *options, PYTHONPATH=str(side))
    return _outcome([line for line in output.splitlines() if "has failed" in line], slower)


def _outcome(alarms: list[str], slower: str | None) -> str:
    right = slower and any(slower in line for line in alarms)
    return "failed" if right else "failed on another benchmark" if alarms else "exit 0"


def _run(folder: Path, *arguments: str, **variables: str) -> str:
    # Bytecode is matched by size and time, and the commits' files have the same size.
    variables |= {"PYTHONDONTWRITEBYTECODE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", *arguments]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    output = done.stdout + done.stderr
    if done.returncode and not any(x in output for x in ("DECREASED", "has regressed")):
        raise RuntimeError(f"{arguments} broke:\n{output}")
    return output


def _commits(folder: Path, percents: list[int]) -> dict[tuple[int, str | None], str]:
    for name, text in _FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    commits: dict[tuple[int, str | None], str] = {}
    for percent, slower in ((-1, None), (0, None), *itertools.product(percents, _FUNCTIONS)):
        rounds = {name: 100 + percent * (name == slower) for name in _FUNCTIONS}
        (folder / "toy.py").write_text(f"# Version {len(commits)}.{_PACKAGE.format(**rounds)}")
        commits[percent, slower] = commit(folder, f"{percent}% {slower}")
    subprocess.run([sys.executable, "-m", "asv", "machine", "--yes"], capture_output=True)
    subprocess.run([sys.executable, "-m", "asv", "setup"], cwd=folder, capture_output=True)
    (site,) = folder.glob("env/*/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return commits


def _spin() -> None:
    while True:
        pass


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    processes = [multiprocessing.Process(target=_spin, daemon=True) for _ in range(count)]
    for process in processes:
        process.start()
    try:
        yield
    finally:
        for process in processes:
            process.kill()


def main(
    percent: Annotated[list[int], typer.Option(help="A slowdown; repeatable.")] = [3, 5],  # noqa: B006
    unchanged: Count = 100,
    slower: Count = 50,
    rivals: Annotated[float, typer.Option(help="Their share of the runs.")] = 0.4,
    busy: Annotated[int, typer.Option(help="Busy processes to run beside.")] = 0,
) -> None:
    """Count each tool's outcomes. The gate takes the two suites in turn."""
    runs = {0: unchanged} | dict.fromkeys(percent, slower)
    counts = defaultdict[tuple[str, int], Counter[str]](Counter)
    seconds = defaultdict[str, list[float]](list)
    order = sorted((index / count, x, index) for x, count in runs.items() for index in range(count))
    with tempfile.TemporaryDirectory() as scratch, busy_processes(busy):
        commits = _commits(folder := Path(scratch), percent)
        for _, change, index in order:
            function = _FUNCTIONS[index % len(_FUNCTIONS)] if change else None
            tools: dict[str, Tool] = {"gradgauge": _with_pytest if index % 2 else gradgauge}
            if int((index + 1) * rivals) > int(index * rivals):
                tools |= {"asv continuous": asv_continuous, "pytest-benchmark": pytest_benchmark}
            for name, tool in tools.items():
                start = time.monotonic()
                outcome = tool(folder, commits[-1, None], commits[change, function], function)
                seconds[name].append(time.monotonic() - start)
                counts[name, change][outcome] += 1
                print(f"{name}, {change}%: {outcome}, {seconds[name][-1]:.0f} s", file=sys.stderr)
    for (name, change), found in sorted(counts.items()):
        print(f"{name}, {change}% slower, {found.total()} runs: {dict(found)}")
    for name, taken in seconds.items():
        print(f"{name}: median {statistics.median(taken):.1f} s, longest {max(taken):.1f} s")


def _with_pytest(folder: Path, base: str, head: str, slower: str | None) -> str:
    return gradgauge(folder, base, head, slower, "--pytest=tests")


if __name__ == "__main__":
    typer.run(main)
