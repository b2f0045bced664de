"""Words choose among `clean`, `watch`, `faults` and `operators`. Others choose within those."""

import io
import json
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr
from pathlib import Path
from statistics import median
from typing import Any

import gradgauge
from studies.audit.faults import FAULTS

_SCRIPT = str(Path(__file__).with_name("training.py"))
_STAND_IN = (
    "import runpy, sys; from gradgauge.devices import open_device; open_device('npu-standin'); "
    "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
)
_MOST_TIME, _MOST_MEMORY, _MOST_TO_WATCH = 20, 3, 1.1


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
            slower, memory = (audited[key] / plain[key] for key in ("seconds", "memory"))
            same, cases = (
                audited["digest"] == plain["digest"],
                table.drop_duplicates(["routine", "workload", "dtype", "device"]),
            )
            calls = cases.groupby("status").calls.sum().to_dict()
            print(
                f"{model} {mode}: exit {status}, {calls}, same bits: {same},",
                f"{slower:.1f}x the time of {plain['seconds']:.1f} s,",
                f"{memory:.2f}x the memory of {plain['memory'] / 1e9:.1f} GB",
                flush=True,
            )
            met &= status == 0 and same and slower <= _MOST_TIME and memory <= _MOST_MEMORY
    return met


def watch(words: list[str]) -> bool:
    """Time single steps with and without `until_nan`, in turns."""
    from studies.audit.training import image_model, language_model

    met = True
    for name, make in (("gpt", language_model), ("resnet", image_model)):
        model, batch, build = make(True)
        optimizer, ratios = build(model.train().parameters()), []
        for _ in range(7):
            plain = _step_seconds(model, batch, optimizer)
            with (
                tempfile.TemporaryDirectory() as out,
                redirect_stderr(io.StringIO()),
                gradgauge.audit(out, until_nan=True),
            ):
                ratios.append(_step_seconds(model, batch, optimizer) / plain)
        print(f"{name}: {median(ratios):.2f}x a step of {plain:.2f} s", flush=True)
        met &= median(ratios) <= _MOST_TO_WATCH
    return met


def _step_seconds(model: Any, batch: dict[str, Any], optimizer: Any) -> float:
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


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
    studies = {study.__name__: study for study in (clean, watch, faults, operators)}
    others = [word for word in sys.argv[1:] if word not in studies]
    chosen = [study for name, study in studies.items() if name in sys.argv] or studies.values()
    sys.exit(not all([study(others) for study in chosen]))  # noqa: C419  Each must run.
