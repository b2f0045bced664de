"""What is known about one case."""

from dataclasses import dataclass, field
from typing import Any, Literal

from gradgauge.cases import Setting
from gradgauge.declarations.variant import Role
from gradgauge.errors import Unavailable, describe
from gradgauge.grading.checks import Check

Status = Literal["ok", "failed", "error", "unavailable"]
UNITS = {
    "time": "s",
    "first_call_time": "s",
    "peak_memory": "bytes",
    "state_memory": "bytes",
    "bandwidth": "bytes/s",
    "bandwidth_share": "ratio",
    "operations": "count",
    "host_syncs": "count",
    "error": "relative",
    "bound_used": "ratio",
    "inputs_tried": "count",
}
CORE_METRICS = ("time", "peak_memory", "error")


@dataclass
class Metric:
    value: float
    unit: str
    # Figures with different versions were not measured alike.
    version: str = ""
    # For time: the median's 95% interval, and the seconds for each call in every sample.
    low: float | None = None
    high: float | None = None
    samples: list[float] | None = None
    calls_per_sample: int | None = None


@dataclass
class CaseResult:
    setting: Setting
    variant: str
    role: Role
    status: Status = "ok"
    reason: str = ""
    metrics: dict[str, Metric] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    seed: int = 0
    # The file that holds the inputs, if no workload makes them.
    specimen: str | None = None
    # In the gate: the files that the worker had imported from its tree, with their digests.
    imported: dict[str, str] | None = None
    # The operations that ran on the CPU instead of the device, or on the stand-in would have.
    fallbacks: list[str] | None = None
    # The command line's flags that brought the user's own code or inputs.
    flags: list[str] | None = None
    # The inputs' `elements`, `options` and `checksum`.
    inputs: dict[str, Any] | None = None

    @property
    def measurable(self) -> bool:
        return self.status in ("ok", "failed")

    @property
    def fails_the_run(self) -> bool:
        return self.role == "subject" and self.status in ("failed", "error")

    def record(self, metric: str, value: float) -> Metric:
        self.metrics[metric] = Metric(value, UNITS[metric])
        return self.metrics[metric]

    def judge(self, checks: list[Check]) -> None:
        """Take the error and the verdict from the checks."""
        self.checks = checks
        self.record("error", case_error(checks))
        self.record("bound_used", max(check.bound_used for check in checks))
        if failed := [check for check in checks if not check.passed]:
            # Checks come in the order value, gradients, the rest; the first is nearest the cause.
            gross = [check for check in failed if check.gross]
            self.status, self.reason = "failed", str((gross or failed)[0])

    def abandon(self, error: BaseException, context: str = "") -> None:
        if isinstance(error, Unavailable):
            self.status, self.reason = "unavailable", str(error)
        else:
            self.status, self.reason = "error", context + describe(error)


def case_error(checks: list[Check]) -> float:
    """The largest error among the checks. A failed check with no measure counts as the worst."""
    errors = [
        check.bound_used if check.error is None else check.error
        for check in checks
        if check.error is not None or not check.passed
    ]
    return max(errors, default=0.0)


def noise_floor(checks: list[Check]) -> float:
    return max((check.noise_floor for check in checks), default=0.0)
