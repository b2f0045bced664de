"""What changed in one case between two trees, and whether that is a regression."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from gradgauge.cases import Setting
from gradgauge.declarations.thresholds import Thresholds
from gradgauge.devices import is_timed
from gradgauge.gate.sequential import Estimate
from gradgauge.results.records import CaseResult

MEMORY_METRICS = ("peak_memory", "state_memory")
COUNT_METRICS = ("operations", "host_syncs")


@dataclass(frozen=True)
class Regression:
    metric: str  # "status", "time", "error", "fallbacks", or a memory or count metric.
    base: float | str
    head: float | str
    detail: str = ""


@dataclass
class Change:
    base: CaseResult
    head: CaseResult
    thresholds: Thresholds
    # One for each pair of workers: the log ratio, and base's seconds for a call.
    log_ratios: list[float] = field(default_factory=list)
    base_seconds: list[float] = field(default_factory=list)
    time: Estimate | None = None
    cost: float = field(default=0.0, compare=False)  # The seconds that its last pair took.

    @property
    def key(self) -> tuple[Setting, str]:
        return self.head.setting, self.head.variant

    @property
    def name(self) -> str:
        return f"{self.head.setting}, {self.head.variant}"

    @property
    def comparable(self) -> bool:
        return self.base.measurable and self.head.measurable

    @property
    def timeable(self) -> bool:
        return self.comparable and is_timed(self.head.setting.device)

    @property
    def note(self) -> str:
        """A change of status that is no regression."""
        base, head = self.base.status, self.head.status
        if head == "ok":
            return {"ok": "", "unavailable": "new"}.get(base, "mended")
        if self._broke():
            return ""
        return f"{'still ' * (base == head)}{head}: {self.head.reason}"

    def regressions(self) -> list[Regression]:
        found = []
        if self._broke():
            found.append(Regression("status", self.base.status, self.head.status, self.head.reason))
        if self.comparable:
            found += [*self._footprint_regressions(), *self._error_regressions()]
            if new := sorted(set(self.head.fallbacks or ()) - set(self.base.fallbacks or ())):
                found.append(Regression("fallbacks", 0, len(new), ", ".join(new)))
        if self.time is not None and self.time.verdict == "slower":
            found.append(Regression("time", 1.0, self.time.ratio))
        return found

    def _broke(self) -> bool:
        base, head = self.base.status, self.head.status
        if head == "unavailable":  # It disappeared.
            return base != "unavailable"
        return head not in ("ok", base) and (base, head) != ("error", "failed")

    def _footprint_regressions(self) -> Iterator[Regression]:
        for metric in (*MEMORY_METRICS, *COUNT_METRICS):
            if metric in self.base.metrics and metric in self.head.metrics:
                before, after = (side.metrics[metric].value for side in (self.base, self.head))
                if after - before > self.thresholds.allowed_rise(metric, before):
                    yield Regression(metric, before, after)

    def _error_regressions(self) -> Iterator[Regression]:
        """Quantity by quantity, so that a large error in one hides no rise in another."""
        earlier = {check.quantity: check for check in self.base.checks}
        for check in self.head.checks:
            before = earlier.get(check.quantity)
            if before is not None and before.error is not None and check.error is not None:
                floor = max(before.error, before.noise_floor)
                if check.error > self.thresholds.error * floor:
                    yield Regression("error", before.error, check.error, check.quantity)
