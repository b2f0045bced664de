"""What `verify` found, arranged for the terminal and the page alike."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from gradgauge.grading.checks import WORST
from gradgauge.results.records import CaseResult


@dataclass(frozen=True)
class Finding:
    """One kind of fault of a variant in a dtype: an example, and every regime that shows it."""

    example: CaseResult
    regimes: list[str]

    @property
    def heading(self) -> str:
        setting = self.example.setting
        return f"{setting.routine}, {self.example.variant}, {setting.dtype}, {setting.workload}"

    def details(self) -> list[str]:
        others = [name for name in self.regimes if name != self.example.setting.workload]
        return [f"  {self.example.reason}", *[f"  also in: {', '.join(others)}"] * bool(others)]


@dataclass(frozen=True)
class Grades:
    """A variant's largest errors in one quantity, over all regimes."""

    routine: str
    quantity: str
    variant: str
    error: float
    largest_error: float | None
    ulps: float | None
    bound_used: float


def replay_command(result: CaseResult) -> str:
    command = ["gradgauge", "verify", *(result.flags or ())]
    if result.specimen:
        return shlex.join([*command, "--case", result.specimen])
    setting = result.setting
    words = [*command, "--routine", setting.routine, "--variant", result.variant]
    words += ["--workload", setting.workload, "--dtype", setting.dtype]
    for flag, value, default in (
        ("--device", setting.device, "cpu"),
        ("--threads", setting.threads, 1),
        ("--seed", result.seed, 0),
    ):
        words += [flag, str(value)] if value != default else []
    return shlex.join(words)


def notable(results: list[CaseResult]) -> list[CaseResult]:
    """The cases that are wrong outright, less those where float32 already shows as much."""
    wrong = [
        result
        for result in results
        if result.status == "error"
        # Half types fail nearly every comparison with themselves, so ask for a measured error.
        or any(
            c.gross and (c.error is not None or result.setting.dtype == "float32")
            for c in result.checks
        )
    ]
    places = [(r.setting.routine, r.variant, r.setting.workload) for r in wrong]
    in_float32 = {p for p, r in zip(places, wrong, strict=True) if r.setting.dtype == "float32"}
    return [
        result
        for place, result in zip(places, wrong, strict=True)
        if result.setting.dtype == "float32" or place not in in_float32
    ]


def findings(results: Iterable[CaseResult], *, each: bool = False) -> list[Finding]:
    """Failed and broken cases. Unless `each`, those that differ only in regime are merged."""
    kinds: dict[object, list[CaseResult]] = {}
    for result in results:
        if result.status in ("failed", "error"):
            setting = result.setting
            quantity, finite = result.reason.partition(":")[0], _severity(result) < WORST
            kind = (
                setting.routine,
                result.variant,
                setting.dtype,
                setting.device,
                quantity,
                finite,
            )
            kinds.setdefault(id(result) if each else kind, []).append(result)
    return [
        Finding(max(cases, key=_severity), list(dict.fromkeys(c.setting.workload for c in cases)))
        for cases in kinds.values()
    ]


def grades(results: Iterable[CaseResult], dtype: str) -> list[Grades]:
    graded: dict[
        tuple[str, str], dict[str, list[tuple[float, float | None, float | None, float]]]
    ] = {}
    for result in results:
        for check in result.checks:
            if result.setting.dtype == dtype and check.error is not None:
                variants = graded.setdefault((result.setting.routine, check.quantity), {})
                figures = (check.error, check.largest_error, check.ulps, check.bound_used)
                variants.setdefault(result.variant, []).append(figures)
    return [
        Grades(
            routine,
            quantity,
            variant,
            max(row[0] for row in rows),
            max((row[1] for row in rows if row[1] is not None), default=None),
            max((row[2] for row in rows if row[2] is not None), default=None),
            max(row[3] for row in rows),
        )
        for (routine, quantity), variants in graded.items()
        for variant, rows in variants.items()
    ]


def _severity(result: CaseResult) -> float:
    return result.metrics["bound_used"].value if "bound_used" in result.metrics else WORST
