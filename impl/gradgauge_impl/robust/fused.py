"""Conjugate gradient and Sever's steps on the CPU kernels.

On the host a value costs nothing to read, so these iterations stop as soon as they are done.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradgauge_impl._loading import kernels
from gradgauge_impl._precision import compute_dtype
from gradgauge_impl.robust import krylov

# Lanczos stops once the top pair's residual is this share of its eigenvalue.
_CONVERGED = 1e-3


class Rows:
    """The chosen rows of a matrix M, where they lie."""

    def __init__(self, matrix: Tensor) -> None:
        matrix = matrix.resolve_neg()
        self._matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
        self.layout = self._matrix.data_ptr(), self._matrix.stride(0)
        self.dtype, (self.count, self.columns) = compute_dtype(matrix.dtype), matrix.shape
        self.chosen = torch.arange(self.count, device="cpu")
        shape = (
            kernels("threads").count_shares(matrix.numel()),
            kernels("samples").padded(self.columns),
        )
        self._recent = matrix.new_empty(shape, dtype=self.dtype)
        self._sums = matrix.new_empty(shape, dtype=torch.float64)
        self.sums = self._sums.numpy()
        # Each pass starts where the last one ended, on rows that are still in the cache.
        self._backwards = False

    def choose(self, chosen: Tensor) -> None:
        self.chosen, self.count = chosen, len(chosen)

    def new_images(self) -> Tensor:
        return self._recent.new_empty(self.count)

    def sweep(
        self, vector: Tensor | None, images: Tensor, scale: float, residuals: Any = (None, 0, 0, 0)
    ) -> None:
        """images = M vector, if there is a vector. Leaves scale * M^T images in `sums`."""
        shares, width = self.sums.shape
        kernels("samples").product(
            shares, kernels("elements").PROTOTYPES[self._matrix.dtype], self.count, self.columns,
            self.chosen.data_ptr(), self._backwards, *self.layout, *residuals,
            0 if vector is None else vector.data_ptr(), images.data_ptr(), scale,
            width, self._recent.data_ptr(), self._sums.data_ptr(),
        )  # fmt: skip
        self._backwards = not self._backwards

    def transposed(
        self, images: Tensor, scale: float = 1.0, vector: Tensor | None = None
    ) -> Tensor:
        self.sweep(vector, images, scale)
        return self._sums[:, : self.columns].sum(0).to(self.dtype)

    def fisher_product(self, damping: float, scale: float, v: Tensor) -> Tensor:
        v = v.resolve_neg().contiguous()
        return self.transposed(self.new_images(), scale, v).add_(v, alpha=float(damping))

    def finite(self) -> Tensor:
        images = self.new_images().zero_()
        self.sweep(images.new_zeros(self.columns), images, 1.0)
        return images == 0

    def solve(
        self, b: Tensor, x0: Tensor | None, steps: int, damping: float, scale: float, rtol: float
    ) -> Tensor:
        """Of (scale * M^T M + damping * I) x = b."""
        apply = partial(self.fisher_product, damping, scale)
        from_zero = partial(self._solve_from_zero, float(damping), scale)
        return krylov.solve(apply, b, x0, steps, min(self.columns, self.count + 1), rtol, from_zero)

    def _solve_from_zero(
        self, damping: float, scale: float, rhs: Tensor, steps: int, rtol: float, b: Tensor
    ) -> Tensor:
        size = max(float(rhs.abs().max()), torch.finfo(rhs.dtype).tiny)
        direction, images = rhs.contiguous() / size, self.new_images()
        vectors = self._sums.new_zeros(steps + 2, self.columns)
        vectors[1] = direction
        energy, enough = float(direction.dot(direction)), float((b / size * rtol).square().sum())
        advance, arrays = (
            kernels("krylov").conjugate_gradient_step,
            (direction.numpy(), vectors.numpy()),
        )
        for step in range(steps):
            if energy <= enough:
                break
            self.sweep(direction, images, scale)
            energy = advance(step, self.sums, damping, energy, *arrays)
        return (vectors[0] * size).to(self.dtype)


class KeptRows:
    """The samples that Sever still keeps, by index."""

    def __init__(self, loss_grad: Tensor, grad_logp: Tensor) -> None:
        self._losses, self._scores = Rows(loss_grad), Rows(grad_logp)
        self._keep((self._losses.finite() & self._scores.finite()).nonzero().squeeze(1))
        self._probe = krylov.seeded_probe(self.count).to(self._scores.dtype)

    def solve(self, x0: Tensor | None, nsteps: int, damping: float, normalize: bool) -> Tensor:
        share, rtol = 1 / max(self.count, 1), krylov.default_rtol(self._scores.dtype)
        self._mean_loss = self._losses.transposed(self._losses.new_images().fill_(share))
        return self._scores.solve(
            self._mean_loss, x0, nsteps, damping, share if normalize else 1.0, rtol
        )

    def drop_outliers(self, x: Tensor, quota: int) -> None:
        worst = self._outlier_scores(x).argsort(descending=True, stable=True)[:quota]
        stays = worst.new_ones(self.count, dtype=torch.bool).index_fill_(0, worst, False)
        self._keep(self._scores.chosen.masked_select(stays))

    def indices(self) -> Tensor:
        return self._scores.chosen

    def _keep(self, chosen: Tensor) -> None:
        self._losses.choose(chosen)
        self._scores.choose(chosen)
        self.count = len(chosen)

    def _outlier_scores(self, x: Tensor) -> Tensor:
        """A multiple of |R v|, by Lanczos iteration on R^T R from R^T probe."""
        scores, fitted = self._scores, self._scores.new_images()
        probe = self._probe[: self.count] - self._probe[: self.count].mean()
        if not (steps := min(krylov.LANCZOS_STEPS, scores.columns, self.count)):
            return fitted.zero_()
        centre = scores.transposed(fitted, 1 / self.count, x).sub_(self._mean_loss)
        residuals = *self._losses.layout, fitted.data_ptr(), centre.data_ptr()
        vector = scores.transposed(fitted * probe).sub_(self._losses.transposed(probe))
        if not torch.finfo(x.dtype).tiny < (size := float(vector.abs().max())) < math.inf:
            return fitted.zero_()

        basis = vector.new_zeros(steps + 1, len(vector), dtype=torch.float64)
        basis[0] = vector.div_(size).div_(vector.norm())
        images, tridiagonal = probe.new_empty(steps, self.count), np.zeros((steps + 1, steps + 1))
        advance, arrays = kernels("krylov").lanczos_step, (basis.numpy(), vector.numpy())
        for step, image in enumerate(images):
            # Dividing by the size of R, here and in the step, keeps its square within range.
            scores.sweep(vector, image, 1 / size, residuals)
            diagonal, length = advance(step, scores.sums, size, *arrays)
            if not math.isfinite(diagonal + length):
                return fitted.zero_()
            tridiagonal[step : step + 2, step] = diagonal, length
            values, vectors = np.linalg.eigh(tridiagonal[: step + 1, : step + 1])
            if length * abs(vectors[-1, -1]) <= _CONVERGED * abs(values[-1]):
                break
        return (torch.from_numpy(vectors[:, -1]).to(x.dtype) @ images[: step + 1]).abs_()
