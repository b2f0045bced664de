"""Whether two versions of a variant compute the same, apart from rounding and chance.

Both versions run in float64 on the same inputs. Another order of the same arithmetic then changes
almost nothing, whereas another formula changes as much as it does in any dtype. The base takes the
part of the oracle, and the judge holds the head's results to the base's noise in float32, since a
constant or a kernel may still have only that precision. A loss of precision does not show in
float64. The gate finds that in each version's own error.

An optimizer is judged on its update. Rounding a weight to float32 can cost more than a whole step,
but neither run does that, so it must not excuse a wrong step. The judge therefore lets noise take
half of an update's digits, and more only where float64's own rounding does. A kernel outside torch
may round the weights to float32 all the same. That shows in the weights, and is allowed for.

Three cases are judged by the norm of the difference alone:

- The user has set a threshold.
- One version refuses float64. Both sides' rounding errors are then part of the difference.
- The base draws random numbers, and the head may draw other ones.
"""

import hashlib
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from gradgauge.core.tensors import finite_l2, identical, raw_bytes
from gradgauge.declarations.routine import OptimizerRoutine, Routine
from gradgauge.declarations.variant import Variant
from gradgauge.numerics import policy
from gradgauge.numerics.arithmetic import Jitter, in_float64, uncompiled
from gradgauge.numerics.checks import WORST, Check, worst
from gradgauge.numerics.formats import last_place, precision, unit_roundoff
from gradgauge.numerics.judge import judge
from gradgauge.numerics.noise import Noise
from gradgauge.numerics.noisy import Rounding
from gradgauge.numerics.oracle import Answers, AsWritten, Oracle, Result
from gradgauge.subjects.driver import Driver, Outputs
from gradgauge.subjects.optimizer.stepping import step_count

_OTHER_SEEDS = 4
# Each changed case pays for its noisy runs. The later stages look for jumps and rare errors.
_FIRST_STAGES, _STAGES_WITH_JUMPS = 2, 3


def digest(outputs: Outputs) -> str:
    """Return a short hash of the outputs' bits. Versions that share it need no comparison."""
    hasher = hashlib.sha256()
    for name, tensors in outputs.items():
        for tensor in tensors:
            hasher.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
            hasher.update(raw_bytes(tensor.to_dense()) if tensor.numel() else b"")
    return hasher.hexdigest()[:16]


@dataclass(frozen=True)
class Computed:
    """All that one version computes in one case.

    Args:
        values: For each quantity, one tensor of float64 or of integers. A quantity that has several
            tensors, such as an update, has them flattened and joined.
        shapes: For each quantity, the shapes of its tensors.
        exact: Whether the version ran in float64.
    """

    values: dict[str, Tensor]
    shapes: dict[str, list[tuple[int, ...]]]
    exact: bool

    @classmethod
    def of(cls, outputs: Outputs, exact: bool) -> "Computed":
        parts = {name: list(map(_plain, tensors)) for name, tensors in outputs.items() if tensors}
        shapes = {name: [tuple(x.shape) for x in tensors] for name, tensors in parts.items()}
        return cls({name: _joined(tensors) for name, tensors in parts.items()}, shapes, exact)


def compute(driver: Driver[Routine], variant: Variant, exact: bool = True) -> Computed:
    """Run the variant in float64 if `exact` is set and it can, and else in the tested dtype."""
    if exact:
        with suppress(Exception), in_float64():
            return Computed.of(driver.outputs(variant, exact=True), True)
    return Computed.of(driver.outputs(variant), False)


