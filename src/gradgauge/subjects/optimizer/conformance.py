"""Checking an optimizer about which nothing has been declared."""

import inspect
from contextlib import suppress
from dataclasses import replace

from gradgauge.cases import Setting
from gradgauge.core.call import DTYPES
from gradgauge.core.errors import Unavailable, describe
from gradgauge.core.tensors import all_finite, finite_l2
from gradgauge.declarations.routine import OptimizerRoutine
from gradgauge.declarations.scenario import Scenario, Usage
from gradgauge.declarations.variant import Variant
from gradgauge.numerics import policy
from gradgauge.numerics.arithmetic import uncompiled
from gradgauge.numerics.checks import WORST, Check
from gradgauge.numerics.formats import HALF_DTYPES
from gradgauge.subjects.optimizer import fitting, low_precision, probing, training
from gradgauge.subjects.optimizer.building import is_refusal
from gradgauge.subjects.optimizer.driver import OptimizerDriver
from gradgauge.subjects.optimizer.one_step import check_single_steps
from gradgauge.subjects.optimizer.reference import Standard
from gradgauge.subjects.optimizer.sharding import sharded_weights
from gradgauge.subjects.optimizer.stepping import Setup, Stepper

# For an optimizer that broke by accident in every rehearsal. Its cases then show how.
_USUAL: Usage = {
    "gradients": "dense", "matrices": False, "oracle_dtype": "float64", "random": False,
    "takes_groups": True,
}  # fmt: skip
_SHORTEST_RUN, _RUNAWAY, _EXPLOSION = 20, 1e8, 100
_NO_ORACLE = "there is no oracle, since it does not run in float64"


