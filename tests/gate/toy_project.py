"""A small repository for the gate's tests. No test asserts a time."""

from gradgauge.gate.record import read_comparison
from support import make_project

SUITE = """
import torch
from gradgauge import *

def routine(name):
    return FunctionRoutine(
        name=name, oracle=lambda x: x / 3, bound=Bound(relative=1e-3),
        variants=[Variant("ours", f"thirds:{name}", role="subject")],
        workloads=[Workload("small", lambda chance: {"x": torch.randn(99, generator=chance)})],
    )

globals().update({name: routine(name) for name in NAMES})
"""
RIGHT = "x / 3"
LARGER = "(torch.empty(250_000), x / 3)[1]"
COARSER = "x / 3 * (1 + 2**-20)"
# One pair of workers gives no verdict on time, however fast the machine is.
UNTIMED = ["--budget", 0]
SETTINGS = '[tool.gradgauge]\nsuite = "suite"\n[tool.gradgauge.thresholds]\n'
# In a worker that imports this, time passes only when a subject says so.
FAKE_CLOCK = """
now = [0.0]
time.perf_counter = time.thread_time = lambda: now[0]

def taking(seconds, result):
    now[0] += seconds
    return result
"""


def project_with(folder, *names):
    make_project(folder, SUITE.replace("NAMES", repr(names)))
    (folder / "src/thirds").mkdir(parents=True)
    (folder / "pyproject.toml").write_text(SETTINGS)
    (folder / ".gitignore").write_text("__pycache__\nreports\n")
    return folder


def write(project, preamble="", **bodies):
    functions = "".join(f"def {name}(x):\n    return {body}\n" for name, body in bodies.items())
    source = f"import os, time, torch\n{preamble}{functions}"
    (project / "src/thirds/__init__.py").write_text(source)


def regressions(folder):
    """Of the timed cases, by routine. A case without any gives its note."""
    changes = (
        c for c in read_comparison(folder / "comparison.json").changes if not c.accuracy_only
    )
    return {c.head.setting.routine: [r.metric for r in c.regressions()] or c.note for c in changes}
