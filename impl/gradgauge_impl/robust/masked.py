"""Sever's steps in torch operations, for any device."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradgauge_impl._precision import widen
from gradgauge_impl._torch_internals import untracked
from gradgauge_impl.robust import fisher, krylov

# Up to this size, forming the residuals costs less than the launches that it saves.
_FEW_COLUMNS, _FEW_ELEMENTS = 128, 1 << 20


class _Residuals(NamedTuple):
    """The centred residuals R, scaled so that their squares stay in range."""

    multiply: krylov.Operator
    gram: krylov.Operator
    start: Tensor


class KeptRows:
    """The finite samples under a mask, so that they are not copied."""

    def __init__(self, loss_grad: Tensor, grad_logp: Tensor) -> None:
        self.finite = (_finite_rows(loss_grad) & _finite_rows(grad_logp)).nonzero().squeeze(1)
        self.count = len(self.finite)
        if self.count < len(grad_logp):
            loss_grad, grad_logp = (m.index_select(0, self.finite) for m in (loss_grad, grad_logp))
        self.loss_grad, self.grad_logp = widen(loss_grad), widen(grad_logp)
        self.dropped = grad_logp.new_zeros(self.count, dtype=torch.bool)
        self.probe = krylov.seeded_probe(self.count).to(self.grad_logp)
        self._weigh()

    def indices(self) -> Tensor:
        return self.finite.masked_select(~self.dropped)

    def solve(self, x0: Tensor | None, nsteps: int, damping: float, normalize: bool) -> Tensor:
        b, scale = self.shares @ self.loss_grad, 1 / max(self.count, 1) if normalize else 1.0
        system = fisher.fisher_system(self.grad_logp, damping, scale, self.dropped)
        rtol = krylov.default_rtol(b.dtype)
        return krylov.solve(system._replace(rows=self.count), b, x0, nsteps, rtol)

    def drop_outliers(self, x: Tensor, quota: int) -> None:
        scores = self._outlier_scores(x).masked_fill_(self.dropped, -1)
        worst = scores.argsort(descending=True, stable=True)[:quota]
        # On some Ascend chips index_fill waits for the device once for each index.
        self.dropped = self.dropped.scatter(0, worst, True)
        self.count -= quota
        self._weigh()

    def _weigh(self) -> None:
        self.shares = (~self.dropped).to(self.grad_logp.dtype) / max(self.count, 1)

    def _outlier_scores(self, x: Tensor) -> Tensor:
        """A multiple of |R v|, by Lanczos iteration on R^T R from R^T probe."""
        fitted = self.grad_logp.mv(x).masked_fill_(self.dropped, 0)
        rows, columns = self.grad_logp.shape
        if not (steps := min(krylov.LANCZOS_STEPS, columns, self.count)):
            return fitted.zero_()
        small = columns <= _FEW_COLUMNS and rows * columns <= _FEW_ELEMENTS
        with untracked(fitted):
            multiply, gram, start = (self._formed if small else self._implicit)(fitted)
            return multiply(krylov.top_eigenvector(gram, start, steps)).abs_()

    def _formed(self, fitted: Tensor) -> _Residuals:
        dropped = self.dropped[:, None]
        residuals = self.loss_grad.addcmul(self.grad_logp, fitted[:, None], value=-1)
        residuals -= self.shares @ residuals.masked_fill_(dropped, 0)
        residuals *= ~dropped
        start, size = krylov.unit_and_length(self.probe @ residuals)
        residuals /= size
        return _Residuals(residuals.mv, residuals.t().mm(residuals).mv, start)

    def _implicit(self, fitted: Tensor) -> _Residuals:
        scores, losses = self.grad_logp, self.loss_grad

        def transposed(u: Tensor) -> Tensor:
            u = self._centred(u)
            return scores.t().mv(fitted * u).addmv_(losses.t(), u, alpha=-1)

        start, size = krylov.unit_and_length(transposed(self.probe.masked_fill(self.dropped, 0)))

        def multiply(v: Tensor) -> Tensor:
            image = scores.mv(v).mul_(fitted).addmv_(losses, v, alpha=-1)
            return self._centred(image.masked_fill_(self.dropped, 0)).div_(size)

        return _Residuals(multiply, lambda v: transposed(multiply(v)).div_(size), start)

    def _centred(self, values: Tensor) -> Tensor:
        """Of values that are 0 in the dropped rows."""
        return values.addcmul(self.shares, values.sum(), value=-1)


def _finite_rows(matrix: Tensor) -> Tensor:
    if matrix.shape[1] == 0:
        return matrix.new_ones(len(matrix), dtype=torch.bool)
    return matrix.amax(1).isfinite() & matrix.amin(1).isfinite()
