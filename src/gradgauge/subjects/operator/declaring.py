"""Routines whose one workload is a call that a training step has made, and their driver."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from gradgauge.core.call import Call, Inputs
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.variant import Variant
from gradgauge.numerics.checks import Check
from gradgauge.subjects.driver import Driver


@dataclass(frozen=True, kw_only=True)
class RecordedRoutine(Routine):
    """Its `oracle` takes no arguments, and finds the operator or the Function.

    Args:
        recorded_on: In an audit, the device that made the call. The case itself is on the CPU.
        on_cpu: The paths of the tensors that stay on the CPU, whatever the device.
    """

    oracle: Callable[[], Any]
    recorded_on: str = ""
    on_cpu: Collection[str] = ()

    def __post_init__(self) -> None:
        """Its name is torch's or the user's, and may hold dots."""


@dataclass(frozen=True, kw_only=True)
class OperationRoutine(RecordedRoutine):
    """One of torch's operators, which is held to its own float64 run on the CPU.

    Args:
        observed: What it gave in the training step. Without that, it runs again.
        reduced_precision: The name of a mode such as TF32 that lets it round its inputs.
    """

    observed: Mapping[str, Any] | None = None
    reduced_precision: str = ""


@dataclass(frozen=True, kw_only=True)
class DerivativeRoutine(RecordedRoutine):
    """A custom Function, whose backward pass is held to differences of its forward pass.

    The call's `state` has the upstream gradient of each result that got one.
    """


@dataclass(frozen=True, kw_only=True)
class FusedRoutine(RecordedRoutine):
    """Work whose operations the dispatcher does not see. Its `oracle` gives a `Fused`."""


RecordedT = TypeVar("RecordedT", bound=RecordedRoutine, covariant=True)


class RecordedDriver(Driver[RecordedT]):
    compares_bits = False  # The call must run as it did in training.

    @property
    def _tested(self) -> str:
        """The name of the device whose work is judged."""
        return self.routine.recorded_on or self.device.name

    def _in_the_tested_dtype(self, made: Inputs | Call) -> Call:
        assert isinstance(made, Call)
        self.target = self.routine.oracle()
        return made

    def check_thoroughly(self, variant: Variant) -> list[Check]:
        return self.check(variant)
