"""What else a result may be off by, where no one has declared a bound that suits the function.

These cost further runs of the oracle, so they are asked for only after a result misses its bound.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgauge.core.call import Call
from gradgauge.core.tensors import all_finite, finite_l2, magnitudes, signed_noise
from gradgauge.numerics.bounds import HALF_DTYPES, Bound, by_norm, compute_dtype, unit_roundoff
from gradgauge.numerics.checks import PLAINLY_WRONG, Limit

Quantities = dict[str, Any]  # Results and derivatives, by the names of their checks.
# A right kernel is exact for inputs that are this many roundings off. In a half type it is 1.
_ROUNDINGS = 4
# Where a result has few elements, its error and its sensitivity are both a matter of luck.
_FEW_ELEMENTS, _TIMES_THE_SENSITIVITY, _TIMES_IF_FEW = 16, 2, 8
_GRADIENT_ROUNDINGS = 16
# Noise beyond this many roundings of a result shows that its terms cancel.
_CANCELLING_ROUNDINGS, _TIMES_THE_NOISE = 8, 16
_NO_DIGITS = 1 / 16
# A smooth function moves this many times as far if its inputs do.
_FURTHER = 8
_ALMOST_INFINITE = 1e100


class Trusted(NamedTuple):
    """What the trusted code does in the tested dtype."""

    answers: Quantities
    precisions: dict[str, torch.dtype]  # The coarsest rounding behind each answer.
    upcasts: bool = False


@dataclass
class Allowances:
    call: Call
    perturbed: Collection[str]  # The paths of the tensors to perturb.
    oracle: Callable[[Call, float], Quantities]  # It also takes the noise of each operation.
    ordinary: Callable[[], Call]  # Makes inputs like the user's own.
    trusted: Callable[[], Trusted]
    generated: bool
    oracle_is_subject: bool
    _nearby: dict[float, list[Quantities]] = field(default_factory=dict)
    _noisy: dict[float, Quantities] = field(default_factory=dict)

    def limits(self, quantity: str, got: Tensor, want: Tensor, bound: Bound) -> list[Limit]:
        answers, precisions, _ = self._trusted
        dtype, size = precisions.get(quantity, got.dtype), finite_l2(want)
        name = str(dtype).removeprefix("torch.")
        moved = self.sensitivity(lambda answers: answers.get(quantity), want, dtype)
        if moved.value >= PLAINLY_WRONG * size:  # Both it and the error are then a matter of luck.
            moved = self.sensitivity(
                lambda answers: answers.get(quantity), want, dtype, _TIMES_IF_FEW
            )
        limits = [moved, underflow(dtype, want.numel())]
        if dtype != got.dtype:
            origin = f"the right answer's L2 norm, since the trusted code rounds to {name}"
            limits.append(by_norm(bound.share(dtype) + unit_roundoff(dtype), size, origin))

        # Where terms cancel, a right result is rounding noise of the size that the terms have.
        off = _distance(answers.get(quantity), want)
        typical = self._typical(quantity) * math.sqrt(want.numel())
        usual = "this quantity's usual size, since its terms cancel"
        if size <= moved.value or off >= _NO_DIGITS * size or self.is_always_zero(quantity):
            limits.append(by_norm(2 * math.sqrt(unit_roundoff(dtype)), typical, usual))
        elif not quantity.startswith("value"):
            share = _GRADIENT_ROUNDINGS * unit_roundoff(compute_dtype(dtype))
            limits.append(by_norm(share, typical, usual))
        if self.generated and finite_l2(got - want) > max(limit.value for limit in limits):
            limits += self._rounding_noise(quantity, want, dtype, max(size, typical))
            if self._jumps(dtype):
                limits.append(Limit("sensitivity", math.inf, "none, since the function jumps here"))
        return limits

    def _rounding_noise(
        self, quantity: str, want: Tensor, dtype: torch.dtype, size: float
    ) -> list[Limit]:
        """Hard inputs can make the formula itself cancel, and the peer may just have been lucky."""
        # Autograd rounds each term of a gradient to the input's dtype before it adds them up.
        wide = self._trusted.upcasts and quantity.startswith("value")
        amount = unit_roundoff(compute_dtype(dtype) if wide else dtype)
        if amount not in self._noisy:
            self._noisy[amount] = self._attempt(self.call, amount)
        off = _distance(self._noisy[amount].get(quantity), want)
        if off <= _CANCELLING_ROUNDINGS * unit_roundoff(dtype) * finite_l2(want):
            return []
        limit = _TIMES_THE_NOISE * off
        if self.oracle_is_subject and quantity.startswith("value"):
            # Its own formula is what is being tested, so it must keep half of its digits.
            limit = min(limit, 2 * math.sqrt(unit_roundoff(dtype)) * size)
        return [Limit("sensitivity", limit, "what rounding each operation can do to the oracle")]

    def sensitivity(
        self, pick: Callable[[Quantities], Any], want: Tensor, dtype: torch.dtype, times: int = 1
    ) -> Limit:
        """It covers bad conditioning, and the free choice of a subgradient at a tie or a kink."""
        distances = [_distance(pick(answers), want) for answers in self.nearby(dtype)]
        factor = times * (_TIMES_IF_FEW if want.numel() < _FEW_ELEMENTS else _TIMES_THE_SENSITIVITY)
        origin = f"{factor} times what rounding the inputs does to the oracle"
        return Limit("sensitivity", factor * max(distances, default=0.0), origin)

    def nearby(self, dtype: torch.dtype) -> list[Quantities]:
        """The oracle's answers on inputs that are a few roundings off, on both sides."""
        amount = unit_roundoff(dtype) * (1 if dtype in HALF_DTYPES else _ROUNDINGS)
        if amount not in self._nearby:
            elements = sum(map(Tensor.numel, self.call.tensors().values()))
            seeds = range(3 if elements < 1 << 15 else 1)
            calls = (self._moved(sign * amount, seed) for seed in seeds for sign in (1, -1))
            self._nearby[amount] = list(map(self._attempt, calls))
        return self._nearby[amount]

    def untied(self, dtype: torch.dtype) -> list[Quantities]:
        """The same, and on inputs whose infinities differ too, since those tie with each other."""
        if all_finite(self.call.tensors()):
            return self.nearby(dtype)
        moved = self._moved(unit_roundoff(dtype), 0, infinity=_ALMOST_INFINITE)
        return [*self.nearby(dtype), self._attempt(moved)]

    def _jumps(self, dtype: torch.dtype) -> bool:
        """As a softmax of huge scores does where two nearly tie. Rounding then picks the side."""
        amount = _FURTHER * unit_roundoff(dtype)
        further = [self._attempt(self._moved(sign * amount, 0)) for sign in (1, -1)]
        for name, x in self._attempt(self.call).items():
            if name.startswith("value") and isinstance(x, Tensor) and x.is_floating_point():
                near, far = (
                    max(_distance(answers.get(name), x) for answers in runs)
                    for runs in (self.nearby(dtype)[:2], further)
                )
                if far >= max(2 * _FURTHER * near, _NO_DIGITS * finite_l2(x)) > 0 and x.any():
                    return True
        return False

    def is_always_zero(self, quantity: str) -> bool:
        """As the gradient of a bias is, if a normalisation follows it."""
        return self._sizes.get(quantity, 1) < 1e-10 * max(self._sizes.values(), default=0)

    def _typical(self, quantity: str) -> float:
        return (
            max(self._sizes.values())
            if self.is_always_zero(quantity)
            else self._sizes.get(quantity, 0.0)
        )

    @cached_property
    def _sizes(self) -> dict[str, float]:
        answers = self._attempt(self.ordinary()).items()
        floats = {name: x for name, x in answers if isinstance(x, Tensor) and x.is_floating_point()}
        return {name: finite_l2(x) / math.sqrt(x.numel() or 1) for name, x in floats.items()}

    @cached_property
    def _trusted(self) -> Trusted:
        return self.trusted()

    def _attempt(self, call: Call, noise: float = 0.0) -> Quantities:
        try:
            return self.oracle(call, noise)
        except Exception:  # The edge of its domain.
            return {}

    def _moved(self, amount: float, seed: int, infinity: float = math.inf) -> Call:
        generator, call = torch.Generator().manual_seed(seed), self.call.to("cpu", torch.float64)
        for path, tensor in call.tensors().items():
            if path in self.perturbed and (x := tensor.detach()).numel():
                size = magnitudes(x.clamp_(-infinity, infinity))
                x += amount * size * signed_noise(x.shape, generator)
        return call


def _distance(other: object, want: Tensor) -> float:
    if isinstance(other, Tensor) and other.shape == want.shape:
        return finite_l2(other - want)
    return 0.0


def underflow(dtype: torch.dtype, elements: int) -> Limit:
    """Kernels may flush subnormal numbers to zero, except in float16, whose range needs them."""
    info = torch.finfo(dtype)
    each = info.tiny * (info.eps if dtype == torch.float16 else 1)
    return by_norm(math.sqrt(elements), each, "the smallest number that the dtype holds well")
