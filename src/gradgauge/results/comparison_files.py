"""Reading the gate's comparison.json as rows: each case's ratio of times, and its verdict."""

import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradgauge.core.files import decoding
from gradgauge.metrics.definitions import METRICS, in_unit
from gradgauge.results.tables import Case, Cell, Row, origin_of

FORMAT, FORMAT_VERSION = "gradgauge-comparison", 1
METRIC = "time_to_base"


def comparison_rows(file: Path, stored: Any) -> Iterator[Row]:
    with decoding(file, stored, FORMAT, FORMAT_VERSION) as document:
        found, head = document["environments"][0], document["head"]["commit"]
        if head:  # Otherwise it was the working tree.
            found = found | {"commit": head, "dirty": False}
        base = str(document["base"]["commit"] or "unknown")
        for each in document["cases"]:
            result, time = each["head"], each["time"] or {}
            verdict, reason = _verdict(each)
            if each.get("accuracy_only") and verdict != "regressed":
                continue
            keys = ("routine", "workload", "dtype", "device", "variant", "role")
            names: dict[str, Any] = {key: str(result[key]) for key in keys}
            case = Case(**names, threads=int(result["threads"]), baseline=base, verdict=verdict)
            case = case._replace(flags=shlex.join(result.get("flags") or ()))
            status = "unchecked" if verdict == "not compared" else "ok"
            time = {} if "tracked" in result["metrics"] else time  # That is no ratio of times.
            ratio = float(time.get("ratio", math.nan))
            figure = Cell(METRIC, ratio, "ratio", time.get("low"), time.get("high"), status, reason)
            yield (*origin_of("compare", found, case.device), *case, *figure)


def _verdict(case: dict[str, Any]) -> tuple[str, str]:
    others = [each for each in case["regressions"] if each["metric"] != "time"]
    if others:
        return "regressed", "; ".join(map(_worded, others))
    if case.get("doubt") or case["note"] == "new":
        return "not compared", str(case.get("doubt") or "it is new")
    return str((case["time"] or {}).get("verdict", "not timed")), str(case["note"])


def _worded(regression: dict[str, Any]) -> str:
    name, ends = regression["metric"], [regression["base"], regression["head"]]
    if name in METRICS and all(isinstance(end, int | float) for end in ends):
        levels = " → ".join(in_unit(end, METRICS[name].unit) for end in ends)
        return f"{name.replace('_', ' ')} {levels}"
    return f"{name}: {regression.get('detail') or ' → '.join(map(str, ends))}"
