"""Krylov methods on an operator. On an accelerator neither reads a value back to the host."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Operator = Callable[[Tensor], Tensor]

LANCZOS_STEPS = 10
_SQUARINGS = 16


def default_rtol(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def seeded_probe(size: int) -> Tensor:
    """Any fixed vector could be orthogonal to structured data. A seeded random one is not."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")


def solve(
    apply: Operator,
    b: Tensor,
    x0: Tensor | None,
    steps: int,
    rank: int,
    rtol: float,
    from_zero: Callable[..., Tensor] | None = None,
) -> Tensor:
    """Conjugate gradient on a positive definite operator with at most `rank` eigenvalues."""
    from_zero = from_zero or partial(_solve_from_zero, apply)
    x = x0
    # In exact arithmetic `rank` steps finish the job. Further ones refine it, from a fresh start.
    for taken in range(0, steps if len(b) else 0, max(rank, 1)):
        residual = b if x is None else b - apply(x)
        correction = from_zero(residual, min(rank, steps - taken), rtol, b)
        x = correction if x is None else x + correction
    if x is None:
        return torch.zeros_like(b)
    return x.clone() if x is x0 else x


def _solve_from_zero(apply: Operator, rhs: Tensor, steps: int, rtol: float, b: Tensor) -> Tensor:
    scale = _largest(rhs)  # Squares of a tiny or huge right-hand side would leave the range.
    residual = direction = rhs / scale
    enough = (b / scale * rtol).square().sum()
    energy = residual.dot(residual)
    x = torch.zeros_like(rhs)
    earlier = rhs.new_empty(steps, len(rhs))
    for step in range(steps):
        done = energy <= enough
        if done.is_cpu and done:
            break
        image = apply(direction)
        curvature = direction.dot(image)
        idle = done | (curvature <= 0)
        length = (energy / curvature).masked_fill(idle, 0)
        x = x.addcmul(direction, length)
        # Rounding makes the residuals lose their orthogonality, and with it the iterates part
        # from the exact ones. Restoring it costs little beside one product with the operator.
        earlier[step] = residual * energy.rsqrt().masked_fill(idle, 0)
        residual = _orthogonal_part(residual - length * image, earlier[: step + 1])
        energy, previous = residual.dot(residual), energy
        direction = residual.addcmul(direction, (energy / previous).masked_fill(idle, 0))
    return x * scale


def top_singular_scores(multiply: Operator, transposed: Operator, probe: Tensor) -> Tensor:
    """A positive multiple of |R v|, where v is the top right singular vector of the operator R.

    Lanczos iteration from R^T probe.
    """
    vector = transposed(probe)
    steps = min(LANCZOS_STEPS, len(vector), len(probe))
    basis, images = vector.new_zeros(steps, len(vector)), probe.new_zeros(steps, len(probe))
    for step in range(steps):
        basis[step] = _next_basis_vector(vector, basis[:step])
        images[step] = multiply(basis[step])
        if step + 1 < steps:
            vector = transposed(images[step] / _largest(images[step]))
    if steps == 0:
        return torch.zeros_like(probe)
    images /= _largest(images)
    return (_top_eigenvector(images @ images.T) @ images).abs()


def _next_basis_vector(vector: Tensor, basis: Tensor) -> Tensor:
    """A unit vector orthogonal to the basis, or zero once the Krylov space is exhausted."""
    vector = _orthogonal_part(vector / _largest(vector), basis)
    vector = _orthogonal_part(vector / _largest(vector), basis)
    length: Tensor = torch.linalg.vector_norm(vector)
    return (vector / length).masked_fill(length < 0.5, 0)


def _top_eigenvector(matrix: Tensor) -> Tensor:
    # By repeated squaring, because torch-npu has no eigh.
    for _ in range(_SQUARINGS):
        matrix = matrix / _largest(matrix)
        matrix = matrix @ matrix
    return matrix.index_select(0, matrix.diagonal().argmax().unsqueeze(0)).squeeze(0)


def _orthogonal_part(vector: Tensor, basis: Tensor) -> Tensor:
    return vector - (basis @ vector) @ basis


def _largest(tensor: Tensor) -> Tensor:
    """The largest magnitude, made safe to divide by."""
    return tensor.abs().amax().clamp_min(torch.finfo(tensor.dtype).tiny)
