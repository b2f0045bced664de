"""Trials of a sampler: the distribution of its draws."""

import math
from functools import partial

import torch
from torch import Tensor

from gradgauge.declarations.routine import SamplerRoutine
from gradgauge.declarations.variant import Variant
from gradgauge.grading.checks import Check
from gradgauge.grading.draws import grade_draws
from gradgauge.grading.tensors import identical
from gradgauge.measurements.trial import Call, Trial


class SamplerTrial(Trial[SamplerRoutine]):
    _probabilities: Tensor | None = None

    def prepare(self, variant: Variant) -> Call:
        return Call(partial(variant.load(), **self.device_inputs(), **self.options))

    def consult_oracle(self) -> None:
        self._probabilities = self.routine.oracle(**self.oracle_inputs(), **self.options)

    def forget_oracle(self) -> None:
        self._probabilities = None

    def check(self, variant: Variant) -> list[Check]:
        assert self._probabilities is not None
        *batch, classes = self._probabilities.shape
        rows = math.prod(batch)
        draw = partial(variant.load(), **self.device_inputs(), **self.options)
        torch.manual_seed(self.seed + 1)  # The seed itself made the inputs.
        draws = torch.stack(
            [draw() for _ in range(math.ceil(self.workload.draws / rows) if rows else 1)], -1
        )
        if list(draws.shape[:-1]) != batch or draws.is_floating_point():
            found = f"{draws.dtype} {list(draws.shape[:-1])}, should be integers {batch}"
            return [Check("draws", math.inf, f"are {found}", error=math.inf)]
        draws = draws.cpu().long().reshape(rows, draws.shape[-1])
        return grade_draws(draws, self._probabilities.reshape(rows, classes))

    def check_thoroughly(self, variant: Variant) -> list[Check]:
        inputs, draws = self.device_inputs(), []
        assert self._probabilities is not None
        try:
            for _ in range(2):
                torch.manual_seed(self.seed + 1)
                draws.append(variant.load()(**inputs, **self.options))
        except (ValueError, RuntimeError):
            if not self._probabilities.isnan().any():
                raise
            return [Check("support", 0.0, "a row with no valid class is refused")]
        repeats = Check.that("the same seed", identical(*draws), "gives other draws")
        return [*self.check(variant), repeats, self._check_inputs_kept(inputs)]
