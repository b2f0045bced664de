"""What changed in one case between two versions, and whether that is a regression."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from gradgauge.cases import Setting
from gradgauge.declarations.thresholds import Thresholds
from gradgauge.gate.sequential import Estimate
from gradgauge.metrics import figures
from gradgauge.metrics.definitions import METRICS, Reading
from gradgauge.numerics import policy
from gradgauge.numerics.checks import WORST, Check
from gradgauge.results.causes import Cause
from gradgauge.results.records import Result, why_not_vouched

REMOVED = "the head no longer declares it"
REWRITTEN = "each version has to run its own form of the benchmark, and the two differ"
_ACCEPTABLE = ("results", "error", "update_lost", "tracked")
_FIRST_CALL_FACTOR, _FIRST_CALL_SECONDS = 2, 0.1


@dataclass(frozen=True)
class Regression:
    """One way in which the head is worse than the base, with the figure of each."""

    metric: str  # "status", "results", "fallbacks", or the name of a metric.
    base: float | str
    head: float | str
    detail: str = ""


@dataclass
class Change:
    """One case's results in the base and in the head, and all that was found by comparing them."""

    base: Result
    head: Result
    thresholds: Thresholds
    # One for each pair of workers: the log ratio, and base's seconds for a call.
    log_ratios: list[float] = field(default_factory=list)
    base_seconds: list[float] = field(default_factory=list)
    time: Estimate | None = None
    # For some of the pairs: the log ratio of the means over many calls in a row.
    mean_log_ratios: list[float] = field(default_factory=list)
    mean_time: Estimate | None = None  # Only where the mean looked worse than the median.
    accuracy_only: bool = False
    difference: Check | None = None  # Of the outputs, if their bits differ.
    fixed: bool = False  # Whether a fix explains that difference.
    accepted: str = ""  # The reason for an intended change.
    doubt: str = ""  # Why it could not be compared.
    remark: str = ""  # What else the reader should know.
    causes: dict[str, list[Cause]] = field(default_factory=dict)  # By a regression's metric.

    @property
    def subject(self) -> tuple[str, str]:
        return self.head.setting.routine, self.head.variant

    @property
    def case(self) -> tuple[Setting, str]:
        return self.head.setting, self.head.variant

    @property
    def key(self) -> tuple[Setting, str, bool]:
        return *self.case, self.accuracy_only

    @property
    def name(self) -> str:
        return f"{self.head.setting}, {self.head.variant}"

    @property
    def comparable(self) -> bool:
        return self.base.measurable and self.head.measurable

    @property
    def tracked(self) -> tuple[Reading, Reading] | None:
        """Both values of a benchmark that reports its own. They take the place of its times."""
        before, now = (side.metrics.get("tracked") for side in (self.base, self.head))
        return (before, now) if before and now else None

    @property
    def timeable(self) -> bool:
        """Whether it needs pairs of workers. A value that differs may only be noisy."""
        if self.doubt or not self.comparable:
            return False
        if self.tracked:
            return self.tracked[0].value != self.tracked[1].value
        return "first_call_time" in self.head.metrics and not self.accuracy_only

    @property
    def is_new(self) -> bool:
        return self.base.status == "unavailable" and self.head.measurable

    @property
    def results_differ(self) -> bool:
        return self.difference is not None and not self.difference.passed

    @property
    def mended_checks(self) -> list[Check]:
        """The checks of a result that fail at the base and hold at the head."""
        held = {check.quantity for check in self.head.checks if check.passed and not check.skipped}
        return [
            check
            for check in self.base.checks
            if not check.passed
            and (check.limit or check.error is not None)
            and (check.quantity in held or self.head.status == "ok")
        ]

    @property
    def broken_check(self) -> Check | None:
        """The head's failed check. If the base fails too, it is one that holds there."""
        if self.base.status != self.head.status:
            return self.head.decisive_check
        held = {check.quantity for check in self.base.checks if check.passed}
        return next((c for c in self.head.checks if not c.passed and c.quantity in held), None)

    @property
    def less_accurate_checks(self) -> list[Check]:
        """The head's checks whose error has risen beyond the threshold."""
        earlier = {check.quantity: check for check in self.base.checks}
        ceiling = METRICS["error"].ceiling
        assert ceiling is not None
        return [
            check
            for check in self.head.checks
            if (before := earlier.get(check.quantity))
            and before.error is not None
            and check.error is not None
            and check.error > ceiling(self.thresholds, max(before.error, before.noise_floor))
        ]

    @property
    def note(self) -> str:
        """Words for the report about a change that is no regression, if there is one."""
        base, head = self.base.status, self.head.status
        if self.accepted and (self.doubt or any(r.metric in _ACCEPTABLE for r in self._all())):
            figure = "value" if self.tracked else "results" if self.results_differ else "errors"
            what = self.doubt or f"its {figure} changed"
            return f"accepted: {what}. {self.accepted}"
        if self.doubt:
            return f"not compared, since {self.doubt}"
        if self.fixed and self.results_differ:
            return "fixed" if self.mended_checks else "its results changed with a fix"
        if self.results_differ and self.mended_checks:
            return "a fault is mended, but that does not explain all of the change"
        if head == "ok" and self.difference and self.difference.skipped and not self.mended_checks:
            return f"its results differ, but were not compared: {self.difference.skipped}"
        if head == "ok":
            return {"ok": self.remark, "unchecked": "", "unavailable": "new"}.get(base, "fixed")
        if self._breakage():
            return ""
        if self.head.known:
            return f"known failure: {self.head.known}"
        return f"{'still ' * (base == head)}{head}: {self.head.reason}"

    @property
    def warning(self) -> str:
        """Words about a slower first call. It is measured only once, so it fails nothing."""
        base, head = (side.metrics.get("first_call_time") for side in (self.base, self.head))
        if base and head and head.value > _FIRST_CALL_FACTOR * base.value + _FIRST_CALL_SECONDS:
            now, before = figures.seconds(head.value), figures.seconds(base.value)
            return f"the first call takes {now}, and took {before}"
        return ""

    @property
    def undecided(self) -> str:
        """Words that say that the head looks slower, but that noise allowed no verdict."""
        for name, time in (("time", self.time), ("mean time", self.mean_time)):
            unclear = time and time.pairs > 1 and time.verdict == "inconclusive"
            if time and unclear and math.log(time.ratio) > math.log1p(self.thresholds.time):
                name, worse = ("value", "larger") if self.tracked else (name, "slower")
                return (
                    f"its {name} looks {time.ratio - 1:.1%} {worse}, but {time.pairs} pairs of "
                    "workers were too noisy to decide. Use a quieter machine or a wider threshold"
                )
        return ""

    def regressions(self) -> list[Regression]:
        """Return every regression that the user has not accepted."""
        return [r for r in self._all() if not (self.accepted and r.metric in _ACCEPTABLE)]

    def _all(self) -> Iterator[Regression]:
        if cause := self._breakage():
            yield Regression("status", self.base.status, self.head.status, cause)
        if (check := self.difference) and not check.passed and not self.fixed:
            share = WORST if check.error is None else check.error
            found = "; ".join(filter(None, (check.diagnosis, check.detail)))
            yield Regression("results", 0.0, share, f"{check.quantity}: {found}")
        if self.comparable and not self.doubt:
            yield from self._footprint_regressions()
            yield from self._error_regressions()
            old, now = (side.metrics.get("update_lost") for side in (self.base, self.head))
            if old and now and now.value > old.value + policy.PLAINLY_WRONG:
                yield Regression("update_lost", old.value, now.value)
            if new := sorted(set(self.head.fallbacks or ()) - set(self.base.fallbacks or ())):
                yield Regression("fallbacks", 0, len(new), ", ".join(new))
        for name, time in (("time", self.time), ("mean_time", self.mean_time)):
            if time is not None and time.verdict == "slower":
                yield self._risen_value(time) if self.tracked else Regression(name, 1.0, time.ratio)
                break

    def _risen_value(self, estimate: Estimate) -> Regression:
        assert self.tracked is not None
        before, now = (reading.value for reading in self.tracked)
        if min(before, now) > 0:  # The pairs know more than one run of a noisy value.
            now = (before := statistics.median(self.base_seconds)) * estimate.ratio
        return Regression("tracked", before, now, self.tracked[1].unit)

    def _breakage(self) -> str:
        """Describe the failure that the head has and the base does not, if there is one."""
        base, head = self.base, self.head
        if head.known or head.status == "ok" or (self.doubt and head.status == "unavailable"):
            return ""
        if head.status == "unavailable":  # It disappeared.
            return "" if base.status == "unavailable" else head.reason
        if head.status == "unchecked":  # It may have begun to refuse these inputs.
            return head.reason if base.status == "ok" and base.outputs and not head.outputs else ""
        if base.status == "error" and (not base.blames_the_setup or head.status == "error"):
            return ""
        if base.status == head.status:
            return str(self.broken_check or "")
        return head.reason

    def _footprint_regressions(self) -> Iterator[Regression]:
        for name, metric in METRICS.items():
            readings = [side.metrics.get(name) for side in (self.base, self.head)]
            if metric.ceiling and metric.phase != "accuracy" and all(readings):
                before, after = (each.value for each in readings if each)
                if after > metric.ceiling(self.thresholds, before):
                    yield Regression(name, before, after)

    def _error_regressions(self) -> Iterator[Regression]:
        """Each quantity is compared by itself, so that a large error hides no rise in another."""
        earlier = {check.quantity: check for check in self.base.checks}
        for check in self.less_accurate_checks:
            before = earlier[check.quantity]
            # Among many small inputs, some error within its bound triples by chance.
            if not (self.accuracy_only and (check.passed or before.passed)):
                yield Regression("error", before.error or 0.0, check.error or 0.0, check.quantity)


