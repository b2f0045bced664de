"""Sever and conjugate gradient, the method of Filtered Policy Gradient (Zhang et al. 2021)."""

import torch
from torch import Tensor

from gradgauge_impl._precision import widen
from gradgauge_impl.robust import SeverResult

_RESIDUAL_TOLERANCE = 1e-10


def fisher_vector_product(grad_logp: Tensor, v: Tensor, *, damping: float = 0.1) -> Tensor:
    return (grad_logp @ v) @ grad_logp + damping * v


def conjugate_gradient(
    grad_logp: Tensor,
    b: Tensor,
    x0: Tensor | None = None,
    *,
    nsteps: int = 10,
    damping: float = 0.1,
) -> Tensor:
    """Stops on an absolute residual, tested only after a step."""
    x = torch.zeros_like(b) if x0 is None else x0
    residual = b if x0 is None else b - fisher_vector_product(grad_logp, x, damping=damping)
    direction, energy = residual, residual.dot(residual)
    for _ in range(nsteps):
        image = fisher_vector_product(grad_logp, direction, damping=damping)
        length = energy / direction.dot(image)
        x = x + length * direction
        residual = residual - length * image
        energy, previous = residual.dot(residual), energy
        if energy < _RESIDUAL_TOLERANCE:
            break
        direction = residual + energy / previous * direction
    return x


def sever(
    loss_grad: Tensor,
    grad_logp: Tensor,
    *,
    rounds: int = 4,
    fraction: float = 0.05,
    nsteps: int = 10,
    damping: float = 0.1,
    normalize: bool = False,
) -> SeverResult:
    """Copies the kept rows, forms the residuals, and returns x from before the last drop."""
    quota = round(len(grad_logp) * fraction)
    kept = torch.arange(len(grad_logp), device=grad_logp.device)
    x = grad_logp.new_zeros(grad_logp.shape[1])
    for _ in range(rounds):
        scores, losses = grad_logp[kept], loss_grad[kept]
        fisher_rows = scores / len(kept) ** 0.5 if normalize else scores
        x = conjugate_gradient(fisher_rows, losses.mean(0), x, nsteps=nsteps, damping=damping)
        residuals = (scores * (scores @ x).unsqueeze(1)).sub_(losses)
        residuals = widen(residuals.sub_(residuals.mean(0)))  # torch has no SVD in half types.
        top = torch.svd_lowrank(residuals, q=min(6, *residuals.shape))[2][:, 0]
        best = (residuals @ top).square().argsort()[: len(kept) - quota]
        kept = kept[best.sort().values]
    return SeverResult(x, kept)
