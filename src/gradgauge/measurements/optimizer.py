"""Trials of an optimizer. It is judged on its update: the weights' size hides a wrong step."""

import math
from dataclasses import replace

import torch

from gradgauge.declarations.routine import OptimizerRoutine
from gradgauge.declarations.variant import Variant
from gradgauge.grading.bounds import HALF_DTYPES, precision, unit_roundoff
from gradgauge.grading.checks import Check, worst_of_each
from gradgauge.grading.tensors import identical
from gradgauge.measurements import trajectory
from gradgauge.measurements.one_step import check_one_step
from gradgauge.measurements.stepping import Factory, Stepper, step_count
from gradgauge.measurements.trial import Call, Trial

_STEPS_AFTER_RESUMING = 3
_TIMES_THE_JITTER = 4


class OptimizerTrial(Trial[OptimizerRoutine]):
    _path: dict[int, trajectory.Waypoint] | None = None
    _yardstick_drift: dict[int, float] | None = None

    def prepare(self, variant: Variant) -> Call:
        stepper = self._start(variant.load())
        stepper.feed()
        optimizer, params = stepper.optimizer, stepper.params

        def reverse_gradients() -> None:
            # Under a steady gradient the weights run away and a centered variance dies out.
            torch._foreach_neg_([param.grad for param in params if param.grad is not None])

        return Call(optimizer.step, reverse_gradients, state=lambda: list(optimizer.state.values()))

    def consult_oracle(self) -> None:
        steps = step_count(self.inputs)
        stops = trajectory.checkpoints(steps) if "history" in self.inputs else [steps]
        self._path = trajectory.follow(
            self._oracle(), stops, self.dtype, self.routine.carrier, self.routine.weight_roundings
        )
        if self.dtype in HALF_DTYPES:
            trajectory.allow_for_storage(self._path, self._oracle(), self.dtype)
        if self.routine.roundings:
            jitter = self.routine.roundings / _TIMES_THE_JITTER * unit_roundoff(self.dtype)
            oracle = self._oracle(jitter)
            for stop, waypoint in self._path.items():
                while oracle.taken < stop:
                    oracle.step()
                blur = _TIMES_THE_JITTER * waypoint.distance(oracle.weights)
                self._path[stop] = replace(waypoint, blur=blur if math.isfinite(blur) else 0.0)

    def forget_oracle(self) -> None:
        self._path = self._yardstick_drift = None

    def check(self, variant: Variant) -> list[Check]:
        stepper, steps = self._start(variant.load()), step_count(self.inputs)
        for _ in range(steps):
            stepper.step()
        assert self._path is not None
        return [
            self._path[steps].grade(f"update over {steps} steps", stepper.weights, self._tolerance)
        ]

    def check_thoroughly(self, variant: Variant) -> list[Check]:
        assert self._path is not None
        factory, steps = variant.load(), step_count(self.inputs)
        stepper, drift = self._start(factory), trajectory.Drift(self._path, self._tolerance)
        checks: list[Check] = []
        twin = None
        for step in range(1, steps + 1):
            if step == max(steps - _STEPS_AFTER_RESUMING, 1) + 1:
                twin = stepper.resumed(factory, self.dtype, self.device.place)
            if self.routine.shares_state and (step in self._path or steps <= _STEPS_AFTER_RESUMING):
                checks += check_one_step(self.routine, stepper, self.options, self.dtype)
            else:
                stepper.step()
            if not drift.observe(step, stepper.weights):
                break
            if twin is not None:
                twin.step()
        else:
            if twin is not None:
                same = identical(twin.weights, stepper.weights)
                checks.append(Check.that("saving and resuming", same, "changes the weights' bits"))
        return [drift.verdict(self._yardstick()), *worst_of_each(checks)]

    @property
    def _tolerance(self) -> float:
        rounded = self.routine.roundings * unit_roundoff(self.dtype)
        return max(self.routine.tolerance * precision(self.dtype), rounded)

    def _oracle(self, jitter: float = 0.0) -> Stepper:
        return Stepper(self.routine.oracle, self.inputs, self.options, torch.float64, "cpu", jitter)

    def _start(self, factory: Factory) -> Stepper:
        return Stepper(factory, self.inputs, self.options, self.dtype, self.device.place)

    def _yardstick(self) -> dict[int, float]:
        """The drift of the variant that sets the limit for long runs, where it can run."""
        assert self._path is not None
        if self._yardstick_drift is None:
            self._yardstick_drift = {}
            name, steps = self.routine.yardstick, step_count(self.inputs)
            if (
                name
                and steps >= trajectory.LONG_RUN
                and self.routine.variant(name).takes(self.options)
            ):
                stepper = self._start(self.routine.variant(name).load())
                for step in range(1, steps + 1):
                    stepper.step()
                    if step in self._path:
                        self._yardstick_drift[step] = self._path[step].distance(stepper.weights)
        return self._yardstick_drift
