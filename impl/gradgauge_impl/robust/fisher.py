"""Products and solves with the damped Fisher matrix G^T G + damping * I."""

import torch
from torch import Tensor

from gradgauge_impl._arguments import check_count, check_floating, check_number
from gradgauge_impl._backend import Backend, choose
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
    if (
        choose(
            "fisher_vector_product",
            backend,
            grad_logp,
            v,
            obstacle="it has no gradient" if differentiated else None,
        )
        == "fused"
    ):
        return _fused_product(grad_logp, widen(v), damping).to(v.dtype)
    wide, wide_v = widen(grad_logp), widen(v)
    return ((wide @ wide_v) @ wide + damping * wide_v).to(v.dtype)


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

    With `damping=0`, b may lie outside the range of G^T G, and then no x solves the system. The
    method breaks down at a direction without curvature, after at most rank(G) + 1 steps. It stops
    there, and returns the least-squares solution that is nearest to `x0`. With fewer steps than
    that, the result is the usual iterate, which may be long.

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
    if rtol is None:
        rtol = krylov.default_rtol(compute_dtype(b.dtype))
    fuses = (
        choose("conjugate_gradient", backend, grad_logp, b, *(() if x0 is None else (x0,)))
        == "fused"
    )
    grad_logp = grad_logp.detach()
    wide, start = widen(b.detach()), None if x0 is None else widen(x0.detach())
    if fuses:
        return _fused_solve(grad_logp, wide, start, nsteps, damping, rtol).to(b.dtype)
    if type(grad_logp) is not Tensor:  # Its products cannot be added to a plain tensor in place.
        wide = wide + grad_logp.new_zeros(())
    system = fisher_system(widen(grad_logp), damping)
    return krylov.solve(system, wide, start, nsteps, rtol).to(b.dtype)


def fisher_system(
    grad_logp: Tensor, damping: float, scale: float = 1.0, dropped: Tensor | None = None
) -> krylov.System:
    """scale * G^T G + damping * I, without the rows that `dropped` marks."""
    transposed, damping = grad_logp.t(), float(damping)

    def apply(v: Tensor) -> Tensor:
        projections = grad_logp.mv(v)
        if dropped is not None:
            projections.masked_fill_(dropped, 0)
        return v.addmv(transposed, projections, beta=damping, alpha=scale)

    if damping:
        return krylov.System(apply, len(grad_logp))
    kept = grad_logp if dropped is None else grad_logp.masked_fill(dropped[:, None], 0)
    return krylov.System(apply, len(grad_logp), krylov.gram_diagonal(kept, scale))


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
@fused.quietly
def _fused_product(grad_logp: Tensor, v: Tensor, damping: float) -> Tensor:
    return fused.Rows(grad_logp).fisher_product(damping, 1.0, v)


@uncompiled
@fused.quietly
def _fused_solve(
    grad_logp: Tensor, b: Tensor, x0: Tensor | None, nsteps: int, damping: float, rtol: float
) -> Tensor:
    return fused.Rows(grad_logp).solve(b, x0, nsteps, damping, 1.0, rtol)
