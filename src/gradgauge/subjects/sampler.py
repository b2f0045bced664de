"""Checking a sampler: the distribution of its draws."""

import math
from functools import partial

import torch
from torch import Tensor

from gradgauge.core.call import Call
from gradgauge.core.errors import Unavailable
from gradgauge.core.tensors import identical
from gradgauge.declarations.routine import SamplerRoutine
from gradgauge.declarations.variant import Variant
from gradgauge.numerics.checks import Check
from gradgauge.subjects.driver import Driver, Outputs, Prepared

# Enough that two seeds hardly ever give the same draws, where a class is nearly certain.
_CALLS_TO_COMPARE = 8


class SamplerDriver(Driver[SamplerRoutine]):
    _probabilities: Tensor

    def prepare(self, variant: Variant) -> Prepared:
        return Prepared(self._bind(variant, self.call.to(self.device.place)))

    def consult_oracle(self) -> None:
        call = self.oracle_call()
        self._probabilities = self.routine.oracle(
            *call.args.values(), **call.kwargs, **self.options
        )

    def check(self, variant: Variant) -> list[Check]:
        try:
            from gradgauge.numerics.draws import grade_draws
        except ModuleNotFoundError:
            raise Unavailable("checking a sampler needs SciPy in this environment") from None
        *batch, classes = self._probabilities.shape
        rows, draw = math.prod(batch), self._bind(variant, self.call.to(self.device.place))
        self.device.seed(self.seed + 1)  # The seed itself made the inputs.
        calls = math.ceil(self.workload.draws / rows) if rows else 1
        draws = torch.stack([draw() for _ in range(calls)], -1)
        if list(draws.shape[:-1]) != batch or draws.is_floating_point():
            found = f"{draws.dtype} {list(draws.shape[:-1])}, should be integers {batch}"
            return [Check("draws", math.inf, f"are {found}", error=math.inf)]
        draws = draws.cpu().long().reshape(rows, calls)
        return grade_draws(draws, self._probabilities.reshape(rows, classes))

    def check_thoroughly(self, variant: Variant) -> list[Check]:
        call, draws = self.call.to(self.device.place), []
        try:
            for _ in range(2):
                self.device.seed(self.seed + 1)
                draws.append(self._bind(variant, call)())
        except (ValueError, RuntimeError):
            if not self._probabilities.isnan().any():
                raise
            return [
                Check.unchecked("draws", "it refuses inputs with a row that has no valid class")
            ]
        repeats = Check.that("the same seed", identical(*draws), "gives other draws")
        return [*self.check(variant), repeats, self.check_inputs_kept(call)]

    def outputs(self, variant: Variant, *, exact: bool = False, chance: int = 0) -> Outputs:
        draw = self._bind(variant, self.call.to(self.device.place))
        self.device.seed(self.seed + 1 + chance)
        return {"draws": [draw().cpu() for _ in range(_CALLS_TO_COMPARE)]}

    def _bind(self, variant: Variant, call: Call) -> partial[Tensor]:
        return partial(variant.load(call.state), *call.args.values(), **call.kwargs, **self.options)
