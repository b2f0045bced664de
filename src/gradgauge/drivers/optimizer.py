"""Checking an optimizer. It is judged on its update, since the weights' size hides a wrong step."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import torch

from gradgauge.accuracy.checks import Check, Limit, worst_of_each
from gradgauge.accuracy.tensors import identical
from gradgauge.accuracy.tolerances import HALF_DTYPES, Bound, unit_roundoff
from gradgauge.declarations.routine import OptimizerRoutine
from gradgauge.declarations.variant import Variant
from gradgauge.drivers import trajectory
from gradgauge.drivers.base import Driver, Prepared
from gradgauge.drivers.one_step import check_one_step
from gradgauge.drivers.stepping import Stepper, step_count
from gradgauge.torch_internals import negate_all

_STEPS_AFTER_RESUMING = 3
_TIMES_THE_SENSITIVITY = 4


class OptimizerDriver(Driver[OptimizerRoutine]):
    _path: dict[int, trajectory.Waypoint]

    def prepare(self, variant: Variant) -> Prepared:
        stepper = self._start(variant)
        stepper.feed()
        optimizer, params = stepper.optimizer, stepper.params

        def reverse_gradients() -> None:
            # Under a steady gradient the weights run away and a centered variance dies out.
            negate_all([param.grad for param in params if param.grad is not None])

        return Prepared(optimizer.step, reverse_gradients, lambda: list(optimizer.state.values()))

    def consult_oracle(self) -> None:
        routine, steps = self.routine, step_count(self.call)
        stops = trajectory.checkpoints(steps) if "history" in self.call.inputs else [steps]
        start = self.call.inputs["weights"]
        self._path = trajectory.follow(self._oracle(), stops, start, routine)
        if self.dtype in HALF_DTYPES:
            trajectory.allow_for_storage(self._path, self._oracle())
        if routine.unit_roundoffs:
            oracle = self._oracle(self._roundoff / _TIMES_THE_SENSITIVITY)
            origin = (
                f"{_TIMES_THE_SENSITIVITY} times what rounding the gradients does to the oracle"
            )
            for stop, waypoint in self._path.items():
                moved = _TIMES_THE_SENSITIVITY * waypoint.distance(oracle.advance_to(stop))
                if math.isfinite(moved):
                    waypoint.further_limits.append(Limit("sensitivity", moved, origin))

    def check(self, variant: Variant) -> list[Check]:
        steps, finite = step_count(self.call), self.is_own_oracle(variant)
        weights, quantity = self._start(variant).advance_to(steps), f"update over {steps} steps"
        return [self._path[steps].grade(quantity, weights, self._tolerance, finite)]

    def check_thoroughly(self, variant: Variant) -> list[Check]:
        steps, stepper, twin = step_count(self.call), self._start(variant), None
        drift = trajectory.Drift(self._path, self._tolerance, self.is_own_oracle(variant))
        checks: list[Check] = []
        for step in range(1, steps + 1):
            if step == max(steps - _STEPS_AFTER_RESUMING, 1) + 1:
                twin = stepper.resumed(variant.load(), None, self.device.place, stepper.saved())
            if self.routine.shares_state and step in self._path:
                checks += check_one_step(self.routine, stepper, self.options, self.dtype)
            else:
                stepper.step()
            drift.observe(step, stepper.weights)
            if drift.broke_down and not self.routine.bound_from:  # Nothing could excuse it.
                break
            if twin is not None:
                twin.step()
        else:
            if twin is not None:
                same = identical(twin.weights, stepper.weights)
                checks.append(Check.that("saving and resuming", same, "changes the weights' bits"))
        further = [replace(check, optional=True) for check in worst_of_each(checks)]
        return [drift.verdict(self._baseline_drift, self.routine.drift_baseline), *further]

    def may_lie_outside_the_domain(self, variant: Variant) -> bool:
        return self.workload.generated and not self.is_own_oracle(variant)

    def exercise(self, variant: Variant) -> None:
        self._start(variant).advance_to(step_count(self.call))

    @property
    def _roundoff(self) -> float:
        return self.routine.unit_roundoffs * unit_roundoff(self.dtype)

    @property
    def _tolerance(self) -> float:
        bound = Bound(norm=self.routine.tolerance, unit_roundoffs=self.routine.unit_roundoffs)
        return bound.share(self.dtype)

    def _oracle(self, jitter: float = 0.0) -> Stepper:
        return Stepper(self.routine.oracle, self.call, self.options, torch.float64, "cpu", jitter)

    def _start(self, variant: Variant) -> Stepper:
        return Stepper(variant.load(), self.call, self.options, None, self.device.place)

    @cached_property
    def _baseline_drift(self) -> dict[int, float]:
        """The drift of the variant that sets the limit for long runs, where it can run."""
        name, long = self.routine.drift_baseline, step_count(self.call) >= trajectory.LONG_RUN
        if name and long and (variant := self.routine.variant(name)).takes(self.options):
            with suppress(Exception):  # It has its own row to say why.
                stepper = self._start(variant)
                return {n: at.distance(stepper.advance_to(n)) for n, at in self._path.items()}
        return {}
