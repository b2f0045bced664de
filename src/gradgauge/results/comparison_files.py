"""Reading the gate's comparison.json as rows: each case's ratio of times, and each regression."""

import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradgauge.core.files import decoding
from gradgauge.metrics.definitions import METRICS, TO_BASE, in_unit
from gradgauge.numerics.checks import WORST
from gradgauge.results.causes import Cause
from gradgauge.results.tables import Case, Cell, Row, origin_of

FORMAT, FORMAT_VERSION = "gradgauge-comparison", 1
METRIC = "time" + TO_BASE


def comparison_rows(file: Path, stored: Any) -> Iterator[Row]:
    with decoding(file, stored, FORMAT, FORMAT_VERSION) as document:
        found, head = document["environments"][0], document["head"]["commit"]
        if head:  # Otherwise it was the working tree.
            found = found | {"commit": head, "dirty": False}
        base = str(document["base"]["commit"] or "unknown")
        for each in document["cases"]:
            yield from (
                (*origin_of("compare", found, case.device), *case, *figure)
                for case, figure in _rows(each, base, shlex.join(found.get("flags", ())))
            )


def _rows(stored: dict[str, Any], base: str, flags: str) -> Iterator[tuple[Case, Cell]]:
    result, time = stored["head"], stored["time"] or {}
    keys = ("routine", "workload", "dtype", "device", "variant", "role")
    names: dict[str, Any] = {key: str(result[key]) for key in keys}
    case = Case(**names, threads=int(result["threads"]), baseline=base, flags=flags)

    def explained(metric: str, verdict: str) -> Case:
        causes = (Cause(**x).describe(metric) for x in stored.get("causes", {}).get(metric, ()))
        return case._replace(verdict=verdict, explanation="\n".join(causes))

    if not stored.get("accuracy_only"):
        verdict, reason = str(time.get("verdict", "not timed")), str(stored["note"])
        if stored.get("doubt") or reason == "new":
            verdict, reason = "not compared", str(stored.get("doubt") or "it is new")
        if "tracked" in result["metrics"]:  # That is no ratio of times.
            time, verdict = {}, "not timed" if verdict in ("slower", "faster") else verdict
        ratio = float(time.get("ratio", math.nan))
        status = "unchecked" if verdict == "not compared" else "ok"
        figure = Cell(METRIC, ratio, "ratio", time.get("low"), time.get("high"), status, reason)
        yield explained("time", verdict), figure
    for each in (each for each in stored["regressions"] if each["metric"] != "time"):
        old, new = each["base"], each["head"]
        has_a_size = all(isinstance(x, int | float) and 0 < x < WORST for x in (old, new))
        ratio = new / old if has_a_size else math.nan
        figure = Cell(each["metric"] + TO_BASE, ratio, "ratio", reason=_worded(each))
        yield explained(each["metric"], "regressed"), figure


def _worded(regression: dict[str, Any]) -> str:
    name, ends = regression["metric"], [regression["base"], regression["head"]]
    if name == "tracked":
        return f"{ends[0]:.6g} → {ends[1]:.6g} {regression.get('detail') or ''}".strip()
    if name == "mean_time":
        return f"{ends[1]:.2f}x its base's mean time"
    if name in METRICS and all(isinstance(end, int | float) for end in ends):
        old, new, rise = (in_unit(x, METRICS[name].unit) for x in (*ends, ends[1] - ends[0]))
        levels = f"{old} → {new}" if old != new else f"{old}, and now {rise} more"
        return f"{name.replace('_', ' ')} {levels}"
    return f"{name}: {regression.get('detail') or ' → '.join(map(str, ends))}"
