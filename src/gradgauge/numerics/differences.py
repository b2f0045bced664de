"""Checking that a backward pass is the derivative of its forward pass.

Both passes run in float64 on the CPU, so that only the formula is judged. The derivative comes from
central differences along a few directions, since a forward pass may be opaque to autograd.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gradgauge.core.tensors import l2, magnitudes, masked_places, signed_noise
from gradgauge.numerics import policy
from gradgauge.numerics.bounds import by_norm
from gradgauge.numerics.checks import Check
from gradgauge.numerics.comparison import Piece, compare

Point = dict[str, Tensor]  # Tensors by their names.
# Takes the differentiated inputs, and gives the results. With upstream gradients it also gives the
# gradients.
Run = Callable[[Point, Point | None], tuple[Point, Point]]
_FIRST_DIRECTIONS, _ALL_DIRECTIONS = 2, 5
_REMEDY = "If it is inexact on purpose, as a straight-through estimator is, list it as known"


class _Scales(NamedTuple):
    """Each is a share of an element's size."""

    jitter: float  # It moves the inputs off kinks and ties, where any subgradient is right.
    step: float
    tolerance: float
    roundoff: float


_IN_FLOAT64 = _Scales(2.0**-12, 2.0**-28, policy.DERIVATIVE_SHARE, 2.0**-53)
# For a forward pass that leaves torch, and computes in float32 there.
_IN_FLOAT32 = _Scales(2.0**-5, 2.0**-9, policy.DERIVATIVE_SHARE_IN_FLOAT32, 2.0**-24)


class Differences:
    """Holds the gradients that `run` gives near the inputs `given` to its own differences."""

    def __init__(self, run: Run, given: Point, upstream: Point, seed: int) -> None:
        self._run, self._given, self._first_upstream, self._seed = run, given, upstream, seed

    def checks(self) -> list[Check]:
        """Return a check for the gradient of each input."""
        checks = self._checks(_IN_FLOAT64)
        if not all(check.status == "ok" for check in checks) and self._rounds_to_float32:
            return self._checks(_IN_FLOAT32)
        return checks

    def _checks(self, scales: _Scales) -> list[Check]:
        self._generator, given = torch.Generator().manual_seed(self._seed), self._given
        # Uneven, since the gradient of a sum hides a backward pass that ignores or mixes it.
        self._upstream = {n: x * self._noise(x).abs() for n, x in self._first_upstream.items()}
        sizes = {path: _sizes(x) for path, x in given.items()}
        # Towards zero, and from zero upwards, so as to stay in the usual domains.
        point = {
            path: x + scales.jitter * sizes[path] * self._noise(x).abs() * (1 - 2 * (x > 0))
            for path, x in given.items()
        }
        values, gradients = self._run(point, self._upstream)
        self._rounds_to_float32 = any(map(_has_just_float32_digits, values.values()))
        size = math.hypot(
            *(l2((x * self._upstream[n]).nan_to_num(0, 0, 0)) for n, x in values.items())
        )
        noise = 8 * scales.roundoff * size / scales.step
        return [
            self._check_one(point, path, gradients[path], sizes[path], scales, noise)
            for path in point
            if point[path].numel()
        ]

    def _check_one(
        self, point: Point, path: str, gradient: Tensor, size: Tensor, scales: _Scales, noise: float
    ) -> Check:
        quantity = f"gradient of {path}"
        claims, slopes, doubts = list[float](), list[float](), list[float]()
        gradient = gradient.masked_fill(size == 0, 0)

        def judge(slack: Tensor) -> Check:
            got, want = (torch.tensor(each, dtype=torch.float64) for each in (claims, slopes))
            scale = max(l2(want), l2(gradient * size) * math.sqrt(len(slopes)))
            limit = by_norm(scales.tolerance, scale, "the gradient's size")
            return compare(quantity, [Piece("", got, want, slack + noise)], [limit], scale)

        directions = []
        for direction, weight in self._directions(gradient, size):
            directions.append((direction, weight))
            claims.append(weight * float((gradient * direction).sum()))
            slopes.append(weight * self._slope(point, path, direction, scales.step))
            if (
                len(slopes) == _FIRST_DIRECTIONS
                and (check := judge(torch.zeros(()))).status == "ok"
            ):
                return replace(check, msprobe=None)
        # A jump, a kink or noise shows as a slope that depends on the step.
        for (direction, weight), slope in zip(directions, slopes, strict=True):
            doubts.append(
                abs(weight * self._slope(point, path, direction, 2 * scales.step) - slope)
            )
        doubt = torch.tensor(doubts, dtype=torch.float64)
        check = replace(judge(4 * doubt.clamp_min(doubt.nanmedian())), msprobe=None)
        if check.passed:
            return check
        worst = max(range(len(slopes)), key=lambda n: abs(claims[n] - slopes[n]) - 4 * doubts[n])
        detail = (
            f"along one direction the backward pass gives a slope of {claims[worst]:.6g}, and the "
            f"forward pass has {slopes[worst]:.6g}"
        )
        return replace(check, detail=detail, remark=_REMEDY)

    def _directions(self, gradient: Tensor, size: Tensor) -> Iterator[tuple[Tensor, float]]:
        """Each with a weight that makes their slopes alike. The first shows a wrong scale best."""
        signs = gradient.nan_to_num(0).sign()
        yield size * (_symmetric(signs) if _is_symmetric(size) else signs), size.numel() ** -0.5
        for _ in range(_ALL_DIRECTIONS - 1):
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
    """A quantiser's results have fewer."""
    last_bits = x[x != 0].float().view(torch.int32) & 0b1111
    return x.equal(x.float().double()) and bool(last_bits.bool().double().mean() > 0.5)


def _sizes(x: Tensor) -> Tensor:
    masked = masked_places(x)
    return magnitudes(x) if masked is None else magnitudes(x).masked_fill_(masked, 0)


def _is_symmetric(x: Tensor) -> bool:
    if x.dim() < 2 or x.shape[-1] != x.shape[-2] or not x.numel():
        return False
    return bool(x.min() < x.max()) and l2((x - x.mT).double()) <= 1e-5 * l2(x.double())


def _symmetric(x: Tensor) -> Tensor:
    return x.triu() + x.triu(1).mT
