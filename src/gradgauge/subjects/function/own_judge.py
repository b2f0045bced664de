"""Running a routine's own judge, and making sure that it would refuse a wrong answer."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import on_host
from gradgauge.core.tensors import identical
from gradgauge.core.torch_internals import leaves, map_tensors
from gradgauge.declarations.routine import Evaluation, FunctionRoutine
from gradgauge.numerics import policy
from gradgauge.numerics.checks import TOO_WIDE, Check
from gradgauge.numerics.comparison import EMPTY
from gradgauge.subjects.function.runs import FunctionRuns


def judge(routine: FunctionRoutine, runs: FunctionRuns, value: Any, expected: Any) -> list[Check]:
    if (own := routine.judge) is None:
        return []

    def checks(answer: Any) -> list[Check]:
        inputs = on_host(runs.call.to("cpu", torch.float64).inputs)
        return list(own(Evaluation(inputs, runs.workload.options, runs.dtype, answer, expected)))

    found = checks(value)
    if routine.bound is not None:
        return [replace(check, optional=True) for check in found]
    proven = any(check.status == "ok" and check.wrong_answer_used for check in found)
    if not proven and all(check.passed for check in found):
        for wrong in _plainly_wrong(value):
            with suppress(Exception):  # A judge that raises has not let it through.
                if all(check.passed for check in checks(wrong)):
                    reason = EMPTY if identical(wrong, value) else TOO_WIDE
                    return [*found, Check.unchecked("value", reason)]
    return found


def _plainly_wrong(value: Any) -> list[Any]:
    """Return two wrong answers: zeros, and the value with each element a quarter off.

    The errors go up and down in turn, and an element that was zero becomes 1.
    """
    tensors = [x for x in leaves(value) if isinstance(x, Tensor)]
    floats = any(x.is_floating_point() for x in tensors)

    def spoil(x: Tensor, zeros: bool) -> Tensor:
        if floats and not x.is_floating_point():
            return x
        if zeros or not floats or not x.any():
            return torch.full_like(x, not x.any())
        signs = (torch.arange(x.numel()) % 2 * 2 - 1).view(x.shape)
        return (x * (1 + policy.PLAINLY_WRONG * signs)).to(x.dtype)

    return [map_tensors(partial(spoil, zeros=zeros), value) for zeros in (True, False) if tensors]
