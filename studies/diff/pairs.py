"""Recording the small trainings of `changes.py` in this process."""

import io
import os
import tempfile
import warnings
from collections import Counter
from contextlib import chdir, redirect_stderr
from pathlib import Path

import gradgauge
from studies.diff.changes import DIFFERENT, HARMLESS, train


def record(folder: Path, kind: str, seed: int, change: str) -> gradgauge.Recording:
    quiet = warnings.catch_warnings(action="ignore")
    with quiet, redirect_stderr(io.StringIO()), gradgauge.record(folder) as recording:
        train(kind, seed, change.split("+"))
    return recording


def harmless(words: list[str]) -> bool:
    """Count the exit statuses of each harmless pair over 20 seeds."""
    counts: dict[tuple[str, str], Counter[int]] = {}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for seed in range(int(os.environ.get("SEEDS", 20))):
            for kind, changes in HARMLESS.items():
                a = record(Path("a"), kind, seed, "")
                for change in (each for each in changes if not words or each in words):
                    found = gradgauge.diff(a, record(Path("b"), kind, seed, change))
                    counts.setdefault((kind, change), Counter())[found.status] += 1
                    if found.status or words:
                        print(f"{kind}, {change}, seed {seed}: {found}", flush=True)
    for (kind, change), own in counts.items():
        print(f"{kind}, {change}: {dict(own)}")
    total = sum(counts.values(), Counter())
    print(f"Of {total.total()} harmless pairs, {total[1]} exit with 1 and {total[2]} with 2.")
    return not total[1]


def different(words: list[str]) -> bool:
    """Look for each fault in float32, and with both runs under bfloat16 autocast."""
    named, chosen = 0, {name: x for name, x in DIFFERENT.items() if not words or name in words}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for shared in ("", "autocast"):
            a = record(Path("a"), "text", 0, shared)
            for change, (stage, part) in chosen.items():
                found = gradgauge.diff(a, record(Path("b"), "text", 0, f"{shared}+{change}"))
                first = found.first
                right = found.status == 1 and first and first.stage == stage and part in str(found)
                named += bool(right)
                print(f"{shared or 'float32'}, {change}{', MISSED' * (not right)}: {found}")
    print(f"{named} of {2 * len(chosen)} faults were named first.")
    return named == 2 * len(chosen)
