"""Conjugate gradient and Sever's steps on the CPU kernels.

On the host a value costs nothing to read, so these iterations stop as soon as they are done.
The vectors between two sweeps are NumPy's, whose operations cost a fraction of torch's.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradgauge_impl._boundary import matrix_operand, operand
from gradgauge_impl._loading import kernels
from gradgauge_impl._precision import compute_dtype
from gradgauge_impl.robust import krylov

Array = NDArray[Any]

# Lanczos stops once the top pair's residual is this many epsilons of its eigenvalue. The portable
# form cannot stop early, and an earlier stop would rank the rows differently.
_CONVERGED = 8
_NO_RESIDUALS = (None, 0, 0, 0)

# Infinity and NaN pass through torch without a warning, and so they must here.
quietly = np.errstate(all="ignore")


def _buffer(dtype: torch.dtype, *shape: int) -> Array:
    """From torch's allocator, where a measurement of memory sees it."""
    return torch.zeros(shape, dtype=dtype, device="cpu").numpy()


def _values(tensor: Tensor) -> Array:
    return operand(tensor)[0].numpy(force=True)


def _energy(vector: Array) -> float:
    return float(np.square(vector).sum())  # NumPy's `dot` has threads of its own.


class Rows:
    """The chosen rows of a matrix M, where they lie."""

    def __init__(self, matrix: Tensor) -> None:
        self._matrix, address = matrix_operand(matrix)
        self.layout = address, self._matrix.stride(0)
        self.dtype, (self.count, self.columns) = compute_dtype(matrix.dtype), matrix.shape
        self.info = torch.finfo(self.dtype)
        shares = kernels("threads").count_shares(matrix.numel())
        width = kernels("samples").padded(self.columns)
        self._recent = _buffer(self.dtype, shares, width)
        self.sums = _buffer(torch.float64, shares, width)
        self.chosen: Array = torch.arange(self.count, device="cpu").numpy()
        self.images = _buffer(self.dtype, self.count)
        self.vector = _buffer(self.dtype, self.columns)
        self._product = partial(
            kernels("samples").product, shares, kernels("elements").PROTOTYPES[matrix.dtype]
        )
        # Each pass starts where the last one ended, on rows that are still in the cache.
        self._backwards = False

    def choose(self, chosen: Array) -> None:
        self.chosen, self.count, self.images = chosen, len(chosen), self.images[: len(chosen)]

    def sweep(self, scale: float, multiplies: bool = True, residuals: Any = _NO_RESIDUALS) -> None:
        """Sets images = M vector if it `multiplies`. Leaves scale * M^T images in `sums`."""
        self._product(
            self.chosen, self._backwards, *self.layout, *residuals,
            self.vector, multiplies, self.images, scale, self._recent, self.sums,
        )  # fmt: skip
        self._backwards = not self._backwards

    def transposed(self, images: Array | float) -> Array:
        self.images[:] = images
        self.sweep(1.0, multiplies=False)
        return self._total()

    def gram(self, vector: Array | float, scale: float) -> Array:
        self.vector[:] = vector
        self.sweep(scale)
        return self._total()

    def fisher_product(self, damping: float, scale: float, v: Tensor) -> Tensor:
        product = torch.from_numpy(self.gram(_values(v), scale))
        return product.to(self.dtype).add_(v, alpha=float(damping))

    def finite(self) -> Array:
        self.gram(0.0, 1.0)
        return np.equal(self.images, 0)

    def solve(
        self, b: Tensor, x0: Tensor | None, steps: int, damping: float, scale: float, rtol: float
    ) -> Tensor:
        """Of (scale * M^T M + damping * I) x = b."""
        system = krylov.System(partial(self.fisher_product, damping, scale), self.count)
        if damping:
            from_zero = partial(self._solve_from_zero, float(damping), scale)
            return krylov.solve(system, b, x0, steps, rtol, from_zero)
        whole = self.count == len(self._matrix)
        diagonal = krylov.gram_diagonal(self._matrix if whole else self._matrix[self.chosen], scale)
        return krylov.solve(system._replace(diagonal=diagonal), b, x0, steps, rtol)

    def _total(self) -> Array:
        total: Array = self.sums[:, : self.columns].sum(0)
        return total

    def _solve_from_zero(
        self, damping: float, scale: float, rhs: Tensor, steps: int, rtol: float, b: Tensor
    ) -> Tensor:
        vectors = _buffer(torch.float64, steps + 2, self.columns)
        x, residual = vectors[:2]
        residual[:] = _values(rhs)
        size = max(float(np.abs(residual).max()), self.info.tiny)
        residual /= size
        self.vector[:] = residual
        target = residual * rtol if b is rhs else _values(b).astype(np.float64) * rtol / size
        energy, enough = _energy(residual), _energy(target)
        advance = kernels("krylov").conjugate_gradient_step
        for step in range(steps):
            if energy <= enough:
                break
            self.sweep(scale)
            energy = advance(step, self.sums, damping, energy, self.vector, vectors)
        return torch.from_numpy(x * size).to(self.dtype)


