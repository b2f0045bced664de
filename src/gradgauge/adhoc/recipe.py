"""A suite made from the command line's flags. Each worker makes it again from the recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from gradgauge.adhoc.captured import with_captured
from gradgauge.adhoc.contest import Contest
from gradgauge.adhoc.functions import Usage, declare_function, examine_function
from gradgauge.adhoc.optimizers import declare_optimizer, examine_optimizer
from gradgauge.adhoc.tensor_files import read_tensors
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.suite import Suite, load_suite, make_importable
from gradgauge.errors import UsageError, describe, unknown
from gradgauge.measurements.trial import copy_inputs


@dataclass(frozen=True)
class Recipe:
    """Of an optimizer, of a function, or of a declared routine on other inputs."""

    folders: tuple[Path, ...]  # Where the user's modules are.
    inputs: Path | None = None
    optimizer: Contest | None = None
    function: Contest | None = None
    declared: tuple[Path, str] | None = None  # The suite, and the routine.
    options: Mapping[str, Any] = field(default_factory=dict)
    # What `examined` finds out.
    matrices: bool = False
    usage: Usage | None = None

    def examined(self) -> "Recipe":
        """Runs the user's code, so call it in a worker."""
        make_importable(self.folders)
        if self.optimizer is not None:
            return replace(self, matrices=examine_optimizer(self.optimizer))
        if self.function is not None:
            assert self.inputs is not None
            return replace(self, usage=examine_function(self.function, read_tensors(self.inputs)))
        routine = self._routine()
        inputs = copy_inputs(routine.workloads[0].make(torch.Generator()), torch.float64, "cpu")
        try:
            if "weights" in inputs and "grads" in inputs:
                params = [inputs["weights"][0].requires_grad_()]
                params[0].grad = inputs["grads"][0]
                routine.oracle(params, **routine.workloads[0].options).step()
            else:
                routine.oracle(**inputs, **routine.workloads[0].options)
        except Exception as error:
            raise UsageError(
                f"{routine.name} does not take these inputs and options: {describe(error)}"
            ) from None
        return self

    def suite(self) -> Suite:
        make_importable(self.folders)
        routine = self._routine()
        return Suite(self.folders[0], {routine.name: routine}, (Recipe.suite, (self,)))

    def _routine(self) -> Routine:
        tensors = {} if self.inputs is None else read_tensors(self.inputs)
        if self.optimizer is not None:
            return declare_optimizer(self.optimizer, self.matrices, tensors)
        if self.function is not None:
            assert self.usage is not None
            return declare_function(self.function, self.usage, tensors)
        assert self.declared is not None
        folder, name = self.declared
        if name not in (routines := load_suite(folder).routines):
            raise unknown("routine", name, routines)
        return with_captured(routines[name], tensors, self.options)
