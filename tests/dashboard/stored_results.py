"""Result files as gradgauge, asv and pytest-benchmark write them."""

import json

from gradgauge import Check
from gradgauge.cases import Setting
from gradgauge.results.records import Result, encode
from gradgauge.results.store import Run


def case(
    time,
    routine="toy",
    variant="ours",
    workload="w",
    dtype="float32",
    device="cpu",
    threads=1,
    **more,
):
    role = {"torch": "peer", "torch_mv": "reference"}.get(variant, "subject")
    result = Result(Setting(routine, workload, dtype, device, threads), variant, role)
    result.inputs = {
        "elements": more.get("elements", 100),
        "options": "",
        "checksum": more.get("checksum", "0"),
    }
    if time is not None:
        metric = result.record("time", time)
        reach, metric.version = 1 + more.get("noise", 0.01), more.get("version", "1")
        metric.low, metric.high = time / reach, time * reach
        metric.samples = more.get("samples")
        result.record("peak_memory", more.get("memory", 1000))
        error = more.get("error", 1e-7)
        result.judge([Check("value", 0.1, error=error, noise_floor=6e-8, msprobe=[error] * 3)])
        result.record("error", error)
        result.record("bound_used", 0.1)
    result.status, result.reason = more.get("status", "ok"), more.get("reason", "")
    return result


def write_ours(folder, results, commit="a" * 40, day=1, machine="box", torch="2.13", command="run"):
    environment = {
        "commit": commit,
        "dirty": False,
        "machine": machine,
        "versions": {"torch": torch},
    }
    folder.mkdir(parents=True)
    environment["date"] = f"2026-01-{day:02}T00:00:00+00:00"
    (folder / "results.json").write_text(
        Run(environment, results, complete=True, command=command).to_json()
    )
    return folder


def write_asv(folder, commit, results, version=2):
    document = {
        "commit_hash": commit,
        "date": 1_700_000_000_000,
        "env_name": "py3.11",
        "params": {"machine": "box", "num_cpu": "8"},
        "result_columns": ["result", "params", "version", "stats_ci_99_a", "stats_ci_99_b"],
        "results": results,
        "version": version,
    }
    (folder / "box").mkdir(parents=True, exist_ok=True)
    (folder / "box/machine.json").write_text('{"machine": "box", "version": 1}')
    (folder / f"box/{commit[:8]}-py3.11.json").write_text(json.dumps(document))
    return folder


def write_pytest_benchmark(file, median):
    benchmark = {
        "fullname": "tests/test_io.py::test_read[big]",
        "stats": {"median": median, "iqr": 0.1, "rounds": 25},
    }
    document = {
        "machine_info": {"node": "box"},
        "commit_info": {"id": "c" * 40},
        "benchmarks": [benchmark],
    }
    file.write_text(json.dumps(document))
    return file


def write_comparison(folder, base, head, ratio, verdict, **more):
    side = encode(case(1.0))
    time = {"ratio": ratio, "low": ratio - 0.02, "high": ratio + 0.02, "verdict": verdict}
    document = {
        "format": "gradgauge-comparison",
        "format_version": 1,
        "base": {"commit": base},
        "head": {"commit": head},
        "environments": [{"machine": "box", "date": "2026-01-01T00:00:00+00:00"}],
        "cases": [{"base": side, "head": side, "time": time, "regressions": [], "note": ""} | more],
    }
    folder.mkdir(parents=True)
    (folder / "comparison.json").write_text(json.dumps(document))