class Base:
    """The older version of a variant, to which a newer one's results are held.

    Args:
        driver: Has the inputs that the newer version had.
        variant: The older version.
        exact: Whether the newer version ran in float64.
        threshold: The share of its norm by which the user lets a result change, if any.
        own_errors: The share that both versions' rounding explains in the tested dtype.
    """

    def __init__(
        self,
        driver: Driver[Routine],
        variant: Variant,
        exact: bool,
        threshold: float | None = None,
        own_errors: float = 0.0,
    ) -> None:
        self.driver, self.variant, self.threshold = driver, variant, threshold
        self.computed = compute(driver, variant, exact)
        dtype, self._tolerance = torch.float32, threshold
        if not self.computed.exact:
            dtype = driver.dtype
            roundings = 2 * policy.NORM_LIMIT * unit_roundoff(dtype)
            self._tolerance = max(threshold or policy.UNMEASURED_CHANGE, own_errors, roundings)
        precisions = AsWritten({}, dict.fromkeys(self.computed.values, dtype))
        self._oracle = Oracle(self.computed.values, self._noisy, lambda: precisions, True)

    def difference(self, head: Computed) -> Check:
        """Return the check of the first result that has changed, or else the closest call."""
        checks = []
        for name, shapes in self.computed.shapes.items():
            if (now := head.shapes.get(name)) != shapes:
                found = now and f"has the shape {_listed(now)}, was {_listed(shapes)}"
                return Check(name, WORST, found or "is missing", cause="shape")
            checks.append(check := self._judge(name, head.values[name]))
            if not check.passed:
                return replace(check, detail=self._worst_element(check, head.values[name]))
        return worst(checks) if checks else Check.unchecked("value", "it returns no number")

    def _judge(self, name: str, new: Tensor) -> Check:
        old = self.computed.values[name]
        is_update = isinstance(self.driver.routine, OptimizerRoutine)
        if is_update and (slack := self._hidden_roundings(old, new)) is not None:
            new = new - (new - old).nan_to_num(0, 0, 0).clamp(-slack, slack)
        start = torch.zeros_like(old)  # With a start, the judge tests the gain in any dtype.
        if (check := judge(name, new, old, Noise(torch.float32), start=start)).passed:
            return check
        if self._chance_explains(name, new):
            return Check.unchecked(name, "another seed changes the base's results as much")
        result = Result(
            name,
            new,
            start=start,
            may_cancel=not (is_update and self.computed.exact),
            # The judge takes a tolerance to be for float32, and would narrow it for float64.
            tolerance=self._tolerance and self._tolerance / precision(torch.float64),
        )
        check = replace(self._oracle, stages=_FIRST_STAGES).judge(result)
        if check.passed or (check.cause == "gain" and new.numel() > 1):
            return check
        return replace(self._oracle, stages=_STAGES_WITH_JUMPS).judge(result)

    def _hidden_roundings(self, *updates: Tensor) -> Tensor | None:
        """Return how far rounding can move each weight, if a version still has them in float32."""
        first = _joined([_plain(x) for x in self.driver.call.inputs["weights"]])
        for update in updates:
            if update.shape == first.shape and update.nan_to_num(0, 0, 0).any():
                last = first + update
                if not self.computed.exact or identical(last.float().double(), last):
                    largest = first.abs().maximum(last.abs()).nan_to_num_(0, 0, 0)
                    return step_count(self.driver.call) * last_place(largest, torch.float32)
        return None

    def _noisy(self, rounding: Rounding) -> Answers:
        exact = self.computed.exact
        if exact and rounding.source == "inputs":
            # Both versions have the same inputs. What neither can avoid is float64's rounding.
            rounding = Rounding(torch.float64, "operations", rounding.seed)
        with uncompiled(), in_float64((), rounding) if exact else Jitter(rounding):
            outputs = self.driver.outputs(self.variant, exact=exact)
        return Computed.of(outputs, exact).values

    def _chance_explains(self, name: str, new: Tensor) -> bool:
        old = self.computed.values[name]
        if (old.isfinite() & ~new.isfinite()).any():
            return False
        others = (run[name] for run in self._with_other_seeds if name in run)
        moved = [finite_l2(x.double() - old) for x in others if x.shape == old.shape]
        return 0 < finite_l2(new.double() - old) <= policy.TIMES_ANOTHER_SEED * max([0, *moved])

    @cached_property
    def _with_other_seeds(self) -> list[Answers]:
        exact, runs = self.computed.exact, list[Answers]()
        with suppress(Exception), in_float64() if exact else uncompiled():
            for chance in range(1, _OTHER_SEEDS + 1):
                outputs = self.driver.outputs(self.variant, exact=exact, chance=chance)
                runs.append(Computed.of(outputs, exact).values)
                if identical(runs, [self.computed.values]):  # It draws no random numbers.
                    return []
        return runs

    def _worst_element(self, check: Check, new: Tensor) -> str:
        old, shapes = self.computed.values[check.quantity], self.computed.shapes[check.quantity]
        distance = (new.double() - old).abs().nan_to_num(math.inf)
        distance.masked_fill_(old.isnan() | (new == old), 0)
        index = tuple(check.place) if check.place else _unravel(int(distance.argmax()), old.shape)
        place = str(list(index) or "")
        if len(shapes) > 1:
            which, rest = 0, index[0]
            while rest >= (size := math.prod(shapes[which])):
                which, rest = which + 1, rest - size
            place = f"[{which}]{list(_unravel(rest, shapes[which])) or ''}"
        return f"{place} is {new[index].item():.9g}, was {old[index].item():.9g}".lstrip()


def _plain(tensor: Tensor) -> Tensor:
    x = tensor.detach().to_dense()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.double() if x.is_floating_point() else x.long()


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat([x.flatten() for x in tensors])


def _unravel(index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def _listed(shapes: list[tuple[int, ...]]) -> str:
    return ", ".join(map(str, shapes))
