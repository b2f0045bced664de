"""The long table: a row for each metric of each case."""

import math
import shlex
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from gradgauge.results.records import CORE_METRICS, UNITS, Metric, noise_floor
from gradgauge.results.store import Run

if TYPE_CHECKING:
    import pandas as pd


class Origin(NamedTuple):
    """What the rows of one file share."""

    source: str  # "run", "verify", "asv" or "pytest-benchmark"
    commit: str
    dirty: bool
    date: str
    machine: str
    environment: str


class Case(NamedTuple):
    routine: str
    workload: str
    dtype: str = ""
    device: str = ""
    threads: int | None = None
    variant: str = ""
    role: str = "subject"
    seed: int = 0
    elements: int | None = None
    options: str = ""
    checksum: str = ""
    fallbacks: str = ""
    flags: str = ""


class Reading(NamedTuple):
    metric: str
    value: float
    unit: str
    low: float | None = None
    high: float | None = None
    status: str = "ok"
    reason: str = ""
    version: str = ""
    noise_floor: float | None = None


Row = tuple[Any, ...]  # An Origin, a Case and a Reading, end to end.
COLUMNS = (*Origin._fields, *Case._fields, *Reading._fields)
_TYPES = {"threads": "Int64", "elements": "Int64", "seed": "int64", "dirty": "bool"}
_TYPES |= dict.fromkeys(("value", "low", "high", "noise_floor"), "float64")


def to_table(rows: Iterable[Row]) -> "pd.DataFrame":
    import pandas as pd  # Workers and asv's environments do without it.

    return pd.DataFrame(list(rows), columns=list(COLUMNS)).astype(_TYPES)


def reading(metric: str, value: Any, unit: str, **known: Any) -> Reading:
    """Of a stored value that may be null, NaN or infinite. None of those is `ok`."""
    for end in ("low", "high"):
        known[end] = known[end] if _is_finite(known.get(end)) else None
    if _is_finite(value):
        return Reading(metric, float(value), unit, **known)
    if known.get("status", "ok") == "ok":
        status, reason = "error", "the measurement failed"
        if isinstance(value, float):
            status, reason = (
                ("unavailable", "skipped") if math.isnan(value) else ("failed", "infinite")
            )
        known |= {"status": status, "reason": reason}
    return Reading(metric, math.nan, unit, **known)


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def origin_of(run: Run) -> Origin:
    found = run.environment
    versions = {k: v for k, v in (found.get("versions") or {}).items() if v and k != "gradgauge"}
    parts = [found.get("processor"), *(f"{name} {version}" for name, version in versions.items())]
    parts += map(str, (found.get("switches") or {}).values())
    commit, date, machine = (
        str(found.get(key) or "unknown") for key in ("commit", "date", "machine")
    )
    environment = ", ".join(map(str, filter(None, parts)))
    return Origin(run.command, commit, bool(found.get("dirty")), date, machine, environment)


def rows_of(run: Run) -> Iterator[Row]:
    host = origin_of(run)
    origins = {
        name: host._replace(environment=f"{host.environment}, {_summary(card)}")
        for name, card in (run.environment.get("accelerators") or {}).items()
    }
    for result in run.results:
        setting, inputs = result.setting, result.inputs or {}
        case = Case(
            str(setting.routine), str(setting.workload), str(setting.dtype), str(setting.device),
            int(setting.threads), str(result.variant), result.role, int(result.seed),
            inputs.get("elements"), inputs.get("options", ""), inputs.get("checksum", ""),
            " ".join(result.fallbacks or ()), shlex.join(result.flags or ()),
        )  # fmt: skip
        # A case that could not be measured still has rows, so that it cannot go missing unseen.
        missing = () if result.measurable else CORE_METRICS
        metrics = {name: Metric(math.nan, UNITS[name]) for name in missing} | result.metrics
        for name, metric in metrics.items():
            figure = reading(
                name, metric.value, metric.unit, low=metric.low, high=metric.high,
                status=result.status, reason=result.reason, version=metric.version,
                noise_floor=noise_floor(result.checks) if name == "error" else None,
            )  # fmt: skip
            yield (*origins.get(setting.device, host), *case, *figure)


def _summary(card: dict[str, Any]) -> str:
    settings = card.get("versions", {}) | card.get("switches", {})
    return ", ".join([card["model"], *(f"{name} {value}" for name, value in settings.items())])
