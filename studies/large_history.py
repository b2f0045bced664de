"""The time and memory that `gradgauge report` takes for a large asv history."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from studies.change_points import noisy_history


def write_history(folder: Path, commits: int, series: int) -> None:
    """Each series is a benchmark of its own, and so has a chart to itself."""
    generator = np.random.default_rng(0)
    times = np.stack([1e-3 * noisy_history(generator, commits, 0.03) for _ in range(series)])
    times[::10, commits // 2 :] *= 1.3
    (folder / "machine").mkdir(parents=True)
    for commit, column in enumerate(times.T.tolist()):
        document = {
            "commit_hash": f"{commit:08x}" * 5,
            "date": 1_700_000_000_000 + 3_600_000 * commit,
            "env_name": "virtualenv",
            "params": {"machine": "machine"},
            "result_columns": ["result", "params", "version", "stats_ci_99_a", "stats_ci_99_b"],
            "results": {
                f"suite{index // 25}.time_{index}": [
                    [value],
                    [],
                    "1",
                    [0.98 * value],
                    [1.02 * value],
                ]
                for index, value in enumerate(column)
            },
            "version": 2,
        }
        (folder / "machine" / f"{commit:08x}.json").write_text(json.dumps(document))


def slowest_page(site: Path) -> float:
    with sync_playwright() as playwright:
        page, seconds = (
            playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(),
            [],
        )
        for file in site.glob("*.html"):
            start = time.monotonic()
            page.goto(file.as_uri())
            seconds.append(time.monotonic() - start)
    return max(seconds)


def main(commits: int = 1000, series: int = 500) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_history(Path(scratch, "results"), commits, series)
        start = time.monotonic()
        command = [sys.executable, "-m", "gradgauge", "report", "results", "--out", "site"]
        _, _, usage = os.wait4(subprocess.Popen(command, cwd=scratch).pid, 0)
        seconds, gigabytes = time.monotonic() - start, usage.ru_maxrss * 1024 / 1e9
        print(f"{commits} commits of {series} series: {seconds:.0f} s, {gigabytes:.2f} GB")
        print(f"The slowest page opens in {slowest_page(Path(scratch, 'site')):.2f} s.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
