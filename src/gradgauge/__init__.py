"""Speed, memory and numerical accuracy of PyTorch optimizers and gradient routines."""

from gradgauge.declarations import invariants, regimes
from gradgauge.declarations.cache import cached
from gradgauge.declarations.hard import HardInputs
from gradgauge.declarations.invariants import Probe
from gradgauge.declarations.oracle import stepwise
from gradgauge.declarations.routine import (
    Evaluation,
    FunctionRoutine,
    OptimizerRoutine,
    SamplerRoutine,
)
from gradgauge.declarations.variant import Variant
from gradgauge.declarations.workload import Inputs, Workload
from gradgauge.errors import Unavailable, UsageError
from gradgauge.grading.bounds import Bound
from gradgauge.grading.checks import Check
from gradgauge.grading.tensors import grade
from gradgauge.results.table import load

__all__ = [
    "Bound",
    "Check",
    "Evaluation",
    "FunctionRoutine",
    "HardInputs",
    "Inputs",
    "OptimizerRoutine",
    "Probe",
    "SamplerRoutine",
    "Unavailable",
    "UsageError",
    "Variant",
    "Workload",
    "cached",
    "grade",
    "invariants",
    "load",
    "regimes",
    "stepwise",
]
