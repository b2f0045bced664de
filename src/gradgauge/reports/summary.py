"""A run's results, arranged and worded for the terminal and the page alike."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gradgauge.cases import Setting
from gradgauge.devices import is_timed
from gradgauge.reports import figures
from gradgauge.results.records import CaseResult


@dataclass(frozen=True)
class Line:
    result: CaseResult
    time: str
    interval: str
    speed: str
    first_call: str
    peak_memory: str
    state_memory: str
    error: str
    limit: str
    counts: str

    @property
    def verdict(self) -> str:
        unchecked = self.result.role == "reference" and self.result.status == "ok"
        return "reference" if unchecked else self.result.status


def by_routine(results: Iterable[CaseResult]) -> dict[str, dict[Setting, list[Line]]]:
    groups: dict[Setting, list[CaseResult]] = {}
    for result in results:
        groups.setdefault(result.setting, []).append(result)
    routines: dict[str, dict[Setting, list[Line]]] = {}
    for setting, group in groups.items():
        peer = fastest(group, "peer")
        routines.setdefault(setting.routine, {})[setting] = [_line(each, peer) for each in group]
    return routines


def fastest(group: Iterable[CaseResult], role: str) -> CaseResult | None:
    timed = [result for result in group if result.role == role and "time" in result.metrics]
    return min(timed, key=lambda result: result.metrics["time"].value, default=None)


def standings(groups: dict[Setting, list[Line]]) -> list[tuple[Setting, Line, Line | None]]:
    """The fastest subject and peer, in the first setting of each workload and device."""
    found: dict[tuple[str, str], tuple[Setting, Line, Line | None]] = {}
    for setting, lines in groups.items():
        winners = (fastest((line.result for line in lines), role) for role in ("subject", "peer"))
        ours, theirs = (next((x for x in lines if x.result is best), None) for best in winners)
        if ours is not None:
            found.setdefault((setting.workload, setting.device), (setting, ours, theirs))
    return list(found.values())


def setting_label(setting: Setting) -> str:
    parts = [setting.workload, setting.dtype]
    if setting.device != "cpu":
        parts.append(setting.device)
    if setting.threads != 1:
        parts.append(f"{setting.threads} threads")
    return ", ".join(parts)


def fallback_note(result: CaseResult) -> str:
    if not result.fallbacks:
        return ""
    happened = (
        "ran on the CPU" if is_timed(result.setting.device) else "not in torch-npu's kernel table"
    )
    return f"{happened}: {', '.join(result.fallbacks)}"


def tally(results: list[CaseResult]) -> str:
    sentences = []
    for role in ("subject", "peer"):
        counts = Counter(result.status for result in results if result.role == role)
        if counts:
            listed = ", ".join(f"{count} {status}" for status, count in counts.most_common())
            sentences.append(f"{role.capitalize()}s: {listed}.")
    return " ".join(sentences)


def _line(result: CaseResult, peer: CaseResult | None) -> Line:
    def shown(metric: str, wording: Callable[[float], str]) -> str:
        return wording(result.metrics[metric].value) if metric in result.metrics else ""

    interval = speed = ""
    if time := result.metrics.get("time"):
        if time.low is not None and time.high is not None:
            interval = f"±{max(time.high - time.value, time.value - time.low) / time.value:.0%}"
        if peer is not None:
            speed = figures.times(peer.metrics["time"].value / time.value)
    return Line(
        result,
        shown("time", figures.seconds),
        interval,
        speed,
        shown("first_call_time", figures.seconds),
        shown("peak_memory", figures.size),
        shown("state_memory", figures.size),
        shown("error", figures.error),
        shown("bandwidth_share", "{:.0%}".format),
        shown("operations", "{:.0f} ops".format) + shown("host_syncs", ", {:.0f} syncs".format),
    )
