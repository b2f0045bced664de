"""The trial that suits a routine, and the version of what it measures."""

from typing import Any

import torch

from gradgauge.cases import Setting
from gradgauge.declarations.fingerprint import fingerprint
from gradgauge.declarations.routine import (
    FunctionRoutine,
    OptimizerRoutine,
    Routine,
    SamplerRoutine,
)
from gradgauge.declarations.workload import Workload
from gradgauge.measurements.function import FunctionTrial
from gradgauge.measurements.optimizer import OptimizerTrial
from gradgauge.measurements.sampler import SamplerTrial
from gradgauge.measurements.trial import Trial

# Raise this when a change to the harness makes new figures unlike the stored ones.
_METHOD_VERSION = 1
_TRIALS: dict[type[Routine], type[Trial[Any]]] = {
    FunctionRoutine: FunctionTrial,
    OptimizerRoutine: OptimizerTrial,
    SamplerRoutine: SamplerTrial,
}


def open_trial(routine: Routine, setting: Setting, seed: int = 0) -> Trial[Routine]:
    """Make the setting's inputs, and set torch's threads for it."""
    torch.set_num_threads(setting.threads)
    trial = next(trial for kind, trial in _TRIALS.items() if isinstance(routine, kind))
    return trial(routine, routine.workload(setting.workload), setting, seed)


def series_version(routine: Routine, workload: Workload, metric: str) -> str:
    """Changes with the inputs, options and method. For the error, also with the oracle."""
    parts = [_METHOD_VERSION, workload.make, workload.options, getattr(routine, "gradients", ())]
    if metric == "error":
        parts += [routine.oracle, getattr(routine, "judge", None), workload.draws]
    return fingerprint(*parts)
