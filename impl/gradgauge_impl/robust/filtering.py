"""Sever (Diakonikolas et al. 2019), as Filtered Policy Gradient uses it (Zhang et al. 2021)."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradgauge_impl._arguments import check_count, check_number
from gradgauge_impl._backend import Backend, choose
from gradgauge_impl._compiling import uncompiled
from gradgauge_impl._precision import without_autocast
from gradgauge_impl.robust import fisher, fused, masked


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

    rows = (
        fused.KeptRows
        if choose("sever", backend, loss_grad, grad_logp) == "fused"
        else masked.KeptRows
    )
    return _filter(
        rows, loss_grad, grad_logp, rounds, fraction, refit, (nsteps, damping, normalize)
    )


@uncompiled
@fused.quietly
def _filter(
    rows: type[fused.KeptRows | masked.KeptRows],
    loss_grad: Tensor,
    grad_logp: Tensor,
    rounds: int,
    fraction: float,
    refit: bool,
    solver: tuple[int, float, bool],
) -> SeverResult:
    kept, samples = rows(loss_grad.detach(), grad_logp.detach()), len(grad_logp)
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
