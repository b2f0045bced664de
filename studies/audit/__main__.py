"""Words choose among `clean`, `faults` and `operators`. Any others choose within that study."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gradgauge
from studies.audit.faults import FAULTS

_SCRIPT = str(Path(__file__).with_name("training.py"))
_STAND_IN = (
    "import runpy, sys; from gradgauge.devices import open_device; open_device('npu-standin'); "
    "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
)
_MOST_TIME, _MOST_MEMORY = 20, 3


def _run(*command: str) -> tuple[int, dict[str, Any]]:
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=False)
    lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
    if not lines:
        sys.exit(done.stdout + done.stderr)
    return done.returncode, json.loads(lines[0])


def _audit(model: str, mode: str, *more: str) -> tuple[int, dict[str, Any], Any]:
    with tempfile.TemporaryDirectory() as out:
        flags = ["--device=npu-standin"] * (mode == "standin") + ["--steps=1"] * bool(more)
        status, figures = _run(
            "-m", "gradgauge", "audit", "--out", out, *flags, _SCRIPT, model, mode, *more
        )
        figures["case"] = max((x.stat().st_size for x in Path(out).glob("cases/*")), default=0)
        return status, figures, gradgauge.load(out)


def clean(words: list[str]) -> bool:
    met = True
    for model, mode in dict.fromkeys((fault.model, fault.mode) for fault in FAULTS.values()):
        if set(words) <= {model, mode}:
            _, plain = _run(*["-c", _STAND_IN] * (mode == "standin"), _SCRIPT, model, mode)
            status, audited, table = _audit(model, mode)
            time, memory = (audited[key] / plain[key] for key in ("seconds", "memory"))
            same, cases = (
                audited["digest"] == plain["digest"],
                table.drop_duplicates(["routine", "workload", "dtype", "device"]),
            )
            calls = cases.groupby("status").calls.sum().to_dict()
            print(
                f"{model} {mode}: exit {status}, {calls}, same bits: {same},",
                f"{time:.1f}x the time of {plain['seconds']:.1f} s,",
                f"{memory:.2f}x the memory of {plain['memory'] / 1e9:.1f} GB",
                flush=True,
            )
            met &= status == 0 and same and time <= _MOST_TIME and memory <= _MOST_MEMORY
    return met


def faults(words: list[str]) -> bool:
    chosen = {t: f for t, f in FAULTS.items() if not words or any(word in t for word in words)}
    caught = 0
    for title, fault in chosen.items():
        status, figures, table = _audit(fault.model, fault.mode, "--fault", title)
        named = list(table.routine[table.status == "failed"].unique())
        caught += status == 1 and named[0] == fault.culprit
        print(
            f"{fault.model} {fault.mode}, {title}: {named}, in a case of {figures['case']:,} bytes",
            flush=True,
        )
    print(f"{caught} of {len(chosen)} faults were named first.")
    return caught == len(chosen)


def operators(words: list[str]) -> bool:
    from studies.audit.operators import main

    main(words)
    return True


if __name__ == "__main__":
    studies = {study.__name__: study for study in (clean, faults, operators)}
    others = [word for word in sys.argv[1:] if word not in studies]
    chosen = [study for name, study in studies.items() if name in sys.argv] or studies.values()
    sys.exit(not all([study(others) for study in chosen]))  # noqa: C419  Each must run.
