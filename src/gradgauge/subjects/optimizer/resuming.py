"""Saving an optimizer to a file, and going on from there with a new one."""

import pickle
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.errors import explain
from gradgauge.core.tensors import identical
from gradgauge.core.torch_internals import map_tensors
from gradgauge.numerics.arithmetic import uncompiled
from gradgauge.numerics.checks import WORST, Check
from gradgauge.subjects.optimizer.chance import GlobalGenerator
from gradgauge.subjects.optimizer.stepping import Setup, Stepper, step_count

QUANTITY = "saving and resuming"
_ENOUGH_TO_DRAW = 20
_NEEDS_PICKLE = "torch.load refuses its state_dict unless it is given weights_only=False"
_OWN_GENERATOR = "its own random generator is not saved, so a resumed run draws other numbers"


@dataclass(frozen=True)
class Checkpoint:
    taken: int
    weights: list[Tensor]
    state: Any  # After it has been through a file.
    needs_pickle: bool = False

    @classmethod
    def of(cls, stepper: Stepper) -> "Checkpoint":
        stepper.set_mode("eval")  # Schedule-free optimizers ask to be saved so.
        weights = [weight.to("cpu", copy=True) for weight in stepper.weights]
        try:
            with tempfile.TemporaryFile() as file:
                torch.save(map_tensors(Tensor.cpu, stepper.optimizer.state_dict()), file)
                try:
                    file.seek(0)
                    return cls(stepper.taken, weights, torch.load(file, weights_only=True), False)
                except pickle.UnpicklingError:
                    file.seek(0)  # We just wrote it.
                    return cls(stepper.taken, weights, torch.load(file, weights_only=False), True)
        finally:
            stepper.set_mode("train")

    def resumed(self, setup: Setup) -> Stepper:
        stepper = Stepper(setup, self.weights, self.taken)
        stepper.optimizer.load_state_dict(self.state)
        stepper.set_mode("train")
        return stepper


class Resuming:
    """Takes checkpoints during a run, and afterwards runs on from each to the end."""

    def __init__(self, setup: Setup, after: Sequence[int]) -> None:
        self._setup, self._steps = setup, step_count(setup.call)
        self._after = [step for step in after if step < self._steps]
        self._saved: dict[int, Checkpoint] = {}
        self._needs_pickle = False

    def before_a_step(self, stepper: Stepper) -> None:
        # A change of mode would round the weights of the run that is being checked.
        if stepper.taken in self._after and not stepper.has_modes:
            with suppress(Exception):  # The verdict will try again, and say why.
                self._saved[stepper.taken] = Checkpoint.of(stepper)

    def verdict(self, weights: list[Tensor]) -> list[Check]:
        if not (fault := self._first_fault(weights)):
            remark = _NEEDS_PICKLE if self._needs_pickle else None
            return [Check(QUANTITY, 0.0, remark=remark)] if self._after else []
        if self._setup.scenario.seed is not None and "raises" not in fault:
            with uncompiled(), GlobalGenerator() as mode:
                Stepper(self._setup).advance_to(min(self._steps, _ENOUGH_TO_DRAW))
                if mode.used and not self._first_fault(weights):
                    return [Check(QUANTITY, 0.0, remark=_OWN_GENERATOR)]
            if not identical(weights, self._setup.run()):
                return [Check.unchecked(QUANTITY, "two runs from one seed differ anyway")]
        return [Check(QUANTITY, WORST, fault)]

    def _first_fault(self, weights: list[Tensor]) -> str:
        saved, self._saved = self._saved, {}
        for step in self._after:
            doing, right = "saving", weights
            try:
                if (checkpoint := saved.get(step)) is None:
                    (stepper := Stepper(self._setup)).advance_to(step)
                    checkpoint, right = Checkpoint.of(stepper), stepper.advance_to(self._steps)
                doing = "resuming"
                resumed = checkpoint.resumed(self._setup).advance_to(self._steps)
            except OSError:
                raise
            except Exception as error:
                return f"{doing} after step {step} raises {explain(error)}"
            self._needs_pickle |= checkpoint.needs_pickle
            if not identical(resumed, right):
                count = sum(
                    int((a.cpu() != b.cpu()).sum()) for a, b in zip(resumed, right, strict=True)
                )
                changed = f"{count:,} of {sum(map(Tensor.numel, right)):,} weights"
                return f"resuming after step {step} changes {changed} by step {self._steps}"
        return ""
