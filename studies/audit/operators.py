"""False alarms on torch's own samples of all its operators, forward and backward."""

import itertools
import tempfile
import warnings
from collections import Counter
from contextlib import redirect_stderr, suppress
from io import StringIO
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db

from gradgauge.core.torch_internals import leaves
from gradgauge.results.store import Run
from gradgauge.subjects.operator import finiteness
from gradgauge.training.auditor import Auditor
from gradgauge.training.settings import Settings

_SAMPLES = 4
# Many samples lie outside their operator's domain on purpose.
_TRUE_BY_RULE = set(finiteness.FAULTS) - {finiteness.BROKEN}


def audited(operator: Any, dtype: torch.dtype, folder: str) -> Run:
    differentiable = operator.supports_autograd and dtype in operator.supported_backward_dtypes(
        "cpu"
    )
    samples = list(itertools.islice(operator.sample_inputs("cpu", dtype, differentiable), 40))
    runs: list[Run] = []
    with redirect_stderr(StringIO()), Auditor(Settings(folder), runs.append):
        for sample in samples[:: max(len(samples) // _SAMPLES, 1)]:
            with suppress(Exception):
                value = operator(sample.input, *sample.args, **sample.kwargs)
                outputs = [x for x in leaves(value) if getattr(x, "requires_grad", False)]
                torch.autograd.backward(outputs, list(map(torch.randn_like, outputs)))
    return runs[-1]


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore")
    counts = Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        for operator, dtype in itertools.product(op_db, (torch.float32, torch.bfloat16)):
            if dtype not in operator.supported_dtypes("cpu") or (
                names and operator.name not in names
            ):
                continue
            torch.manual_seed(0)
            run = audited(operator, dtype, folder)
            checks = ((r, r.decisive_check) for r in run.results if r.status == "failed")
            alarms = [r for r, check in checks if check and check.quantity not in _TRUE_BY_RULE]
            counts.update({"pairs": 1, "alarms": bool(alarms)})
            counts.update(
                {key: run.environment["audit"].get(key, 0) for key in ("checked", "unchecked")}
            )
            for problem in run.environment["audit"]["problems"]:
                print(operator.name, dtype, problem, flush=True)
            for result in alarms[:1]:
                where = f"{result.setting.routine} {result.setting.workload}"
                print(f"{operator.name} {dtype}: {where}: {result.reason}", flush=True)
    print(
        "{alarms} of {pairs} pairs of operator and dtype have a failure. {checked:,} calls were "
        "checked, and {unchecked:,} are unchecked.".format_map(counts)
    )
