"""Words choose among `harmless`, `different`, `trainers` and `cost`. Others choose within one."""

import json
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import gradgauge
from studies.diff.pairs import different, harmless

_TRAINERS = str(Path(__file__).with_name("trainers.py"))
_MODELS = str(Path(__file__).parents[1] / "audit/training.py")
_MOST_TIME, _MOST_MEMORY = 6, 3
# For each trusted run, the runs that must compute the same.
_SAME = {
    "trainer": ("trainer --accumulate=4", "trainer --checkpointed --eager --fused --autocast"),
    "loop": ("lightning", "lightning --accumulate=2 --checkpointed --autocast"),
}


def _run(*command: str) -> str:
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def trainers(words: list[str]) -> bool:
    """Before 4.46, transformers took a mean of means over micro-batches, which must be found."""
    version = metadata.version("transformers")
    is_old, met = tuple(map(int, version.split(".")[:2])) < (4, 46), True
    with tempfile.TemporaryDirectory() as folder:
        a, b = f"{folder}/a", f"{folder}/b"
        for trusted, others in _SAME.items():
            if is_old and trusted != "trainer":
                continue
            _run("-m", "gradgauge", "record", "--out", a, _TRAINERS, trusted)
            for other in others:
                _run("-m", "gradgauge", "record", "--out", b, _TRAINERS, *other.split())
                found = gradgauge.diff(a, b)
                print(f"transformers {version}, {other}, against {trusted}: {found}", flush=True)
                if is_old and "accumulate" in other:
                    met &= found.status == 1 and bool(found.first and found.first.stage == "loss")
                else:
                    met &= found.passed
    return met


def cost(words: list[str]) -> bool:
    met = True
    for model, mode in ((x, y) for x in ("gpt", "resnet") for y in ("float32", "autocast")):
        if set(words) <= {model, mode}:
            with tempfile.TemporaryDirectory() as out:
                outputs = [
                    _run(*start, _MODELS, model, mode)
                    for start in ((), ("-m", "gradgauge", "record", "--out", out))
                ]
                size = Path(out, "recording.json").stat().st_size
            plain, recorded = (
                json.loads(next(line for line in each.splitlines() if line.startswith("{")))
                for each in outputs
            )
            time, memory = (recorded[key] / plain[key] for key in ("seconds", "memory"))
            print(
                f"{model} {mode}: {time:.1f}x the time of {plain['seconds']:.1f} s,",
                f"{memory:.2f}x the memory of {plain['memory'] / 1e9:.1f} GB, {size / 1e6:.1f} MB",
                flush=True,
            )
            met &= time <= _MOST_TIME and memory <= _MOST_MEMORY
    return met


if __name__ == "__main__":
    studies = {study.__name__: study for study in (harmless, different, trainers, cost)}
    others = [word for word in sys.argv[1:] if word not in studies]
    chosen = [study for name, study in studies.items() if name in sys.argv] or studies.values()
    sys.exit(not all([study(others) for study in chosen]))  # noqa: C419  Each must run.
