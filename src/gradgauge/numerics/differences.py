"""Checking that a backward pass is the derivative of its forward pass.

Both passes run in float64 on the CPU if they can, so that only the formula is judged. The
derivative comes from central differences along a few directions, since a forward pass may be opaque
to autograd. The judge then holds the slopes that the backward pass claims to those of the forward
pass. Their noise is what changes when the step is doubled, which also shows a kink or a jump.

In a half type, the slope along a random direction is lost in the rounding. There every direction
follows the signs of the claimed gradient over a random half of the elements, so that its terms add.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gradgauge.core.tensors import finite_l2, l2, magnitudes, masked_places, signed_noise
from gradgauge.numerics import policy
from gradgauge.numerics.checks import Check
from gradgauge.numerics.formats import is_narrow, typical_rounding
from gradgauge.numerics.judge import judge, norm_limit
from gradgauge.numerics.noise import Noise

Point = dict[str, Tensor]  # Tensors by their names.
# Takes the differentiated inputs, and gives the results. With upstream gradients it also gives the
# gradients.
Run = Callable[[Point, Point | None], tuple[Point, Point]]
_FIRST_DIRECTIONS, _ALL_DIRECTIONS = 2, 5
_REMEDY = "If it is inexact on purpose, as a straight-through estimator is, list it as known"


class _Probe(NamedTuple):
    """Where the forward pass is evaluated. The distances are shares of each element's size."""

    dtype: torch.dtype  # The precision of the forward pass.
    jitter: float  # It moves the inputs off kinks and ties, where any subgradient is right.
    step: float  # It is far smaller, so that it seldom crosses one.


_IN_FLOAT64 = _Probe(torch.float64, 2.0**-12, 2.0**-28)
# This is for a forward pass that leaves torch, and computes in float32 there.
_IN_FLOAT32 = _Probe(torch.float32, 2.0**-5, 2.0**-9)
# These are for a kernel that runs only in its own dtype.
_PROBES = {
    probe.dtype: probe
    for probe in (
        _IN_FLOAT64, _IN_FLOAT32,
        _Probe(torch.float16, 2.0**-4, 2.0**-5), _Probe(torch.bfloat16, 2.0**-3, 2.0**-4),
    )
}  # fmt: skip


