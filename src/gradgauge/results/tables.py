"""Results as tables of cases, metrics and checks. Every report is made from these."""

import math
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from gradgauge.metrics.definitions import METRICS, Reading
from gradgauge.numerics.checks import Check
from gradgauge.results.records import Result
from gradgauge.results.store import Run

if TYPE_CHECKING:
    import pandas as pd


class Origin(NamedTuple):
    """What the rows of one file share."""

    source: str  # "run", "verify", "audit", "compare", "asv" or "pytest-benchmark"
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
    saved_case: str = ""
    exception: str = ""
    location: str = ""
    known: str = ""
    card: str = ""
    switches: str = ""
    extreme: bool = False
    swept: str = ""  # In a sweep: the name of the size, and its value.
    swept_size: int | None = None
    # In an audit.
    phase: str = ""
    module: str = ""
    library_location: str = ""
    shapes: str = ""
    step: int | None = None
    position: int | None = None
    calls: int | None = None
    msprobe_grade: str = ""
    rank: int | None = None
    baseline: str = ""  # What a ratio is to: a variant, or in a comparison the base's commit.
    verdict: str = ""  # The gate's.
    explanation: str = ""  # The gate's causes of a regression, one to a line.


class Cell(NamedTuple):
    metric: str
    value: float
    unit: str
    low: float | None = None
    high: float | None = None
    status: str = "ok"
    reason: str = ""
    version: str = ""
    noise_floor: float | None = None
    samples: tuple[float, ...] = ()  # Of a time, in the order of the rounds.


Row = tuple[Any, ...]  # An Origin, a Case and a Cell, end to end.
MOST_ROWS = 2_000_000
_CASE = [*Origin._fields, *Case._fields]
_SITE = Case._fields[Case._fields.index("phase") : Case._fields.index("baseline")]
_TYPES = {"seed": "int64", "dirty": "bool", "extreme": "bool"}
_TYPES |= dict.fromkeys(
    ("threads", "elements", "swept_size", "step", "position", "calls", "rank"), "Int64"
)
_TYPES |= dict.fromkeys(("value", "low", "high", "noise_floor"), "float64")
_CHECK_NUMBERS = ["bound_used", "error", "largest_error", "ulps", "first_not_finite", "limit"]
_CHECK = ["case_id", "status", "why_unchecked", "decisive", "gross", "limit_kind", "limit_origin"]
_CHECK += ["finding", "failure", "hint"]
_CHECK_NUMBERS += ["smallest_gain", "smallest_element"]
# A case that has no value for one of these still gets its row, so that it cannot go unseen.
_ALWAYS_SHOWN = {"error": ("time", "peak_memory", "error"), "unchecked": ("error",)}
_ALWAYS_SHOWN["failed"] = _ALWAYS_SHOWN["unchecked"]
_ALWAYS_SHOWN["unavailable"] = _ALWAYS_SHOWN["error"]
# What a case measures, and where. Several runs of the same count as one, the last.
JOB = ["source", "routine", "workload", "dtype"]
PLACE = ["machine", "device", "threads", "environment"]


@dataclass(frozen=True, eq=False)
class Tables:
    """The three tables are joined by the column `case_id`."""

    metrics: "pd.DataFrame"  # A row for each metric of each case, with the case's columns.
    checks: "pd.DataFrame"

    @classmethod
    def of(cls, rows: Iterable[Row], checks: Mapping[Row, dict[str, Any]]) -> "Tables":
        """Build the tables. A check's key is its case's Origin and Case, and then its own index."""
        import pandas as pd  # Workers and asv's environments do without it.

        rows, ids = list(rows), dict[Row, int]()
        metrics = pd.DataFrame(rows, columns=[*_CASE, *Cell._fields]).astype(_TYPES)
        metrics["case_id"] = [ids.setdefault(row[: len(_CASE)], len(ids)) for row in rows]
        records = [each | {"case_id": ids[key[:-1]]} for key, each in checks.items()]
        table = pd.DataFrame(records, columns=[*_CHECK, *(each.name for each in fields(Check))])
        types = dict.fromkeys(_CHECK_NUMBERS, "float64") | {"decisive": "bool", "gross": "bool"}
        return cls(metrics, table.astype(types | {"case_id": "int64"}))

    @classmethod
    def of_run(cls, run: Run) -> "Tables":
        return cls.of(*rows_of(run))

    def where(self, rows: "pd.DataFrame") -> "Tables":
        """Return the tables with only these rows of the metrics."""
        return Tables(rows, self.checks[self.checks.case_id.isin(rows.case_id)])

    def public(self) -> "pd.DataFrame":
        """Return the one table that `gradgauge.load` and results.csv show."""
        # The figures come before the columns that are empty in most rows.
        later = list(Case._fields[Case._fields.index("saved_case") :])
        first = [name for name in (*_CASE, *Cell._fields) if name not in (*later, "samples")]
        return self.metrics[first + later]

    @cached_property
    def cases(self) -> "pd.DataFrame":
        """A row for each case, with a column for each metric, and the interval of its time."""
        keys = [*JOB, *PLACE, "flags", "variant", "seed"]
        table = self.metrics.fillna({"threads": 0}).drop_duplicates([*keys, "metric"], keep="last")
        values = table.pivot(index=keys, columns="metric", values="value").reindex(
            columns=list(METRICS)
        )
        rank = (table.metric == "time") * 2 + (table.metric == "error")
        facts = table.iloc[rank.argsort(kind="stable")].drop_duplicates(keys, keep="last")
        # asv has a status for each metric, and a case has failed if any of them has.
        broken = table[table.status.isin(["failed", "error"])].drop_duplicates(keys)
        worst = facts[keys].join(broken.set_index(keys)[["status", "reason"]], on=keys)
        facts = facts.assign(**{n: worst[n].fillna(facts[n]) for n in ("status", "reason")})
        return facts.sort_index().drop(columns=["metric", "value", "unit"]).join(values, on=keys)


