"""What conjugate gradient and Lanczos iteration do between two products, in float64.

`sums` holds the product, as a row for each thread's share.
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from gradgauge_impl.kernels.compiler import compile_cached, helper


@register_jitable(fastmath={"reassoc"})
def _dot(first: Any, second: Any) -> float:
    result = 0.0
    for i in range(len(first)):
        result += first[i] * second[i]
    return result


@helper
def _add_multiple(vector: Any, factor: float, other: Any) -> None:
    for i in range(len(vector)):
        vector[i] += factor * other[i]


@helper
def _joined(sums: Any, columns: int) -> Any:
    for share in range(1, len(sums)):
        _add_multiple(sums[0], 1.0, sums[share])
    return sums[0, :columns]


@helper
def _orthogonalise(vector: Any, basis: Any, count: int) -> None:
    for earlier in range(count):
        _add_multiple(vector, -_dot(vector, basis[earlier]), basis[earlier])


@compile_cached
def conjugate_gradient_step(
    step: int, sums: Any, damping: float, energy: float, direction: Any, vectors: Any
) -> float:
    """`vectors` holds x, the residual, and the earlier residuals. Returns the new energy."""
    image, x, residual, earlier = _joined(sums, len(direction)), vectors[0], vectors[1], vectors[2:]
    _add_multiple(image, damping, direction)
    curvature = _dot(image, direction)
    if curvature <= 0:
        return 0.0
    _add_multiple(earlier[step], 1 / math.sqrt(energy), residual)
    _add_multiple(x, energy / curvature, direction)
    _add_multiple(residual, -energy / curvature, image)
    _orthogonalise(residual, earlier, step + 1)
    after = _dot(residual, residual)
    for i in range(len(direction)):
        direction[i] = residual[i] + after / energy * direction[i]
    return after


@helper
def _top_eigenpair(matrix: Any, order: int, vector: Any, squarings: int) -> float:
    """Of the leading block, by repeated squaring, as the portable form finds it."""
    power, square = matrix[:order, :order].copy(), np.empty((order, order))
    for _ in range(squarings):
        trace = 0.0
        for i in range(order):
            trace += power[i, i]
        for i in range(order):
            for j in range(i + 1):
                square[i, j] = square[j, i] = _dot(power[i], power[j]) / trace**2
        power, square = square, power
    best = 0
    for i in range(order):
        best = i if power[i, i] > power[best, best] else best
    length = math.sqrt(_dot(power[best], power[best]))
    for i in range(order):
        vector[i] = power[best, i] / length
    return _dot(matrix[best, :order], vector[:order]) / vector[best]


@compile_cached
def lanczos_step(
    step: int,
    sums: Any,
    size: float,
    squarings: int,
    basis: Any,
    following: Any,
    tridiagonal: Any,
    top: Any,
) -> float:
    """Extends the basis, and leaves the top eigenvector's coordinates in `top`.

    Returns that vector's residual as a share of its eigenvalue.
    """
    vector = _joined(sums, len(following))
    for i in range(len(vector)):
        vector[i] /= size
    tridiagonal[step, step] = _dot(vector, basis[step])
    for _ in range(2):
        _orthogonalise(vector, basis, step + 1)
    length = math.sqrt(_dot(vector, vector))
    tridiagonal[step, step + 1] = tridiagonal[step + 1, step] = length
    for i in range(len(vector)):
        following[i] = basis[step + 1, i] = vector[i] / length
    value = _top_eigenpair(tridiagonal, step + 1, top, squarings)
    return length * abs(top[step] / value)
