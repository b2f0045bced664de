"""Krylov methods on an operator. On an accelerator neither reads a value back to the host.

A card pays for every launch, so the loops hold as few operations as they can.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradgauge_impl._precision import compute_dtype
from gradgauge_impl._torch_internals import untracked

Operator = Callable[[Tensor], Tensor]

LANCZOS_STEPS, SQUARINGS = 10, 16
# Of a matrix of trace 1. More in a row could take its largest entry out of float32's range.
_SQUARINGS_IN_A_ROW = 4


class System(NamedTuple):
    """A Gram matrix of `rows` vectors, plus damping."""

    apply: Operator
    rows: int
    # Only without damping, when the matrix may be singular.
    diagonal: Tensor | None = None


def default_rtol(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def gram_diagonal(matrix: Tensor, scale: float) -> Tensor:
    lengths: Tensor = vector_norm(matrix, dim=0, dtype=compute_dtype(matrix.dtype))
    return lengths.square_().mul_(scale)


def seeded_probe(size: int) -> Tensor:
    """Any fixed vector could be orthogonal to structured data. A seeded random one is not."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")


def solve(
    system: System,
    b: Tensor,
    x0: Tensor | None,
    steps: int,
    rtol: float,
    from_zero: Callable[..., Tensor] | None = None,
) -> Tensor:
    """Conjugate gradient, with the residuals kept orthogonal."""
    from_zero = from_zero or partial(_solve_from_zero, system)
    x, eigenvalues = x0, min(len(b), system.rows + 1)
    # In exact arithmetic a step for each eigenvalue finishes. More refine it, from a fresh start.
    for taken in range(0, steps if len(b) else 0, max(eigenvalues, 1)):
        residual = b if x is None else b - system.apply(x)
        with untracked(residual):
            correction = from_zero(residual, min(eigenvalues, steps - taken), rtol, b)
        x = correction if x is None else x + correction
    if x is None:
        return torch.zeros_like(b)
    return x.clone() if x is x0 else x


def _solve_from_zero(system: System, rhs: Tensor, steps: int, rtol: float, b: Tensor) -> Tensor:
    """Each direction is the textbook's over |residual|^2, which makes x = sum(d / (d . A d)).

    A card takes every step. Those that come after the stop are left out of the sum.
    """
    info = torch.finfo(rhs.dtype)
    # The residual falls from 1 / sqrt(eps) to sqrt(eps), so that no square leaves the range.
    scale = vector_norm(rhs, math.inf).mul_(info.eps**0.5).clamp_min_(info.tiny)
    length = vector_norm(residual := rhs / scale)
    if b is rhs:
        enough = length * max(rtol, info.eps**2)
    else:
        enough = vector_norm(b * rtol / scale).maximum(length * info.eps**2)
    host_limit = enough.item() if rhs.is_cpu else None
    basis = rhs.new_zeros(steps, len(rhs))
    transposed = basis.t()
    taken: list[tuple[Tensor, Tensor, Tensor]] = []
    for step, unit in enumerate(basis.unbind()):
        if host_limit is not None and length.item() <= host_limit:
            break
        torch.div(residual, length, out=unit)
        direction = taken[-1][0].addcdiv(unit, length) if taken else unit / length
        image = system.apply(direction)
        taken.append((direction, curvature := direction.dot(image), length))
        if step + 1 < steps:
            residual.addcdiv_(image, curvature, value=-1)
            # Without this, rounding would part the iterates from the exact ones.
            residual.addmv_(transposed, basis.mv(residual), alpha=-1)
            length = vector_norm(residual)
    if not taken:
        return torch.zeros_like(rhs)

    directions, curvatures, lengths = map(torch.stack, zip(*taken, strict=True))
    converged = lengths <= enough
    if system.diagonal is None:
        idle = (converged | (curvatures <= 0)).cumsum(0) > 0
        x = directions.t().div_(curvatures).masked_fill_(idle, 0).sum(1)
    else:
        x = _least_squares(system.diagonal, system.rows, directions, curvatures, converged)
    return x.mul_(scale)


def _least_squares(
    diagonal: Tensor, rows: int, directions: Tensor, curvatures: Tensor, converged: Tensor
) -> Tensor:
    """The sum of the steps up to a breakdown, without the part of b that no x can reach.

    A direction without curvature lies along that part. Taking it out of b and of the earlier
    directions leaves the shortest x with the least residual.
    """
    info = torch.finfo(directions.dtype)
    # Each column has its own scale, so that a small one does not pass for a missing one.
    usual = directions.square() @ diagonal.where(diagonal > 0, diagonal.amax())
    flat = curvatures <= info.eps * usual
    flat[rows:] = True
    stops = (converged | flat).cumsum(0)
    null = directions.where((flat & ~converged & (stops == 1))[:, None], 0).sum(0)
    length = vector_norm(null).clamp_min(info.tiny)
    along = directions @ (null := null / length)
    weights = (1 - along / length) / curvatures
    steps: Tensor = directions.addr(along, null, alpha=-1) * weights[:, None]
    return steps.masked_fill_((stops > 0)[:, None], 0).sum(0)


def top_eigenvector(apply: Operator, start: Tensor, steps: int) -> Tensor:
    """Lanczos iteration on a positive semidefinite operator. It and `start` have norms near 1."""
    basis, images = start.new_zeros(2, steps, len(start))
    transposed, eps, vector = basis.t(), torch.finfo(start.dtype).eps, start
    for unit, image in zip(basis, images, strict=True):
        for _ in range(0 if vector is start else 2):
            vector.addmv_(transposed, basis.mv(vector), alpha=-1)
        # Once the Krylov space is exhausted only rounding is left, and that stays short.
        torch.div(vector, vector_norm(vector).clamp_min_(eps), out=unit)
        image.copy_(vector := apply(unit))
    top: Tensor = _top_of_small(images.mm(transposed)) @ basis
    return top


def unit_and_length(vector: Tensor) -> tuple[Tensor, Tensor]:
    """With no square that could leave the range. The length is safe to divide by."""
    largest = _largest(vector)
    length = vector_norm(vector := vector / largest).clamp_min_(1)
    return vector.div_(length), length.mul_(largest)


def _top_of_small(matrix: Tensor) -> Tensor:
    # By repeated squaring, because torch-npu has no eigh.
    for _ in range(SQUARINGS // _SQUARINGS_IN_A_ROW):
        matrix = matrix / matrix.diagonal().sum().clamp_min_(torch.finfo(matrix.dtype).tiny)
        for _ in range(_SQUARINGS_IN_A_ROW):
            matrix = matrix.mm(matrix)
    top = matrix.index_select(0, matrix.diagonal().argmax().unsqueeze(0)).squeeze(0)
    return top / _largest(top)


def _largest(tensor: Tensor) -> Tensor:
    """The largest magnitude, made safe to divide by."""
    largest: Tensor = vector_norm(tensor, math.inf)
    return largest.clamp_min_(torch.finfo(tensor.dtype).tiny)
