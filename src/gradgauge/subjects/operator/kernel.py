"""What a right kernel may give for one recorded call.

A kernel is right if its result is the exact one for inputs that are a rounding away, with the
roundings of its own sums. The judge measures both by noisy runs of the operator. Unlike those of a
whole function, an operator's inputs are known to the bit. So zeros and masks stay where they are,
and an operator that only moves or chooses values gets no such allowance at all.

A kernel may also hold its plain numbers, such as a learning rate, in float32 or in the tensors'
dtype. That moves every element the same way, and as noise it would hide any small gain. Instead,
each way to hold them has an exact answer of its own, and a result is judged by the nearest. The
same goes for the conventions of its device, such as another statistic among its results.
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Call
from gradgauge.core.snapshots import widened
from gradgauge.core.tensors import finite_l2, in_blocks, l2, masked_places
from gradgauge.core.torch_internals import leaves, map_leaves
from gradgauge.devices.oracles.formula import Formula
from gradgauge.numerics.checks import Check
from gradgauge.numerics.formats import compute_dtype, unit_roundoff
from gradgauge.numerics.noise import typical
from gradgauge.numerics.noisy import Rounding, is_exact, scatters
from gradgauge.numerics.oracle import Answers, AsWritten, Oracle, Result
from gradgauge.numerics.products import REDUCED, cut_short
from gradgauge.numerics.screen import screen
from gradgauge.subjects.operator import replay
from gradgauge.subjects.operator.formulas import formulas_for

_MAKES_WEIGHTS = re.compile(r"_?(upsample_(?!nearest)|embedding_bag)")
# A pass gets a warning beyond this error, if a reduced precision or a long sum explains it.
_NOTABLE_ERROR, _LONG_SUM = 1e-4, 4096
_NOISY_ELEMENTS = 1 << 24  # The noisy runs of one call keep this many, beside the script's memory.


class Kernel:
    """Judges the results of one call. Making it runs the operator in float64, which may raise.

    Args:
        operation: The operator's overload.
        call: Its arguments, on the CPU.
        dtype: The narrowest dtype among its inputs and results.
        reduced_precision: The name of a mode such as TF32 that lets it round its inputs.
        device: The name of the device whose kernel it is.
    """

    def __init__(
        self, operation: Any, call: Call, dtype: torch.dtype, reduced_precision: str, device: str
    ) -> None:
        formulas = formulas_for(operation, device)
        usual = [] if any(not each.convention for each in formulas) else [None]
        self._formulas: list[Formula | None] = [*usual, *formulas]
        self._operation, self._call = operation, replay.with_dtype_defaults(operation, call)
        self._dtype, self._mode, self._tensors = dtype, reduced_precision, call.tensors()
        self._oracles: dict[object, Oracle] = {}
        self.exact = next(self._each_oracle())[0].exact

    def screen(self, name: str, got: Tensor) -> Check | None:
        """Return a pass if the result is plainly right."""
        exact, start = self.exact[name], self._start(name)
        # The zeros of an embedding's gradient would make its typical element seem tiny.
        scattered = scatters(self._operation) and start is None and got.shape == exact.shape
        if scattered and (touched := got.logical_or(exact)).any():
            got, exact = got[touched], exact[touched]
        return screen(name, got, exact, start)

    def judge(self, name: str, got: Tensor, left_out: Tensor | None) -> Check:
        """Return the verdict on a result, without the elements that are marked in `left_out`."""

        def pick(answers: Answers) -> Any:
            x = answers[name]
            return x if left_out is None else x.masked_fill(left_out, math.nan)

        oracle, formula = min(self._each_oracle(), key=lambda x: _distance(got, x[0].exact[name]))
        adds = scatters(self._operation)
        elements = sum(map(Tensor.numel, self.exact.values()))
        result = Result(
            name, got, pick, self._start(name), 1 + adds, may_cancel=adds, pooled=True,
            most_runs=max(_NOISY_ELEMENTS / max(elements, 1), 2),
        )  # fmt: skip
        check = oracle.judge(result)
        if formula and formula.warning and check.passed:
            return replace(check, remark=formula.warning)
        return self._with_warning(check, got)

    def _each_oracle(self) -> Iterator[tuple[Oracle, Formula | None]]:
        """Yield an oracle for each formula and way to hold the plain numbers, the usual first."""
        seen = set()
        dtypes = (compute_dtype(self._dtype), torch.float64, self._dtype)
        for formula, dtype in product(self._formulas, dtypes):
            inputs = map_leaves(partial(_held_in, dtype), self._call.inputs)
            key = formula, str([float(x) for x in leaves(inputs) if _is_a_number(x)])
            if key not in self._oracles:
                call = self._call.replacing(inputs)
                self._oracles[key] = _oracle(
                    self._operation, call, self._dtype, self._mode, formula
                )
            if key not in seen:
                seen.add(key)
                yield self._oracles[key], formula

    def _start(self, name: str) -> Tensor | None:
        """Return what an overwritten tensor held before, if most of that is still in it."""
        before, exact = self._tensors.get(name.removesuffix(replay.AFTER)), self.exact[name]
        if before is None or before.shape != exact.shape or not _is_inexact(before):
            return None
        blocks = in_blocks(exact.reshape(-1), before.reshape(-1))
        return before if math.hypot(*(l2(new - old) for new, old in blocks)) < l2(exact) else None

    def _with_warning(self, check: Check, got: Tensor) -> Check:
        if check.status == "ok" and got.dtype == torch.float32:
            terms = max(map(Tensor.numel, self._tensors.values()), default=0) / got.numel()
            why = f"a sum of {terms:,.0f} terms in float32 is off by {check.error:.1e}"
            why = f"{self._mode} is on, and rounds its inputs" if self._mode else why
            if (check.error or 0) > _NOTABLE_ERROR and (self._mode or terms > _LONG_SUM):
                return replace(check, remark=why)
        return check


def _oracle(
    operation: Any, call: Call, dtype: torch.dtype, mode: str, formula: Formula | None
) -> Oracle:
    in_float64 = partial(replay.in_float64, operation, formula=formula.compute if formula else None)
    tensors, reduced = call.tensors().values(), REDUCED.get(mode)

    def run(rounding: Rounding | None = None) -> Answers:
        of_inputs = rounding if rounding and (rounding.untie or not is_exact(operation)) else None
        wide = (_input(x, of_inputs, reduced) for x in tensors)
        return in_float64(call.with_tensors(wide), rounding)

    def as_written() -> AsWritten:
        answers: Answers = {}
        if reduced:  # A card may cut its inputs short, which is worse than rounding them.
            cut = (widened(cut_short(x, reduced)) for x in tensors)
            answers = in_float64(call.with_tensors(cut))
        elif _MAKES_WEIGHTS.match(operation.__name__):
            answers = {name: _with_rounded_weights(x, tensors, dtype) for name, x in exact.items()}
        indices = (name for name, x in exact.items() if not _is_inexact(x))
        return AsWritten(answers, dict.fromkeys(indices, dtype), widens=True)

    exact = run()
    return Oracle(exact, run, as_written)


def _input(x: Tensor, rounding: Rounding | None, reduced: torch.dtype | None) -> Tensor:
    wide = widened(x)
    if rounding and rounding.source in ("inputs", "both") and _is_inexact(x):
        values = torch.view_as_real(wide) if wide.is_complex() else wide
        moved = rounding.perturb(values.clone(), reduced or x.dtype.to_real())
        masked = masked_places(values)
        known = values == 0 if masked is None else masked | (values == 0)
        values.copy_(moved if rounding.untie else values.where(known, moved))
    return wide


def _with_rounded_weights(exact: Tensor, inputs: Iterable[Tensor], dtype: torch.dtype) -> Tensor:
    """A weighted mean rounds its weights, which it may find from coordinates in float32."""
    if not exact.is_floating_point():
        return exact
    tensors = [exact, *(x.double() for x in inputs if x.is_floating_point())]
    longest = max(max(x.shape[2:], default=1) for x in tensors)
    size = max(float(typical(x, None)) for x in tensors)
    return exact * (1 + unit_roundoff(dtype)) + longest * unit_roundoff(compute_dtype(dtype)) * size


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _distance(got: Tensor, exact: Tensor) -> float:
    if got.shape != exact.shape:
        return math.inf
    return finite_l2((exact - got).abs()) if _is_inexact(got) else int((got != exact).sum())


def _is_a_number(x: Any) -> bool:
    return isinstance(x, float) or (isinstance(x, Tensor) and x.is_floating_point() and not x.dim())


def _held_in(dtype: torch.dtype, x: Any) -> Any:
    if not _is_a_number(x):
        return x
    held = torch.tensor(float(x), dtype=torch.float64).to(dtype)
    if not held.isfinite():
        return x
    return held.to(x.dtype) if isinstance(x, Tensor) else held.item()
