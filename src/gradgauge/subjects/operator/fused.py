"""Checking work that torch's dispatcher does not see, such as a compiled region, as a whole."""

from abc import ABC, abstractmethod
from dataclasses import replace

from torch import Tensor

from gradgauge.core.errors import explain
from gradgauge.core.tensors import all_finite
from gradgauge.declarations.variant import Variant
from gradgauge.numerics.checks import Check
from gradgauge.numerics.noisy import Rounding
from gradgauge.numerics.oracle import Answers, AsWritten, Oracle, Result
from gradgauge.subjects.operator.declaring import FusedRoutine, RecordedDriver
from gradgauge.subjects.operator.operation import INHERITED
from gradgauge.subjects.operator.sandbox import NotReplayable

_NOISY_ELEMENTS = 1 << 26  # The noisy runs keep this many, beside the script's memory.


class Fused(ABC):
    """A piece of training that has an eager form. All its answers are on the CPU."""

    remark: str | None = None  # What the reader of a failure should know.
    warning: str | None = None  # What that of a pass should.
    roundings = 1  # How often a result is rounded when it is stored.

    @abstractmethod
    def in_float64(self, rounding: Rounding | None = None) -> Answers:
        """Run the eager form in float64, with the errors of `rounding` if that is given."""

    @abstractmethod
    def as_written(self) -> AsWritten:
        """Run the eager form in its own dtypes."""

    @abstractmethod
    def observed(self) -> dict[str, Tensor]:
        """Return what the fused form gives."""

    def start(self, name: str) -> Tensor | None:
        """Return what a result that is updated in place held before."""
        return None


class FusedDriver(RecordedDriver[FusedRoutine]):
    def consult_oracle(self) -> None:
        """A failure of the eager form is no error, but the reason why the work is unchecked."""

    def check(self, variant: Variant) -> list[Check]:
        fused: Fused = self.target
        try:
            exact = fused.in_float64()
            observed = fused.observed()
        except NotReplayable as error:
            return [Check.unchecked("value", str(error))]
        except Exception as error:
            return [Check.unchecked("value", f"it cannot be run again: {explain(error)[:200]}")]
        if not all_finite(dict(exact)) and not all_finite(self.call.tensors()):
            return [Check.unchecked("value", INHERITED)]
        oracle = Oracle(exact, fused.in_float64, fused.as_written)
        runs = max(_NOISY_ELEMENTS / max(sum(x.numel() for x in exact.values()), 1), 2)
        checks = [
            oracle.judge(
                Result(
                    name,
                    got,
                    start=fused.start(name),
                    roundings=fused.roundings,
                    most_runs=runs,
                    pooled=True,
                )
            )
            for name, got in observed.items()
            if name in exact
        ]
        vouched = any(check.status == "ok" for check in checks)
        return [
            replace(check, optional=vouched, remark=fused.warning)
            if check.passed
            else replace(check, remark=fused.remark)
            for check in checks
        ] or [Check.unchecked("value", "it gives no tensor")]
