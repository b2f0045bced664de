"""A call from a training step, which can be judged and made again like any declared routine."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradgauge.cases import Group, Setting
from gradgauge.core.call import Call, narrowest_dtype
from gradgauge.declarations.variant import Variant
from gradgauge.declarations.workload import Workload
from gradgauge.engine import evaluate
from gradgauge.results.records import Result
from gradgauge.subjects.operator.declaring import (
    DerivativeRoutine,
    FusedRoutine,
    OperationRoutine,
    RecordedRoutine,
)

WORKLOAD, VARIANT = "saved_case", "subject"


@dataclass(frozen=True)
class RecordedCall:
    routine: str  # "aten.sigmoid", or a Function's name.
    target: str  # "aten.sigmoid.default", or a Function's "module:name".
    kind: str  # "operation", "derivative" for a Function's or a custom operator's, or "fused".
    device: str
    dtype: str
    call: Call  # On the CPU, with the strides that the tensors had.
    on_cpu: Collection[str] = ()
    reduced_precision: str = ""
    finding: str = ""
    generated: bool = False  # Whether its values are random ones, and not those of the training.
    modules: Sequence[str] = ()  # Importing these registers the operator's kernels.
    scripts: Sequence[str] | None = None  # The files that a replay must not run, if they are known.
    find: Callable[[], Any] = field(default=lambda: None, compare=False)  # Gives the target.
    variant = VARIANT

    @cached_property
    def elements(self) -> int:
        return sum(map(Tensor.numel, self.call.tensors().values()))

    def declared(self, observed: Mapping[str, Any] | None = None) -> RecordedRoutine:
        """Return a routine that judges the `observed` results, or else makes the call again.

        In an audit, a derivative and fused work get an empty `observed`.
        """
        shared: dict[str, Any] = {
            "recorded_on": "" if observed is None else self.device,
            "on_cpu": self.on_cpu,
            "name": self.routine,
            "oracle": self.find,
            "variants": [Variant(VARIANT, self.find, role="subject")],
            "workloads": [Workload(WORKLOAD, lambda _: self.call, dtypes=(self.dtype,))],
        }
        shared["hard"] = shared["workloads"]
        if self.kind == "derivative":
            return DerivativeRoutine(**shared)
        if self.kind == "fused":
            return FusedRoutine(**shared)
        return OperationRoutine(
            **shared, observed=observed, reduced_precision=self.reduced_precision
        )

    def evaluated(
        self, device: str, observed: Mapping[str, Any] | None = None, **how: Any
    ) -> Result:
        setting = Setting(self.routine, WORKLOAD, self.dtype, device, torch.get_num_threads())
        group = Group(setting, (VARIANT,))
        return evaluate(self.declared(observed), group, ("error", "bound_used"), **how)[0]


def dtype_of(call: Call, results: object = ()) -> str:
    return narrowest_dtype([call.inputs, results])