def distinct_regressions(changes: list[Change]) -> list[tuple[Change, Regression, list[Change]]]:
    """Group the regressions by cause. Return each one's first case, itself and its other cases."""
    found: dict[object, list[tuple[Change, Regression]]] = {}
    for change in sorted(changes, key=lambda change: change.accuracy_only):
        for regression in change.regressions():
            cause: object = regression.detail
            if regression.metric == "status":
                check = change.broken_check
                cause = change.head.exception or (check.quantity if check else regression.detail)
            elif regression.metric in ("results", "state_per_weight"):
                cause = None
            elif regression.metric != "error":
                cause = change.key
            shared = regression.metric == "status" and change.head.stage == "import"
            key = change.head.reason if shared else (change.subject, regression.metric, cause)
            found.setdefault(key, []).append((change, regression))
    return [(*first, [change for change, _ in others]) for first, *others in found.values()]


def why_not_compared(changes: list[Change]) -> str:
    """Return why a comparison without a regression is still no pass, or nothing if it is one."""
    for change in changes:
        if change.doubt and not change.accepted:
            return f"{change.name} was {change.note}"
        if change.undecided:
            return f"{change.name}: {change.undecided}"
    # Without an oracle, the base's outputs still vouch for the head's.
    rest = [c for c in changes if not (c.accuracy_only or c.doubt)]
    vouched = {c.subject for c in rest if c.base.outputs and c.head.outputs}
    vouched -= {c.subject for c in rest if c.head.checked}
    heads = [c.head for c in rest if c.subject not in vouched or c.head.blames_the_setup]
    # A benchmark may skip itself, as long as another one runs.
    running = [head for head in heads if head.setting.dtype or head.status != "unavailable"]
    if len(heads) > len(running) and not any(c.head.measurable for c in rest):
        return f"no case could be measured: {heads[0].reason}"
    return why_not_vouched(running) if running else ""
