"""Checking one call of one of torch's operators against the same call in float64."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from gradgauge.core.call import narrowest_dtype
from gradgauge.core.errors import describe
from gradgauge.core.tensors import identical
from gradgauge.declarations.variant import Variant
from gradgauge.numerics.checks import Check
from gradgauge.numerics.comparison import EMPTY
from gradgauge.numerics.msprobe import GRADES, figures_of, msprobe_grade
from gradgauge.subjects.operator import finiteness, replay
from gradgauge.subjects.operator.declaring import OperationRoutine, RecordedDriver
from gradgauge.subjects.operator.kernel import Kernel
from gradgauge.subjects.operator.sandbox import NotReplayable

INHERITED = "it inherits NaN or infinity"
SAME_KERNEL = "it has only float64 or integers, so on the CPU its replay is the same kernel"


class OperationDriver(RecordedDriver[OperationRoutine]):
    def consult_oracle(self) -> None:
        self._expected: replay.Results = {}
        self._why_not = replay.why_not_replayable(self.target, self.call)
        try:
            if not self._why_not:
                reduced = self.routine.reduced_precision
                self._kernel = Kernel(self.target, self.call, self.dtype, reduced, self._tested)
                self._expected = dict(self._kernel.exact)
        except NotReplayable as error:
            self._why_not = str(error)
        except Exception as error:
            self._why_not = f"it does not run in float64 on the CPU: {describe(error)[:120]}"

    def check(self, variant: Variant) -> list[Check]:
        routine = self.routine
        results = routine.observed
        if results is None:
            results = replay.on_device(self.target, self.call, self.device.place, routine.on_cpu)
        results = replay.comparable(self.target, self.call, dict(results))
        first, *others = checks = self._judge(results)
        if routine.observed is None:
            return checks
        failed = not all(check.passed for check in checks)
        if self._tested == "cpu" and not (failed or self._why_not or self._rounds(results)):
            return [Check.unchecked("value", SAME_KERNEL)]
        return [replace(first, msprobe_grade=self._msprobe_grade(results, failed) or None), *others]

    def _rounds(self, results: replay.Results) -> bool:
        tensors = (*self.call.tensors().values(), *results.values())
        inexact = (x.dtype for x in tensors if x.is_floating_point() or x.is_complex())
        return any(dtype.to_real() != torch.float64 for dtype in inexact)

    def _msprobe_grade(self, results: replay.Results, failed: bool) -> str:
        """Grade against the CPU's kernel, or against a perfect one where that is wrong too."""
        want = {
            n: x for n, x in self._expected.items() if n in results and x.shape == results[n].shape
        }
        graded = {name: results[name] for name in want if results[name].is_floating_point()}
        if not graded or (dtype := narrowest_dtype(graded)) == "float64":
            return ""
        benchmark = results if self._tested == "cpu" else self._on_the_cpu()
        if benchmark is results or identical(benchmark, results):
            if not failed:
                return GRADES[0]
            benchmark = {}
        theirs = {n: benchmark.get(n, want[n].to(x.dtype)) for n, x in graded.items()}
        tested, usual = (
            {n: figures_of(x, want[n]) for n, x in each.items()} for each in (graded, theirs)
        )
        return msprobe_grade(tested, usual, dtype)

    def _on_the_cpu(self) -> replay.Results:
        with suppress(RuntimeError):
            if self.target.namespace == "aten":
                return replay.comparable(
                    self.target, self.call, replay.on_device(self.target, self.call, "cpu")
                )
        return {}

    def _judge(self, results: replay.Results) -> list[Check]:
        checks, faults = list[Check](), list[Check]()
        for name, got in results.items():
            want, left_out = self._expected.get(name), None
            if want is not None and want.shape != got.shape and checks:
                want = None  # What a kernel keeps for its backward pass is its own affair.
            if want is not None and (check := self._kernel.screen(name, got)):
                checks.append(check)
                continue
            if finiteness.level(got) and (want is None or want.shape == got.shape):
                inputs = finiteness.read_inputs(self.target, self.call)
                faults += filter(None, [finiteness.check_finite(name, got, want, inputs)])
                left_out = ~got.isfinite()
            if want is None:
                checks.append(Check.unchecked(name, self._why_not or "the CPU has no such result"))
            else:
                checks.append(self._grade(name, got, left_out))
        # The first result must vouch. Of one that is mere noise, a relative error says nothing.
        first = next((check for check in checks if check.skipped != EMPTY), None)
        return faults[:1] + [
            replace(c.without_errors(), optional=bool(first) and c is not first)
            if c.status == "unchecked"
            else c
            for c in checks
        ]

    def _grade(self, name: str, got: Tensor, left_out: Tensor | None) -> Check:
        check = self._kernel.judge(name, got, left_out)
        inputs = finiteness.read_inputs(self.target, self.call) if check.status != "ok" else []
        # Which elements a NaN reaches, and which of them a maximum picks, is up to the kernel.
        if finiteness.NOT_A_NUMBER in map(finiteness.level, inputs):
            return Check.unchecked(name, INHERITED)
        return check
