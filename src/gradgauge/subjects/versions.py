"""Whether two versions of a variant compute the same, apart from rounding and chance."""

import hashlib
import math
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from gradgauge.core.tensors import finite_l2, raw_bytes
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.variant import Variant
from gradgauge.numerics.arithmetic import uncompiled
from gradgauge.numerics.bounds import by_norm
from gradgauge.numerics.chance import Noise
from gradgauge.numerics.checks import WORST, Check, Limit, worst
from gradgauge.numerics.comparison import Piece, compare
from gradgauge.numerics.formats import unit_roundoff
from gradgauge.subjects.driver import Driver, Outputs

_TIMES, _ROUNDINGS, _NOISY_RUNS = 4, 4, 4
# No further noisy run could explain a difference that is this many times the limit and this large.
_HOPELESS, _MANY_FLIPS = 100, 0.25
_ORIGIN = f"{_TIMES} times what rounding and chance do to the base"
_NO_SLACK = torch.zeros((), dtype=torch.float64)


def digest(outputs: Outputs) -> str:
    hasher = hashlib.sha256()
    for name, tensors in outputs.items():
        for tensor in tensors:
            hasher.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
            hasher.update(raw_bytes(tensor.to_dense()) if tensor.numel() else b"")
    return hasher.hexdigest()[:16]


def best_outputs(driver: Driver[Routine], variant: Variant, exact: bool) -> tuple[Outputs, bool]:
    """In float64 if it can, where a changed formula stands out from a changed rounding."""
    if exact:
        with suppress(Exception), uncompiled():
            return driver.outputs(variant, exact=True), True
    return driver.outputs(variant), False


def difference(
    driver: Driver[Routine],
    variant: Variant,
    theirs: Outputs,
    exact: bool,
    share: float,
    rounding_error: float,
) -> Check:
    """Holds the other version's outputs to this one's. The check fails if they have changed.

    `share` of each quantity's norm is allowed. Without float64, so is `rounding_error`.
    """
    mine, exact = best_outputs(driver, variant, exact)
    if lost := [name for name in mine if _shapes(mine[name]) != _shapes(theirs.get(name, []))]:
        now = _shapes(theirs.get(lost[0], []))
        found = f"has the shape {now}, was {_shapes(mine[lost[0]])}" if now else "is missing"
        return Check(lost[0], WORST, found)
    if not exact:
        share = max(share, rounding_error, _ROUNDINGS * unit_roundoff(driver.dtype))
    moved, runs = dict.fromkeys(mine, 0.0), 0
    while True:
        checks = [_grade(name, theirs[name], mine[name], share, moved[name]) for name in mine]
        check = worst(checks) if checks else Check.unchecked("value", "it returns no number")
        hopeless = check.bound_used > _HOPELESS and (check.error or 0) > _MANY_FLIPS
        if check.passed or runs == _NOISY_RUNS or (runs and hopeless):
            return replace(check, detail=check.detail.replace("should be", "was"))
        runs += 1
        noise = Noise((-1) ** runs * unit_roundoff(torch.float32), (runs - 1) // 2)
        with suppress(Exception), uncompiled():  # A run that breaks excuses nothing.
            with noise:
                noisy = driver.outputs(variant, exact=exact, chance=runs)
            moved = {name: max(moved[name], _distance(noisy[name], mine[name])) for name in mine}


def _grade(name: str, got: list[Tensor], want: list[Tensor], share: float, moved: float) -> Check:
    pieces = [
        Piece(f"[{index}]" * (len(want) > 1), _real(new), _real(old), _NO_SLACK)
        for index, (new, old) in enumerate(zip(got, want, strict=True))
    ]
    size = math.hypot(*(finite_l2(piece.want) for piece in pieces))
    share *= any(old.is_floating_point() or old.is_complex() for old in want)
    limits = [
        by_norm(share, size, "the base's L2 norm"),
        Limit("sensitivity", _TIMES * moved, _ORIGIN),
    ]
    check = compare(name, pieces, limits, size)
    # Where noise alone makes it NaN, as in a run that diverges, it says nothing.
    return Check.unchecked(name, "rounding alone breaks it") if math.isinf(moved) else check


def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    if _shapes(first) != _shapes(second):
        return math.inf
    pairs = [(_real(a), _real(b)) for a, b in zip(first, second, strict=True)]
    if any((b.isfinite() & ~a.isfinite()).any() for a, b in pairs):
        return math.inf
    return math.hypot(*(finite_l2(a - b) for a, b in pairs))


def _real(tensor: Tensor) -> Tensor:
    dense = tensor.to_dense()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).double()


def _shapes(tensors: list[Tensor]) -> str:
    return ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
