"""What changed in one case between two trees, and whether that is a regression."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from gradgauge.cases import Setting
from gradgauge.declarations.thresholds import Thresholds
from gradgauge.devices import is_timed
from gradgauge.gate.sequential import Estimate
from gradgauge.metrics.definitions import METRICS
from gradgauge.results.records import Result, why_not_vouched


@dataclass(frozen=True)
class Regression:
    metric: str  # "status", "time", "error", "fallbacks", or a memory or count metric.
    base: float | str
    head: float | str
    detail: str = ""


@dataclass
class Change:
    base: Result
    head: Result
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
        if self.base.blames_the_setup and self.head.measurable:
            return f"not compared, since at the base {self.base.reason}"
        if head == "ok":
            return {"ok": "", "unchecked": "", "unavailable": "new"}.get(base, "fixed")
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
        return head not in ("ok", "unchecked", base) and (base, head) != ("error", "failed")

    def _footprint_regressions(self) -> Iterator[Regression]:
        for name, metric in METRICS.items():
            readings = [side.metrics.get(name) for side in (self.base, self.head)]
            if metric.ceiling and metric.phase != "accuracy" and all(readings):
                before, after = (each.value for each in readings if each)
                if after > metric.ceiling(self.thresholds, before):
                    yield Regression(name, before, after)

    def _error_regressions(self) -> Iterator[Regression]:
        """Quantity by quantity, so that a large error in one hides no rise in another."""
        earlier = {check.quantity: check for check in self.base.checks}
        ceiling = METRICS["error"].ceiling
        assert ceiling is not None
        for check in self.head.checks:
            before = earlier.get(check.quantity)
            if before is None or before.error is None or check.error is None:
                continue
            if check.error > ceiling(self.thresholds, max(before.error, before.noise_floor)):
                yield Regression("error", before.error, check.error, check.quantity)


def why_not_compared(changes: list[Change]) -> str:
    """Why these changes, of which none is a regression, are still no pass. Empty if they are."""
    lost = (f"{c.name} was {c.note}" for c in changes if c.base.blames_the_setup and c.head.checked)
    return why_not_vouched(change.head for change in changes) or next(lost, "")
