"""Products and solves with the damped Fisher matrix G^T G + damping * I."""

from functools import partial

import torch
from torch import Tensor

from gradgauge_impl._arguments import check_count, check_floating, check_number
from gradgauge_impl._backend import Backend, use_fused
from gradgauge_impl._compiling import uncompiled
from gradgauge_impl._precision import compute_dtype, widen, without_autocast
from gradgauge_impl.robust import fused, krylov


@without_autocast
def fisher_vector_product(
    grad_logp: Tensor, v: Tensor, *, damping: float = 0.1, backend: Backend = "auto"
) -> Tensor:
    """G^T (G v) + damping * v, where G is `grad_logp`, with a row for each sample.

    >>> fisher_vector_product(2 * torch.eye(2), torch.ones(2))
    tensor([4.1000, 4.1000])
    """
    check_samples("grad_logp", grad_logp)
    check_matches("v", v, grad_logp.shape[1:], grad_logp)
    check_number("damping", damping)
    differentiated = torch.is_grad_enabled() and (grad_logp.requires_grad or v.requires_grad)
    if use_fused(backend, grad_logp, v, obstacle="it has no gradient" if differentiated else None):
        return _fused_product(grad_logp, widen(v), damping).to(v.dtype)
    return _product(widen(grad_logp), damping, None, widen(v)).to(v.dtype)


@torch.no_grad()
@without_autocast
def conjugate_gradient(
    grad_logp: Tensor,
    b: Tensor,
    x0: Tensor | None = None,
    *,
    nsteps: int = 10,
    damping: float = 0.1,
    rtol: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Solve (G^T G + damping * I) x = b in at most `nsteps` steps. The result has no gradient.

    Stops once the residual is at most `rtol` * |b|; by default, at the rounding of the dtype.

    >>> conjugate_gradient(2 * torch.eye(2), torch.ones(2), damping=0.0)
    tensor([0.2500, 0.2500])
    """
    check_samples("grad_logp", grad_logp)
    check_matches("b", b, grad_logp.shape[1:], grad_logp)
    if x0 is not None:
        check_matches("x0", x0, grad_logp.shape[1:], grad_logp)
    check_count("nsteps", nsteps)
    check_number("damping", damping)
    if rtol is not None:
        check_number("rtol", rtol)
    start = None if x0 is None else widen(x0)
    if rtol is None:
        rtol = krylov.default_rtol(compute_dtype(b.dtype))
    if use_fused(backend, grad_logp, b):
        return _fused_solve(grad_logp, widen(b), start, nsteps, damping, rtol).to(b.dtype)
    return solve(widen(grad_logp), widen(b), start, nsteps, damping, rtol).to(b.dtype)


def solve(
    grad_logp: Tensor,
    b: Tensor,
    x0: Tensor | None,
    nsteps: int,
    damping: float,
    rtol: float,
    row_weights: Tensor | None = None,
) -> Tensor:
    """Conjugate gradient on G^T diag(row_weights) G + damping * I."""
    rows, columns = grad_logp.shape
    apply = partial(_product, grad_logp, damping, row_weights)
    return krylov.solve(apply, b, x0, nsteps, min(columns, rows + 1), rtol)


def check_samples(name: str, tensor: Tensor) -> None:
    check_floating(name, tensor)
    if tensor.dim() != 2:
        raise ValueError(f"{name} must have shape (samples, parameters), got {tuple(tensor.shape)}")


def check_matches(name: str, tensor: Tensor, shape: tuple[int, ...], grad_logp: Tensor) -> None:
    check_floating(name, tensor)
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, grad_logp.dtype, grad_logp.device):
        raise ValueError(
            f"{name} must be {tuple(shape)}, {grad_logp.dtype}, on {grad_logp.device} to match "
            f"grad_logp; got {tuple(tensor.shape)}, {tensor.dtype}, on {tensor.device}"
        )


@uncompiled
def _fused_product(grad_logp: Tensor, v: Tensor, damping: float) -> Tensor:
    return fused.Rows(grad_logp).fisher_product(damping, 1.0, v)


@uncompiled
def _fused_solve(
    grad_logp: Tensor, b: Tensor, x0: Tensor | None, nsteps: int, damping: float, rtol: float
) -> Tensor:
    return fused.Rows(grad_logp).solve(b, x0, nsteps, damping, 1.0, rtol)


def _product(grad_logp: Tensor, damping: float, row_weights: Tensor | None, v: Tensor) -> Tensor:
    projections = grad_logp @ v
    if row_weights is not None:
        projections = (projections * row_weights).masked_fill_(row_weights == 0, 0)
    return projections @ grad_logp + damping * v
