"""A real history of 20 commits, some beside busy processes, and a planted 10% step in it.

At each commit a fresh process times each subject twice, as it is and held up by 10%, in the same
rounds as its baseline. A history with a step takes the second from some commit on.
"""

import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from gradgauge.cases import Group, Setting
from gradgauge.declarations.suite import load_suite
from gradgauge.engine import evaluate
from gradgauge.integrations.asv import baseline_of
from gradgauge.metrics import timing
from gradgauge.reports.dashboard.history import histories
from gradgauge.reports.dashboard.revisions import in_order
from gradgauge.reports.dashboard.steps import noisy_steps
from gradgauge.results.loading import collect
from studies.gate_rates import busy_processes
from studies.planted_changes import planted_repository

_COMMITS, _STEP, _NEAR = 20, 1.1, 2
_BUSY = random.Random(0).sample(range(_COMMITS), 7)
_PLACES = range(5, 16)
_WORKLOADS = {
    "entropy": "256x1000",
    "topk_loss": "256x1000_k5",
    "conjugate_gradient": "2000x50",
    "sever": "2000x50",
    "grda": "1000x256",
}
_SUBJECTS = ("fused", "portable")
Samples = dict[str, dict[str, list[float]]]  # By routine and variant.


def held_up(run: Callable[[], object]) -> Callable[[], None]:
    def slower() -> None:
        start = time.perf_counter()
        run()
        end = start + _STEP * (time.perf_counter() - start)
        while time.perf_counter() < end:
            pass

    return slower


def schedule(timers: Mapping[str, timing.Timer], guard: timing.Guard) -> None:
    for timer in (timer for name, timer in timers.items() if name.endswith("_slowed")):
        timer.call = replace(timer.call, run=held_up(timer.call.run))
    # Five variants share the time that asv gives to two.
    timing.PAIRED(timers, guard)


def one_commit() -> Samples:
    routines, samples = load_suite(Path("benchmarks")).routines, Samples()
    for name, workload in _WORKLOADS.items():
        routine = routines[name]
        baseline = baseline_of(routine, routine.workload(workload))
        assert baseline is not None
        variants = [replace(baseline, name="baseline"), *map(routine.variant, _SUBJECTS)]
        variants += [replace(each, name=f"{each.name}_slowed") for each in variants[1:]]
        group = Group(Setting(name, workload, "float32", "cpu", 1), tuple(v.name for v in variants))
        results = evaluate(replace(routine, variants=variants), group, ["time"], schedule=schedule)
        samples[name] = {r.variant: r.metrics["time"].samples or [] for r in results}
    return samples


def record() -> list[Samples]:
    history = []
    for commit in range(_COMMITS):
        with busy_processes(2 * (commit in _BUSY)):
            command = [sys.executable, "-m", "studies.real_history", "--one"]
            history.append(json.loads(subprocess.check_output(command)))
    return history


def report(history: list[Samples]) -> None:
    figures: dict[str, Callable[[Any, str], float]] = {
        "time": lambda own, name: statistics.median(own[name]),
        "relative time": lambda own, name: statistics.median(
            timing.paired_ratios(own[name], own["baseline"])
        ),
    }
    series = [(routine, subject) for routine in _WORKLOADS for subject in _SUBJECTS]
    for title, figure in figures.items():
        alarms, found, spreads = 0, 0, []
        for routine, subject in series:
            plain, slowed = (
                [figure(commit[routine], name) for commit in history]
                for name in (subject, f"{subject}_slowed")
            )
            alarms += bool(noisy_steps(plain)) + bool(noisy_steps(slowed))
            spreads.append(max(plain) / min(plain) - 1)
            for place in _PLACES:
                steps = noisy_steps(plain[:place] + slowed[place:])
                found += any(abs(s.first - place) <= _NEAR and s.after > s.before for s in steps)
        print(
            f"{title}: a 10% step is found in {found} of {len(series) * len(_PLACES)} histories,",
            f"with a false alarm in {alarms} of {2 * len(series)} without one.",
            f"The median spread is {statistics.median(spreads):.0%}.",
        )


def through_the_gate() -> None:
    """Every other commit is 10% slower than its parent. The dashboard reads the comparisons."""
    factors = {f"commit {n}": _STEP ** (n // 2) for n in range(_COMMITS + 1)}
    with planted_repository(factors) as repository:
        commits, folder = list(repository.commits.values()), repository.folder
        chosen = "--routine=mode", "--workload=256x1000", "--variant=fused,portable", "--budget=15"
        for index, pair in enumerate(pairwise(commits)):
            command = sys.executable, "-m", "gradgauge", "compare", *pair, *chosen
            with busy_processes(2 * (index in _BUSY)):
                out = f"--out=reports/{index}"
                subprocess.run([*command, out], cwd=folder, capture_output=True, check=False)
        tables, *_ = collect([folder / "reports"])
        found = histories(*in_order(tables.metrics, [folder]), repository.project)
    changes = [change for history in found for change in history.changes]
    hits = sum(change.after.commit in commits[2::2] and change.factor > 1 for change in changes)
    print(
        f"the gate's ratio: {hits} of {_COMMITS} steps of 10% are found at their commits,",
        f"with {len(changes) - hits} false alarms in {_COMMITS} unchanged pairs.",
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["--one"]:
        print(json.dumps(one_commit()))
    else:
        report(record())
        through_the_gate()
