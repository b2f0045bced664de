"""Checking the checker: plant one fault at a time in a copy of the routines, and run `verify`."""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gradgauge.cases import thread_count
from gradgauge.results.store import FILE_NAME, read_run
from studies.faults import FAULTS, IMPL, Fault


def catch(fault: Fault) -> str | None:
    """Where and how `verify` fails the faulty subject. A mere exception does not count."""
    with tempfile.TemporaryDirectory() as folder:
        package = shutil.copytree(
            IMPL, Path(folder) / IMPL.name, ignore=shutil.ignore_patterns("__pycache__")
        )
        fault.plant(package)
        command = [sys.executable, "-m", "gradgauge", "verify", "--fail-fast", "--jobs=1"]
        command += ["--routine", fault.routine, "--variant", fault.variant, "--out", folder]
        environment = os.environ | {"PYTHONPATH": folder}
        finished = subprocess.run(command, env=environment, capture_output=True, check=False)
        results = read_run(Path(folder) / FILE_NAME).results
    failed = [result for result in results if result.status == "failed"]
    if finished.returncode != 1 or not failed:
        return None
    return f"{failed[0].setting.workload}, {failed[0].setting.dtype}: {failed[0].reason}"


def main(words: list[str]) -> int:
    faults = [fault for fault in FAULTS if not words or any(word in str(fault) for word in words)]
    missed = 0
    with ThreadPoolExecutor(thread_count("all")) as pool:
        for fault, caught in zip(faults, pool.map(catch, faults), strict=True):
            print(
                f"{'caught' if caught else 'MISSED'}  {fault}\n        {caught or ''}", flush=True
            )
            missed += caught is None
    print(f"{len(faults) - missed} of {len(faults)} planted faults caught")
    return int(missed > 0 or not faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