class ConformanceDriver(OptimizerDriver):
    def __init__(self, routine: OptimizerRoutine, setting: Setting, seed: int) -> None:
        super().__init__(routine, setting, seed)
        assert routine.usage is not None
        usage = self._usage = _USUAL | routine.usage()
        if usage.get("on_purpose"):
            raise Unavailable(usage["refusal"])
        scenario = self.scenario = replace(self.scenario, gradients=usage["gradients"], seed=seed)
        self._inapplicable = fitting.why_not(scenario, usage, setting.device)
        self.call = fitting.with_one_loss(fitting.in_its_shapes(self.call, usage), usage)
        if scenario.tensor_rate and not self._inapplicable:
            self.options = {"lr": usage["rate"], **self.options}
        if scenario.groups and not self._inapplicable and "refusal" not in usage:
            plain = Scenario(gradients=usage["gradients"], seed=seed)
            setups = [
                Setup(v.load(), self.call, self.options, scenario=plain) for v in routine.variants
            ]
            self.call = fitting.with_groups(self.call, scenario, usage, setups)

    def consult_oracle(self) -> None:
        self._inapplicable = self._inapplicable or self._lacks_a_closure(self.routine.variants[-1])
        if self._inapplicable:
            return
        try:
            with uncompiled():
                if self.scenario.study == "training":
                    self._curves = training.loss_curves(self._oracle())
                    return
                if self.scenario.study == "rounding":
                    self.call = low_precision.with_small_updates(self._oracle())
                super().consult_oracle()
                self._end_before_it_runs_away()
        except Exception as error:
            if not (self.scenario.invented or self._is_excused(error)):
                raise
            who = "it" if self.routine.oracle_is_subject else "the oracle"
            self._inapplicable = f"{who} refuses this with {describe(error)}"

    def _end_before_it_runs_away(self) -> None:
        """Under a gradient that never turns, some optimizers rightly take ever larger steps."""
        path, start = self._reference.path, self._reference.start
        stops, moved = list(path), {n: finite_l2(at.weights - start) for n, at in path.items()}
        for earlier, stop, later in zip(stops, stops[1:], stops[2:], strict=False):
            explodes = moved[stop] > _EXPLOSION * moved[earlier] > 0
            overflows = all_finite(path[stop].weights) and not all_finite(path[later].weights)
            if stop >= _SHORTEST_RUN and (moved[later] > _RUNAWAY or (explodes and overflows)):
                self.call = fitting.first_steps(self.call, stop)
                self._reference.path = {step: at for step, at in path.items() if step <= stop}
                return

    def checks(self, variant: Variant, *, thorough: bool) -> list[Check]:
        if reason := self._inapplicable or self._lacks_a_closure(variant):
            return [Check.unchecked("all", reason)]
        try:
            return super().checks(variant, thorough=thorough)
        except Exception as error:
            if self._is_excused(error):
                return [Check.unchecked("all", f"it refuses this with {describe(error)}")]
            if self._lacks_the_dtype(variant):
                name = str(self.dtype).removeprefix("torch.")
                return [Check.unchecked("all", f"it does not run in {name}: {describe(error)}")]
            raise

    def check_thoroughly(self, variant: Variant) -> list[Check]:
        setup = self._setup(variant)
        if self.scenario.study == "training":
            return [training.check_training(setup, self._curves, self._standard())]
        if self.scenario.study == "sharding":
            if isinstance(weights := sharded_weights(setup), str):
                return [Check("sharding", WORST, weights)]
            return [self._reference.judge("sharding", weights)]
        return super().check_thoroughly(variant)

    def _along_the_path(self, variant: Variant, check: Check, diverged: list[int]) -> list[Check]:
        if self._has_no_oracle and check.passed:
            return [Check.unchecked(check.quantity, _NO_ORACLE)]
        if not diverged:
            return [check]
        single = check_single_steps(self._reference.standard, self._setup(variant), diverged)
        # The distance between two right paths says nothing, so it must not count as an error.
        return [single, replace(check.without_errors() if check.passed else check, optional=True)]

    def _standard(self) -> Standard:
        standard = super()._standard()
        if fitting.iterates(self._usage):  # Rounding decides when such a step is content.
            return replace(standard, tolerance=max(standard.tolerance or 0, policy.MOST_DRIFT))
        return standard

    @property
    def _has_no_oracle(self) -> bool:
        """Its own plain run in the same dtype can still show that a scenario changes nothing."""
        same = self._usage["oracle_dtype"] == "float32" and self.dtype not in HALF_DTYPES
        return same and self.routine.oracle_is_subject and not self.scenario.differs_from_plain

    def _is_excused(self, error: Exception) -> bool:
        may_raise = self.scenario.may_raise
        return may_raise == "always" or (may_raise == "on purpose" and is_refusal(error))

    def _lacks_a_closure(self, variant: Variant) -> str:
        if self.scenario.closure:
            with suppress(Exception):  # The case itself will show what that means.
                if not inspect.signature(Stepper(self._setup(variant)).optimizer.step).parameters:
                    whose = "its" if variant.role == "subject" else "the trusted class's"
                    return f"{whose} step takes no closure"
        return ""

    def _lacks_the_dtype(self, variant: Variant) -> bool:
        """That is no fault in the few cases that take a half type without being asked to."""
        if self.dtype not in HALF_DTYPES or not self.workload.usual_dtypes:
            return False
        call = probing.rehearsal(probing.SHAPES[self._usage["matrices"]])
        plain = Scenario(gradients=self.scenario.gradients)
        return not probing.runs(
            Setup(variant.load(), call, self.options, self.dtype, scenario=plain)
        )

    def _oracle(self) -> Setup:
        oracle, dtype = self.routine.oracle, DTYPES[self._usage["oracle_dtype"]]
        factory = oracle.load() if isinstance(oracle, Variant) else oracle
        setup = replace(super()._oracle(), factory=factory, dtype=dtype, poses_as=self.dtype)
        tried = self.workload.options.keys() - self.routine.workloads[0].options.keys()
        if self.routine.oracle_is_subject and "maximize" in tried and self.options["maximize"]:
            return replace(setup, options={**self.options, "maximize": False}, sign=-1)
        return setup

    def _setup(self, variant: Variant) -> Setup:
        switches = self.scenario.switches if variant.role == "subject" else {}
        return replace(super()._setup(variant), options={**self.options, **switches})
