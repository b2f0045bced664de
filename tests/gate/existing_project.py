"""Small repositories with suites for asv and pytest-benchmark. Their clock is a fake."""

import textwrap

from gradgauge.gate.record import read_comparison
from support import commit_all

# Time passes only when the package says so.
PACKAGE = """
import time, torch

now = [0.0]
time.perf_counter = time.thread_time = lambda: now[0]

def spend(seconds):
    now[0] += seconds
"""
CONFIGURATION = '{\n  // As people write it.\n  "version": 1, "project": "shop", "repo": ".",\n}'


def put(project, files):
    for name, text in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(textwrap.dedent(text))


def package(code=""):
    return PACKAGE + textwrap.dedent(code)


def committed(project, files):
    put(project, {".gitignore": "__pycache__\nreports\n"} | files)
    commit_all(project, "Before")
    return project


def with_asv(project, code, benchmarks, **more):
    files = {
        "asv.conf.json": CONFIGURATION,
        "benchmarks/__init__.py": "",
        "benchmarks/suite.py": f"import shop\n{textwrap.dedent(benchmarks)}",
        "shop/__init__.py": package(code),
    }
    return committed(project, files | more)


def changes(project):
    found = read_comparison(project / "reports/compare/comparison.json").changes
    return {f"{c.head.setting.routine} {c.head.setting.workload}".strip(): c for c in found}


def outcomes(project):
    """Each case's regressions, or else its note."""
    found = changes(project).items()
    return {name: [r.metric for r in c.regressions()] or c.note for name, c in found}