class KeptRows:
    """The samples that Sever still keeps, by index."""

    def __init__(self, loss_grad: Tensor, grad_logp: Tensor) -> None:
        self._losses, self._scores = Rows(loss_grad), Rows(grad_logp)
        self._keep(np.flatnonzero(self._losses.finite() & self._scores.finite()))
        self._probe = krylov.seeded_probe(self.count).to(self._scores.dtype).numpy()

    def solve(self, x0: Tensor | None, nsteps: int, damping: float, normalize: bool) -> Tensor:
        scores, share = self._scores, 1 / max(self.count, 1)
        self._mean_loss = self._losses.transposed(share)
        b, rtol = (
            torch.from_numpy(self._mean_loss).to(scores.dtype),
            krylov.default_rtol(scores.dtype),
        )
        return scores.solve(b, x0, nsteps, damping, share if normalize else 1.0, rtol)

    def drop_outliers(self, x: Tensor, quota: int) -> None:
        scores = self._outlier_scores(x)
        scores[np.isnan(scores)] = np.inf
        least = np.partition(scores, -quota)[-quota]
        stays = scores <= least
        # Of the rows that tie for the last places, the first ones go.
        stays[np.flatnonzero(scores == least)[: quota - np.count_nonzero(~stays)]] = False
        self._keep(self._scores.chosen[stays])
        self._probe = self._probe[stays]

    def indices(self) -> Tensor:
        return torch.from_numpy(self._scores.chosen).clone()

    def _keep(self, chosen: Array) -> None:
        self._losses.choose(chosen)
        self._scores.choose(chosen)
        self.count = len(chosen)

    def _outlier_scores(self, x: Tensor) -> Array:
        """A multiple of |R v|, by Lanczos iteration on R^T R from R^T probe."""
        scores, probe = self._scores, self._probe - self._probe.mean()
        ties: Array = np.zeros_like(probe)
        if not (steps := min(krylov.LANCZOS_STEPS, scores.columns, self.count)):
            return ties
        centre = (scores.gram(_values(x), 1 / self.count) - self._mean_loss).astype(probe.dtype)
        fitted = scores.images.copy()
        start = scores.transposed(fitted * probe) - self._losses.transposed(probe)
        if not scores.info.tiny < (size := float(np.abs(start).max())) < math.inf:
            return ties

        basis = _buffer(torch.float64, steps + 1, scores.columns)
        scores.vector[:] = basis[0] = start / size / _energy(start / size) ** 0.5
        images, top = _buffer(scores.dtype, steps, self.count), np.zeros(steps)
        residuals = *self._losses.layout, fitted.ctypes.data, centre.ctypes.data
        arrays = basis, scores.vector, np.zeros((steps + 1, steps + 1)), top
        advance = kernels("krylov").lanczos_step
        for step in range(steps):
            # Dividing by the size of R, here and in the step, keeps its square within range.
            scores.sweep(1 / size, residuals=residuals)
            images[step] = scores.images
            error = advance(step, scores.sums, size, krylov.SQUARINGS, *arrays)
            if not math.isfinite(error):
                return ties
            if error <= _CONVERGED * scores.info.eps:
                break
        return np.abs(np.einsum("s,sr", top.astype(probe.dtype), images))  # type: ignore[no-any-return]
