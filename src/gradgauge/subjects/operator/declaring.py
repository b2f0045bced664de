"""Routines whose one workload is a call that a training step has made."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from gradgauge.declarations.routine import Routine


@dataclass(frozen=True, kw_only=True)
class RecordedRoutine(Routine):
    """Its `oracle` takes no arguments, and finds the operator or the Function."""

    oracle: Callable[[], Any]

    def __post_init__(self) -> None:
        """Its name is torch's or the user's, and may hold dots."""


@dataclass(frozen=True, kw_only=True)
class OperationRoutine(RecordedRoutine):
    """One of torch's operators, which is held to its own float64 run on the CPU.

    Args:
        observed: What it gave in the training step. Without that, it runs again.
        observed_on_cpu: Whether the CPU's own kernel gave that.
        on_cpu: The paths of the tensors that stay on the CPU, whatever the device.
        reduced_precision: The name of a mode such as TF32 that lets it round its inputs.
    """

    observed: Mapping[str, Any] | None = None
    observed_on_cpu: bool = False
    on_cpu: Collection[str] = ()
    reduced_precision: str = ""


@dataclass(frozen=True, kw_only=True)
class DerivativeRoutine(RecordedRoutine):
    """A custom Function, whose backward pass is held to differences of its forward pass.

    The call's `state` has the upstream gradient of each result that got one.
    """