def cell(metric: str, value: Any, unit: str, **known: Any) -> Cell:
    """Make a cell from a stored value. One that is null, NaN or infinite is never `ok`."""
    for end in ("low", "high"):
        known[end] = known[end] if _is_finite(known.get(end)) else None
    if _is_finite(value):
        return Cell(metric, float(value), unit, **known)
    if known.get("status", "ok") == "ok":
        status, reason = "error", "the measurement failed"
        if isinstance(value, float):
            status, reason = (
                ("unavailable", "skipped") if math.isnan(value) else ("failed", "infinite")
            )
        known |= {"status": status, "reason": reason}
    return Cell(metric, math.nan, unit, **known)


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def rows_of(run: Run) -> tuple[list[Row], dict[Row, dict[str, Any]]]:
    """Return a run's rows of metrics and its checks, in the form that `Tables.of` takes."""
    rows, checks, origins = [], dict[Row, dict[str, Any]](), dict[object, Origin]()
    for result in run.results:
        setting, inputs = result.setting, result.inputs or {}
        if (place := (result.shard, setting.device)) not in origins:
            found = run.environment if result.shard is None else run.shards[result.shard]
            origins[place] = origin_of(run.command, found, setting.device)
        case = *origins[place], *Case(
            str(setting.routine), str(setting.workload), str(setting.dtype), str(setting.device),
            int(setting.threads), str(result.variant), result.role, int(result.seed),
            inputs.get("elements"), inputs.get("options", ""), inputs.get("checksum", ""),
            " ".join(result.fallbacks or ()), shlex.join(result.flags or ()),
            result.saved_case or "", result.exception or "", result.location or "",
            result.known or "", result.card or "", worded_switches(result.switches),
            bool(result.extreme), *(result.size or ()),
            **{name: value for name, value in (result.site or {}).items() if name in _SITE},
        )  # fmt: skip
        shown = (
            ()
            if result.role == "reference" and result.metrics
            else _ALWAYS_SHOWN.get(result.status)
        )
        missing = {
            name: Reading(math.nan, METRICS[name].unit)
            for name in shown or ()
            if name not in result.metrics
        }
        for name, each in (missing | result.metrics).items():
            figure = cell(
                name, each.value, each.unit, low=each.low, high=each.high,
                status=result.status, reason=result.reason, version=each.version,
                noise_floor=result.noise_floor if name == "error" else None,
                samples=tuple(map(float, each.samples or ())),
            )  # fmt: skip
            rows.append((*case, *figure))
        checks |= {(*case, n): _check_row(each, result) for n, each in enumerate(result.checks)}
    return rows, checks


def worded_switches(switches: Mapping[str, Any] | None) -> str:
    return ", ".join(f"{name}={value}" for name, value in (switches or {}).items())


def _check_row(check: Check, result: Result) -> dict[str, Any]:
    kind, value, origin = vars(check.limit).values() if check.limit else ("", None, "")
    return vars(check) | {
        "status": check.status,
        "why_unchecked": check.why_unchecked,
        "decisive": check.status != "ok" and check is result.decisive_check,
        "gross": check.gross,
        "failure": (failure := "" if check.passed else str(check)),
        "finding": failure if failure and any(check is c for c in result.causes) else "",
        "hint": result.hint or "",
        "cause": check.cause or "",
        "remark": check.remark or "",
        "limit": value,
        "limit_kind": kind,
        "limit_origin": origin,
    }


def origin_of(command: str, found: dict[str, Any], device: str) -> Origin:
    versions = {k: v for k, v in (found.get("versions") or {}).items() if v and k != "gradgauge"}
    parts = [found.get("processor"), *(f"{name} {version}" for name, version in versions.items())]
    parts += map(str, (found.get("switches") or {}).values())
    if card := (found.get("accelerators") or {}).get(device):
        parts.append(_summary(card))
    commit, date, machine = (
        str(found.get(key) or "unknown") for key in ("commit", "date", "machine")
    )
    environment = ", ".join(map(str, filter(None, parts)))
    return Origin(command, commit, bool(found.get("dirty")), date, machine, environment)


def _summary(card: dict[str, Any]) -> str:
    settings = card.get("versions", {}) | card.get("switches", {})
    return ", ".join([card["model"], *(f"{name} {value}" for name, value in settings.items())])
