"""Speed, memory and numerical accuracy of PyTorch optimizers and gradient routines."""

from gradgauge import _autoload  # noqa: F401  Before anything else imports torch.
from gradgauge.api import assert_accurate, function_routine, measure, optimizer_routine
from gradgauge.declarations import invariants, models, regimes
from gradgauge.declarations.cache import cached
from gradgauge.declarations.hard import HardInputs
from gradgauge.declarations.histories import hard_histories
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
    "assert_accurate",
    "cached",
    "function_routine",
    "grade",
    "hard_histories",
    "invariants",
    "load",
    "measure",
    "models",
    "optimizer_routine",
    "regimes",
    "stepwise",
]
