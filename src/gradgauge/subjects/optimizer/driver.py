"""Checking an optimizer. It is judged on its update, since the weights' size hides a wrong step."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from gradgauge.cases import Setting
from gradgauge.core.torch_internals import negate_all
from gradgauge.declarations.routine import OptimizerRoutine
from gradgauge.declarations.variant import Variant
from gradgauge.numerics.bounds import Bound
from gradgauge.numerics.checks import Check, Limit, worst_of_each
from gradgauge.numerics.formats import HALF_DTYPES, unit_roundoff
from gradgauge.subjects.driver import Driver, Outputs, Prepared
from gradgauge.subjects.optimizer import cycles, trajectory
from gradgauge.subjects.optimizer.one_step import check_one_step
from gradgauge.subjects.optimizer.resuming import Resuming
from gradgauge.subjects.optimizer.stepping import Setup, Stepper, step_count

_STEPS_AFTER_RESUMING = 3
TIMES_THE_SENSITIVITY = 4


class OptimizerDriver(Driver[OptimizerRoutine]):
    _path: trajectory.Path

    def __init__(self, routine: OptimizerRoutine, setting: Setting, seed: int) -> None:
        super().__init__(routine, setting, seed)
        self.scenario = self.workload.scenario

    def prepare(self, variant: Variant) -> Prepared:
        stepper = Stepper(setup := self._setup(variant))
        stepper.feed()
        optimizer, params, taken = stepper.optimizer, stepper.params, 0
        step = stepper.step if stepper.has_a_loss else optimizer.step
        cycle = cache(partial(cycles.survey, setup))

        def run() -> None:
            nonlocal taken
            taken += 1
            step()

        def reverse_gradients() -> None:
            # Under a steady gradient the weights run away and a centered variance dies out.
            grads = [param.grad for param in params if param.grad is not None]
            if grads and not stepper.has_a_loss:
                negate_all(grads)

        def replace_gradients() -> None:
            for param in params:
                param.grad = None if param.grad is None else -param.grad

        fresh = self.scenario.zero_grad == "to_none" and not stepper.has_a_loss
        return Prepared(
            run,
            replace_gradients if fresh else reverse_gradients,
            single_use=fresh,
            state=lambda: (optimizer, [*params, *(param.grad for param in params)]),
            period=lambda: cycle().period,
            novel=lambda: cycle().novel(taken),
        )

    def consult_oracle(self) -> None:
        oracle, start = self._oracle(), self.call.inputs["weights"]
        self._path = trajectory.follow(Stepper(oracle), self._stops(), start, self.routine)
        if self.dtype in HALF_DTYPES:
            trajectory.allow_for_storage(self._path, Stepper(oracle))
        if self.routine.unit_roundoffs:
            self._allow_for_the_gradients()

    def outputs(self, variant: Variant, *, exact: bool = False, chance: int = 0) -> Outputs:
        setup = self._setup(variant)
        setup = replace(setup, scenario=replace(setup.scenario, seed=self.seed + chance))
        if exact:
            setup = replace(setup, dtype=torch.float64, device="cpu", poses_as=self.dtype)
        stepper, start, found = Stepper(setup), self.call.inputs["weights"], {}
        for stop in self._stops():
            pairs = zip(stepper.advance_to(stop), start, strict=True)
            found[f"update after step {stop}"] = [now.cpu() - first for now, first in pairs]
        if stepper.has_modes:
            stepper.set_mode("eval")
            pairs = zip(stepper.weights, start, strict=True)
            found["update after eval()"] = [now.cpu() - first for now, first in pairs]
        return found

    def _stops(self) -> list[int]:
        steps = step_count(self.call)
        return trajectory.checkpoints(steps) if "history" in self.call.inputs else [steps]

    def _allow_for_the_gradients(self) -> None:
        oracle = Stepper(replace(self._oracle(), jitter=self._jitter))
        origin = f"{TIMES_THE_SENSITIVITY} times what rounding the gradients does to the oracle"
        for stop, waypoint in self._path.items():
            moved = TIMES_THE_SENSITIVITY * waypoint.distance(oracle.advance_to(stop))
            if math.isfinite(moved):
                waypoint.further_limits.append(Limit("sensitivity", moved, origin))

    def check(self, variant: Variant) -> list[Check]:
        steps, weights = step_count(self.call), self._setup(variant).run()
        return self._judge(
            variant,
            partial(
                self._grade, f"update over {steps} steps", weights, self._must_be_finite(variant)
            ),
        )

    def check_thoroughly(self, variant: Variant) -> list[Check]:
        steps, stepper = step_count(self.call), Stepper(setup := self._setup(variant))
        after = self.scenario.resumes or [max(steps - _STEPS_AFTER_RESUMING, 1)]
        drift = trajectory.Drift(self._path, self._tolerance, self._must_be_finite(variant))
        resuming, checks = Resuming(setup, after), []
        for step in range(1, steps + 1):
            resuming.before_a_step(stepper)
            if self.routine.shares_state and step in self._path:
                checks += check_one_step(self.routine, stepper, self._oracle(), self.dtype)
            else:
                stepper.step(watch=step in self._path)
            drift.observe(step, stepper.weights)
            if drift.broke_down and not self.routine.bound_from:  # Nothing could excuse it.
                break
        else:
            checks += resuming.verdict(stepper.weights)

        def grade(path: trajectory.Path) -> Check:
            return drift.under(path).verdict(self._baseline_drift, self.routine.drift_baseline)

        further = [replace(check, optional=True) for check in worst_of_each(checks)]
        return self._conclude(variant, stepper, self._judge(variant, grade), further)

    def _judge(self, variant: Variant, grade: trajectory.Grade) -> list[Check]:
        return [grade(self._path)]

    def _conclude(
        self, variant: Variant, stepper: Stepper, path: list[Check], further: list[Check]
    ) -> list[Check]:
        if not self.routine.shares_state:
            kept = Check.that("gradients", stepper.kept_gradients, "were changed by the step")
            further.append(replace(kept, optional=True))
        return path + further

    def may_lie_outside_the_domain(self, variant: Variant) -> bool:
        return self.workload.generated and not self.is_own_oracle(variant)

    def exercise(self, variant: Variant) -> None:
        self._setup(variant).run()

    def _must_be_finite(self, variant: Variant) -> bool:
        return self.is_own_oracle(variant) and not self.scenario.invented

    def _grade(
        self, quantity: str, weights: list[Tensor], finite: bool, path: trajectory.Path
    ) -> Check:
        return path[max(path)].grade(quantity, weights, self._tolerance, finite)

    @property
    def _jitter(self) -> float:
        return self.routine.unit_roundoffs * unit_roundoff(self.dtype) / TIMES_THE_SENSITIVITY

    @property
    def _tolerance(self) -> float:
        bound = Bound(norm=self.routine.tolerance, unit_roundoffs=self.routine.unit_roundoffs)
        return bound.share(self.dtype)

    def _oracle(self) -> Setup:
        plain = self.scenario.plain()
        return Setup(self.routine.oracle, self.call, self.options, torch.float64, scenario=plain)

    def _setup(self, variant: Variant) -> Setup:
        return Setup(
            variant.load(), self.call, self.options, None, self.device.place, self.scenario
        )

    @cached_property
    def _baseline_drift(self) -> dict[int, float]:
        """The drift of the variant that sets the limit for long runs, where it can run."""
        name, long = self.routine.drift_baseline, step_count(self.call) >= trajectory.LONG_RUN
        if name and long and (variant := self.routine.variant(name)).takes(self.options):
            with suppress(Exception):  # It has its own row to say why.
                stepper = Stepper(self._setup(variant))
                return {n: at.distance(stepper.advance_to(n)) for n, at in self._path.items()}
        return {}
