"""Sever (Diakonikolas et al. 2019), as Filtered Policy Gradient uses it (Zhang et al. 2021)."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradgauge_impl._arguments import check_count, check_number
from gradgauge_impl._backend import Backend, use_fused
from gradgauge_impl._compiling import uncompiled
from gradgauge_impl._precision import widen, without_autocast
from gradgauge_impl.robust import fisher, fused, krylov


class SeverResult(NamedTuple):
    direction: Tensor
    kept: Tensor  # Row indices, ascending.


@torch.no_grad()
@without_autocast
def sever(
    loss_grad: Tensor,
    grad_logp: Tensor,
    *,
    rounds: int = 4,
    fraction: float = 0.05,
    nsteps: int = 10,
    damping: float = 0.1,
    normalize: bool = False,
    refit: bool = True,
    backend: Backend = "auto",
) -> SeverResult:
    """The natural-gradient direction of the samples that remain once outliers are dropped.

    With L = `loss_grad` and G = `grad_logp`, each round, on the rows still kept:

    1. solves (G^T G + damping * I) x = mean(L); `normalize` divides G^T G by the rows kept;
    2. finds the top right singular vector v of the centred residuals R_i = G_i (G_i . x) - L_i;
    3. drops the round(n * fraction) rows with the largest (R_i . v)^2.

    `refit` solves once more on the final rows. Rows with NaN or infinity are dropped first, on top
    of the quota. The result is deterministic and has no gradient.

    >>> rewards = torch.tensor([[1.0], [1.0], [-100.0], [1.0]])
    >>> sever(rewards, torch.ones(4, 1), rounds=1, fraction=0.25).kept
    tensor([0, 1, 3])
    """
    fisher.check_samples("grad_logp", grad_logp)
    fisher.check_matches("loss_grad", loss_grad, grad_logp.shape, grad_logp)
    check_count("rounds", rounds)
    check_count("nsteps", nsteps)
    check_number("fraction", fraction, high=1)
    check_number("damping", damping)

    rows = fused.KeptRows if use_fused(backend, loss_grad, grad_logp) else _KeptRows
    return _filter(
        rows, loss_grad, grad_logp, rounds, fraction, refit, (nsteps, damping, normalize)
    )


@uncompiled
def _filter(
    rows: type["fused.KeptRows | _KeptRows"],
    loss_grad: Tensor,
    grad_logp: Tensor,
    rounds: int,
    fraction: float,
    refit: bool,
    solver: tuple[int, float, bool],
) -> SeverResult:
    kept, samples = rows(loss_grad, grad_logp), len(grad_logp)
    quota = round(samples * fraction)
    if samples and rounds * quota >= kept.count:
        raise ValueError(
            f"rounds={rounds} at fraction={fraction} drop {rounds * quota} rows, and only "
            f"{kept.count} of the {samples} are finite: none would be left"
        )
    x = None
    for _ in range(rounds):
        x = kept.solve(x, *solver)
        if quota:
            kept.drop_outliers(x, quota)
    if refit or x is None:
        x = kept.solve(x, *solver)
    return SeverResult(x.to(grad_logp.dtype), kept.indices())


class _KeptRows:
    """The finite samples under a mask, so that neither they nor their residuals are copied."""

    def __init__(self, loss_grad: Tensor, grad_logp: Tensor) -> None:
        self.finite = (_finite_rows(loss_grad) & _finite_rows(grad_logp)).nonzero().squeeze(1)
        self.count = len(self.finite)
        if self.count < len(grad_logp):
            loss_grad, grad_logp = (m.index_select(0, self.finite) for m in (loss_grad, grad_logp))
        self.loss_grad, self.grad_logp = widen(loss_grad), widen(grad_logp)
        self.dropped = grad_logp.new_zeros(self.count, dtype=torch.bool)
        self.probe = krylov.seeded_probe(self.count).to(self.grad_logp)

    def indices(self) -> Tensor:
        return self.finite.masked_select(~self.dropped)

    def solve(self, x0: Tensor | None, nsteps: int, damping: float, normalize: bool) -> Tensor:
        indicator = (~self.dropped).to(self.grad_logp.dtype)
        shares = indicator / max(self.count, 1)
        b = shares @ self.loss_grad
        weights = shares if normalize else indicator
        return fisher.solve(
            self.grad_logp, b, x0, nsteps, damping, krylov.default_rtol(b.dtype), weights
        )

    def _outlier_scores(self, x: Tensor) -> Tensor:
        fitted = (self.grad_logp @ x).masked_fill_(self.dropped, 0)

        def multiply(v: Tensor) -> Tensor:
            return self._centred(fitted * (self.grad_logp @ v) - self.loss_grad @ v)

        def transposed(u: Tensor) -> Tensor:
            u = self._centred(u)
            return (fitted * u) @ self.grad_logp - u @ self.loss_grad

        return krylov.top_singular_scores(multiply, transposed, self.probe)

    def drop_outliers(self, x: Tensor, quota: int) -> None:
        scores = self._outlier_scores(x)
        worst = scores.masked_fill(self.dropped, -1).argsort(descending=True, stable=True)[:quota]
        self.dropped = self.dropped.index_fill(0, worst, True)
        self.count -= quota

    def _centred(self, values: Tensor) -> Tensor:
        values = values.masked_fill(self.dropped, 0)
        return (values - values.sum() / self.count).masked_fill_(self.dropped, 0)


def _finite_rows(matrix: Tensor) -> Tensor:
    if matrix.shape[1] == 0:
        return matrix.new_ones(len(matrix), dtype=torch.bool)
    return matrix.amax(1).isfinite() & matrix.amin(1).isfinite()