class Differences:
    """Holds the gradients that `run` gives near the inputs `given` to its own differences.

    `dtype` is the one that `run` computes in.
    """

    def __init__(
        self, run: Run, given: Point, upstream: Point, seed: int, dtype: torch.dtype = torch.float64
    ) -> None:
        self._run, self._given, self._first_upstream, self._seed = run, given, upstream, seed
        self._dtype = dtype

    def checks(self) -> list[Check]:
        """Return a check for the gradient of each input."""
        checks = self._checks(_PROBES[self._dtype])
        doubtful = self._dtype == torch.float64 and not all(c.status == "ok" for c in checks)
        return self._checks(_IN_FLOAT32) if doubtful and self._rounds_to_float32 else checks

    def _checks(self, probe: _Probe) -> list[Check]:
        self._generator, given = torch.Generator().manual_seed(self._seed), self._given
        # An even upstream gradient, as from a sum, would hide a backward pass that mixes it up.
        self._upstream = {n: x * self._noise(x).abs() for n, x in self._first_upstream.items()}
        sizes = {path: _sizes(x) for path, x in given.items()}
        # The inputs move towards zero, and from zero upwards, to stay in the usual domains.
        point = {
            path: x + probe.jitter * sizes[path] * self._noise(x).abs() * (1 - 2 * (x > 0))
            for path, x in given.items()
        }
        values, gradients = self._run(point, self._upstream)
        self._rounds_to_float32 = any(map(_has_just_float32_digits, values.values()))
        terms = (finite_l2(x * self._upstream[name]) for name, x in values.items())
        rounding = policy.WIDE_OPERATION_ROUNDINGS * typical_rounding(probe.dtype)
        rounding *= math.hypot(*terms) / probe.step
        return [
            self._check_one(point, path, gradients[path], sizes[path], probe, rounding)
            for path in point
            if point[path].numel()
        ]

    def _check_one(
        self, point: Point, path: str, gradient: Tensor, size: Tensor, probe: _Probe, least: float
    ) -> Check:
        gradient, wide = gradient.masked_fill(size == 0, 0), probe.dtype == torch.float64
        share = policy.DERIVATIVE_SHARE if wide else policy.DERIVATIVE_SHARE_IN_FLOAT32
        if is_narrow(probe.dtype):
            share = max(
                share, policy.DERIVATIVE_ROUNDINGS_IF_NARROW * typical_rounding(probe.dtype)
            )
            least /= math.sqrt(size.numel())  # As the directions' weights are.
        directions, claims, slopes = list[tuple[Tensor, float]](), list[float](), list[float]()

        def judged(noise: Noise) -> Check:
            got, exact = torch.tensor([claims, slopes], dtype=torch.float64)
            usual = max(finite_l2(exact) / math.sqrt(len(exact)), finite_l2(gradient * size))
            noise = replace(noise, least=max(least, share * usual / norm_limit(len(exact))))
            return replace(judge(f"gradient of {path}", got, exact, noise), msprobe=None)

        for direction, weight in self._directions(gradient, size):
            directions.append((direction, weight))
            claims.append(weight * float((gradient * direction).sum()))
            slopes.append(weight * self._slope(point, path, direction, probe.step))
            if len(slopes) == _FIRST_DIRECTIONS and (
                (check := judged(Noise(torch.float64))).status == "ok"
            ):
                return check
        doubled = [weight * self._slope(point, path, d, 2 * probe.step) for d, weight in directions]
        moved = torch.tensor([doubled, slopes], dtype=torch.float64).diff(dim=0)[0]
        moved = moved.abs_().nan_to_num_(0, 0, 0)
        # A jump in one direction must not excuse the others. Doubling the step halves its slope.
        check = judged(Noise(torch.float64, [[moved.median().expand_as(moved)]], jumps=2 * moved))
        if check.passed:
            return check
        worst = check.place[0] if check.place else 0
        detail = (
            f"along one direction the backward pass gives a slope of {claims[worst]:.6g}, and the "
            f"forward pass has {slopes[worst]:.6g}"
        )
        check = replace(check, detail=detail, remark=_REMEDY, place=None)
        # Any other diagnosis would take the directions for elements.
        return check if check.cause == "gain" else replace(check, cause=None, diagnosis=None)

    def _directions(self, gradient: Tensor, size: Tensor) -> Iterator[tuple[Tensor, float]]:
        """Yield each with a weight that makes their slopes alike. The first shows a gain best."""
        signs = gradient.nan_to_num(0).sign()
        yield size * (_symmetric(signs) if _is_symmetric(size) else signs), size.numel() ** -0.5
        for _ in range(_ALL_DIRECTIONS - 1):
            if is_narrow(self._dtype):
                yield size * signs * (self._noise(size) > 0), 2 * size.numel() ** -0.5
            else:
                yield size * self._noise(size), 1.0

    def _slope(self, point: Point, path: str, direction: Tensor, step: float) -> float:
        up, down = (
            self._run(point | {path: point[path] + shift * direction}, None)[0]
            for shift in (step, -step)
        )
        changes = ((x - down[name]).masked_fill_(x == down[name], 0) for name, x in up.items())
        weights = (self._upstream[name] for name in up)
        return sum(float((x * w).sum()) for x, w in zip(changes, weights, strict=True)) / (2 * step)

    def _noise(self, like: Tensor) -> Tensor:
        """A backward pass for symmetric matrices need only be right among them."""
        noise = signed_noise(like.shape, self._generator)
        return _symmetric(noise) if _is_symmetric(like) else noise


def _has_just_float32_digits(x: Tensor) -> bool:
    """A quantiser's results have fewer digits, and must not get the wider step."""
    last_bits = x[x != 0].float().view(torch.int32) & 0b1111
    return x.equal(x.float().double()) and bool(last_bits.bool().double().mean() > 0.5)


def _sizes(x: Tensor) -> Tensor:
    masked = masked_places(x)
    return magnitudes(x) if masked is None else magnitudes(x).masked_fill_(masked, 0)


def _is_symmetric(x: Tensor) -> bool:
    if x.dim() < 2 or x.shape[-1] != x.shape[-2] or not x.numel():
        return False
    limit = norm_limit(1) * Noise(torch.float32).share() * l2(x.double())
    return bool(x.min() < x.max()) and l2((x - x.mT).double()) <= limit


def _symmetric(x: Tensor) -> Tensor:
    return x.triu() + x.triu(1).mT
