"""The fused kernels at ten times the size, on two threads, and on a new process's first call."""

import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from benchmarks._samples import linear_system, synthetic
from benchmarks._scores import normal_scores

from gradgauge import Workload, models
from gradgauge.cases import Setting
from gradgauge.declarations.hard import Maker
from gradgauge.declarations.suite import load_suite
from gradgauge.engine import open_driver
from gradgauge.metrics import memory, timing
from gradgauge.metrics.memory import keep_freed_memory
from gradgauge.subjects.driver import Prepared


def _tensors(factor: int) -> Maker:
    return models.random_parameters(lambda: [(500_000,) for _ in range(10 * factor)])


def _scores(*names: str) -> Callable[[int], Maker]:
    return lambda factor: normal_scores(256, 10_000 * factor, *names)


# The smaller size is already beyond the cache of one core.
_SIZED: dict[str, Callable[[int], Maker]] = {
    "rmsprop": _tensors,
    "grda": _tensors,
    "conjugate_gradient": lambda factor: linear_system(synthetic(2500 * factor, 1000)),
    "sever": lambda factor: synthetic(2500 * factor, 1000),
    "log_esp": _scores("x"),
    "topk_loss": _scores("scores", "target"),
    "neglogp": _scores("logits", "actions"),
    **dict.fromkeys(("entropy", "mode", "sample", "noise_mode"), _scores("logits")),
}
_FIRST_CALL = """
import time, torch, gradgauge_impl
scores = torch.randn(256, 1000, requires_grad=True)
start = time.perf_counter()
gradgauge_impl.smooth_topk_loss(scores, torch.zeros(256).long()).backward()
print(time.perf_counter() - start)
"""


def ratios(name: str) -> tuple[float, float | None, float]:
    """Time and peak memory at ten times the size, and the speed on two threads."""
    routine = load_suite(Path("benchmarks")).routines[name]
    timers, peaks = {}, []
    for factor in (1, 10):
        workload = Workload("sized", _SIZED[name](factor), routine.workloads[0].options)
        driver = open_driver(
            replace(routine, workloads=[workload]), Setting(name, "sized", "float32", "cpu", 1)
        )
        call = driver.prepare(routine.variant("fused"))
        call.run()
        for threads in (2, 1) if factor == 1 else (1,):
            on_threads = Prepared(partial(_run, call, threads), call.refresh)
            timers[f"{factor}x on {threads}"] = timing.Timer(on_threads, driver.device)
        peaks.append(memory.peak_bytes(call.run, driver.device))
    timing.Budget(0.5)(timers)
    shared, small, large = (statistics.median(timer.samples) for timer in timers.values())
    return large / small, peaks[1] / peaks[0] if peaks[0] else None, small / shared


def _run(call: Prepared, threads: int) -> None:
    torch.set_num_threads(threads)
    call.run()


def main() -> None:
    keep_freed_memory()  # Or only the larger size would pay for fresh pages at every call.
    print(f"{'routine':20} time at 10x   peak at 10x   two threads")
    for name in _SIZED:
        time, peak, speed = ratios(name)
        print(
            f"{name:20} {time:10.1f}x {f'{peak:.1f}x' if peak else 'none':>13} {speed:12.2f}x",
            flush=True,
        )
    firsts = [float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL])) for _ in range(5)]
    print(f"first top-k loss and gradient in a new process: {statistics.median(firsts):.2f} s")


if __name__ == "__main__":
    main()
