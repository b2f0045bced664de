"""Timing and checking the variants of an `OptimizerRoutine` on one workload."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import torch

from gradgauge.cases import Setting
from gradgauge.core.tensors import all_finite, storage_bytes
from gradgauge.core.torch_internals import negate_all
from gradgauge.declarations.routine import OptimizerRoutine
from gradgauge.declarations.scenario import Usage
from gradgauge.declarations.variant import Variant
from gradgauge.numerics import policy
from gradgauge.numerics.bounds import Bound
from gradgauge.numerics.checks import Check, worst_of_each
from gradgauge.numerics.formats import compute_dtype, precision
from gradgauge.subjects.driver import Driver, Outputs, Prepared
from gradgauge.subjects.optimizer import cycles
from gradgauge.subjects.optimizer.checks import checks_of
from gradgauge.subjects.optimizer.one_step import check_one_step
from gradgauge.subjects.optimizer.reference import Reference, Standard, joined
from gradgauge.subjects.optimizer.resuming import Resuming
from gradgauge.subjects.optimizer.run import Run
from gradgauge.subjects.optimizer.stepping import Setup, Stepper, step_count
from gradgauge.subjects.optimizer.trajectory import FEW_RUNS, Drift, checkpoints

_STEPS_AFTER_RESUMING = 3
_FEWEST_PER_TENSOR = 256  # With fewer weights, a counter for each tensor would look like a buffer.
_MEASURES_SHARPNESS = "ordinary"


class OptimizerDriver(Driver[OptimizerRoutine]):
    _reference: Reference

    def __init__(self, routine: OptimizerRoutine, setting: Setting, seed: int) -> None:
        super().__init__(routine, setting, seed)
        self.scenario, self._usage = self.workload.scenario, Usage()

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
        self._reference = Reference(self._standard(), self.call.inputs["weights"], self._stops())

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
        if (weights := sum(x.numel() for x in start)) >= _FEWEST_PER_TENSOR * len(start):
            given = [*stepper.params, *(param.grad for param in stepper.params)]
            self.state_per_weight = storage_bytes(stepper.optimizer, given) / weights
        return found

    def _stops(self) -> list[int]:
        steps = step_count(self.call)
        return checkpoints(steps) if "history" in self.call.inputs else [steps]

    def verdicts(self, variant: Variant, *, thorough: bool) -> list[Check]:
        """The error of the variant in `bound_from` is part of the noise, and widens nothing."""
        return self.check_thoroughly(variant) if thorough else self.check(variant)

    def check(self, variant: Variant) -> list[Check]:
        last, weights = step_count(self.call), self._setup(variant).run()
        check = self._reference.judge(f"update over {last} steps", weights, **self._how(variant))
        return self._along_the_path(variant, check, [last] * self._reference.diverges(check, last))

    def check_thoroughly(self, variant: Variant) -> list[Check]:
        steps, stepper = step_count(self.call), Stepper(setup := self._setup(variant))
        after = self.scenario.resumes or [max(steps - _STEPS_AFTER_RESUMING, 1)]
        reference, how = self._reference, self._how(variant)
        sharpness = variant.role == "subject" and self.workload.name == _MEASURES_SHARPNESS
        drift = Drift(reference, sharpness=sharpness, **how)
        resuming, of_steps = Resuming(setup, after), list[Check]()
        while stepper.taken < steps and not drift.broke_down:
            resuming.before_a_step(stepper)
            at_a_stop = stepper.taken + 1 in reference.path
            if at_a_stop and self.routine.shares_state:
                # The first step that fails is the one to report.
                failed = {check.quantity for check in of_steps if not check.passed}
                found = check_one_step(reference.standard, stepper, self.dtype, how["most_runs"])
                of_steps += [check for check in found if check.quantity not in failed]
            else:
                stepper.step(watch=at_a_stop)
            drift.observe(stepper.taken, stepper.weights)
        others = [] if drift.broke_down else resuming.verdict(stepper.weights)
        others += checks_of(Run(stepper, reference, self._usage))
        verdict = drift.verdict(self._baseline_drift, self.routine.drift_baseline)
        path = self._along_the_path(variant, verdict, drift.diverged)
        # Where updates are too small for the path to vouch, keeping most of them does.
        lost = ((check.figures or {}).get("update_lost", 1) for check in others)
        vouched = any(abs(share) < policy.PLAINLY_WRONG for share in lost)
        return [
            *(replace(check, optional=check.optional or vouched) for check in path),
            *(replace(check, optional=True) for check in worst_of_each(of_steps)),
            *(replace(check, optional=True, independent=True) for check in others),
        ]

    def _along_the_path(self, variant: Variant, check: Check, diverged: list[int]) -> list[Check]:
        """Return the checks of the weights, given the stops at which the path says nothing."""
        return [check]

    def may_lie_outside_the_domain(self, variant: Variant) -> bool:
        return self.workload.generated and not self.is_own_oracle(variant)

    def exercise(self, variant: Variant) -> None:
        self._setup(variant).run()

    def _how(self, variant: Variant) -> dict[str, Any]:
        """Return the arguments of `Reference.judge` that depend on the variant."""
        # Peers often break in a half type, and their failures do not fail the run.
        most_runs = math.inf if variant.role == "subject" else FEW_RUNS
        finite = self.is_own_oracle(variant) and not self.scenario.invented
        is_trusted = variant.name == self.routine.bound_from
        return {"must_be_finite": finite, "most_runs": most_runs, "is_trusted": is_trusted}

    def _standard(self) -> Standard:
        routine, tolerance, trusted = self.routine, self.routine.tolerance, None
        if tolerance is not None:
            bound = Bound(norm=tolerance, unit_roundoffs=routine.unit_roundoffs)
            tolerance = bound.share(self.dtype) / precision(self.dtype)
        if routine.bound_from:
            with suppress(Exception):  # It has its own row to say why.
                trusted = self._setup(routine.variant(routine.bound_from))
        narrow_state = routine.unit_roundoffs or routine.usage or tolerance is None
        work = self.dtype if narrow_state else compute_dtype(self.dtype)
        return Standard(routine, self._oracle(), work, tolerance, trusted)

    def _oracle(self) -> Setup:
        plain = self.scenario.plain()
        return Setup(self.routine.oracle, self.call, self.options, torch.float64, scenario=plain)

    def _setup(self, variant: Variant) -> Setup:
        return Setup(
            variant.load(), self.call, self.options, None, self.device.place, self.scenario
        )

    @cached_property
    def _baseline_drift(self) -> dict[int, float]:
        """The drift of the variant that sets the limit for long runs, as far as it is finite."""
        name, long, drift = (
            self.routine.drift_baseline,
            step_count(self.call) >= policy.LONG_RUN,
            {},
        )
        if name and long and (variant := self.routine.variant(name)).takes(self.options):
            with suppress(Exception):  # It has its own row to say why.
                stepper = Stepper(self._setup(variant))
                for stop in self._reference.path:
                    if all_finite(weights := stepper.advance_to(stop)):
                        drift[stop] = self._reference.distance(joined(weights), stop)
        return drift
