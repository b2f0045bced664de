"""Reading pytest-benchmark's JSON as rows of our tables."""

import math
from collections.abc import Iterator
from typing import Any

from gradgauge.metrics.definitions import METRICS
from gradgauge.numerics.checks import WORST
from gradgauge.results.tables import Case, Origin, Row, cell, worded_switches

# The median's 95% interval from the quartiles (McGill, Tukey and Larsen 1978).
_NOTCH = 1.57


def is_pytest_benchmark(document: dict[str, Any]) -> bool:
    return "benchmarks" in document and "machine_info" in document


def pytest_rows(document: dict[str, Any]) -> Iterator[Row]:
    machine, commit = document["machine_info"], document.get("commit_info") or {}
    revision = str(commit.get("id") or "unknown").replace("unversioned", "unknown")
    for benchmark in document["benchmarks"]:
        extra, stats = benchmark.get("extra_info") or {}, benchmark["stats"]
        ours = {"routine", "workload", "variant", "role", "versions"} <= set(extra)
        parts = [
            (machine.get("cpu") or {}).get("brand_raw"),
            f"python {machine.get('python_version')}",
        ]
        origin = Origin(
            "pytest-benchmark", revision, bool(commit.get("dirty")),
            str(document.get("datetime") or "unknown"), str(machine.get("node") or "unknown"),
            ", ".join(map(str, filter(None, [*parts, ours and extra.get("environment")]))),
        )  # fmt: skip
        case, known, versions = _foreign_case(benchmark), {}, {}
        if ours:
            texts = ("routine", "workload", "dtype", "device", "variant", "role")
            names: dict[str, Any] = {name: str(extra[name]) for name in texts}
            case = Case(**names, threads=int(extra["threads"]))
            case = case._replace(
                fallbacks=" ".join(extra.get("fallbacks") or ()),
                card=str(extra.get("card") or ""),
                switches=worded_switches(extra.get("switches")),
            )
            known, versions = (
                {key: str(extra[key]) for key in ("status", "reason")},
                extra["versions"],
            )

        median, spread = stats.get("median"), stats.get("iqr")
        time = cell("time", median, "s", version=versions.get("time", ""), **known)
        if isinstance(spread, int | float) and math.isfinite(spread) and stats.get("rounds"):
            reach = _NOTCH * spread / math.sqrt(stats["rounds"])
            time = time._replace(low=max(time.value - reach, 0), high=time.value + reach)
        yield (*origin, *case, *time)
        # Up to 0.2.0, a failed check without an error was stored with its share of the bound.
        if ours and 1 < (extra.get("error") or 0) == extra.get("bound_used", 0) < WORST:
            extra = extra | {"error": None}
        for name in (name for name in METRICS if ours and name in extra):
            version = versions.get("error" if name in ("error", "bound_used") else "time", "")
            yield (
                *origin,
                *case,
                *cell(name, extra[name], METRICS[name].unit, version=version, **known),
            )


def _foreign_case(benchmark: dict[str, Any]) -> Case:
    file, _, test = str(benchmark["fullname"]).partition("::")
    return Case(file, test or file)
