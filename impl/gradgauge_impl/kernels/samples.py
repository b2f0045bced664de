"""M^T (M v) in one pass over chosen rows of M, each used twice while it is in the cache.

M is a matrix of samples G, or the centred residuals fitted_i * G_i - L_i - centre, never formed.
"""

from typing import Any

from numba import types
from numba.extending import overload

from gradgauge_impl.kernels.compiler import inlined
from gradgauge_impl.kernels.elements import DOUBLE, INDEX, advance, narrow, pointer, prefetch, widen
from gradgauge_impl.kernels.threads import Kernel, share_of
from gradgauge_impl.kernels.vectors import (
    LANES,
    convert,
    load,
    load_until,
    multiply_add,
    spread,
    store,
    total,
)

_TOGETHER = 4  # Rows, which then share their loads of v and of the sums.
# Sums move to float64 after this many groups, before float32 has gathered much rounding.
_GROUPS_PER_BLOCK = 16


def padded(columns: int) -> int:
    return (columns // LANES + 1) * LANES


def _residuals(losses: int | None, stride: int, fitted: int, centre: int) -> Any:
    """The four as a tuple, or None. Numba settles which as it compiles."""
    raise NotImplementedError("only kernels can call this")


@overload(_residuals)
def _typed_residuals(losses: int | None, stride: int, fitted: int, centre: int) -> Any:
    def none(losses: int | None, stride: int, fitted: int, centre: int) -> Any:
        return None

    def four(losses: int | None, stride: int, fitted: int, centre: int) -> Any:
        return losses, stride, fitted, centre

    return none if losses == types.none else four


@inlined
def _row(samples: Any, residuals: Any, prototype: Any, rows: Any, place: int) -> Any:
    own = advance(pointer(samples[0], prototype), rows[place] * samples[1])
    if residuals is None:
        return own, own, widen(prototype)
    loss = advance(pointer(residuals[0], prototype), rows[place] * residuals[1])
    return own, loss, pointer(residuals[2], widen(prototype))[place]


@inlined
def _four_rows(samples: Any, residuals: Any, prototype: Any, rows: Any, i: int, last: int) -> Any:
    return (
        _row(samples, residuals, prototype, rows, min(i, last)),
        _row(samples, residuals, prototype, rows, min(i + 1, last)),
        _row(samples, residuals, prototype, rows, min(i + 2, last)),
        _row(samples, residuals, prototype, rows, min(i + 3, last)),
    )


@inlined
def _entries(row: Any, residuals: Any, start: int, columns: int) -> Any:
    own, loss, fitted = row
    entries = load_until(own, start, columns, 0)
    if residuals is None:
        return entries
    centre = load_until(pointer(residuals[3], fitted), start, columns, 0)
    return multiply_add(entries, fitted, 0 - load_until(loss, start, columns, 0)) - centre


@inlined
def _fetch(row: Any, residuals: Any, start: int) -> None:
    prefetch(row[0], start)
    if residuals is not None:
        prefetch(row[1], start)


@Kernel
def product(
    share: int,
    shares: int,
    prototype: Any,
    rows: Any,
    backwards: bool,
    matrix: int,
    row_stride: int,
    losses: int | None,
    loss_stride: int,
    fitted: int,
    centre: int,
    vector: Any,
    multiplies: bool,
    image: Any,
    scale: float,
    partial_sums: Any,
    sums: Any,
) -> None:
    """image = M vector, if it `multiplies`; then sums[share] = scale * image^T M.

    M is `matrix`, or with `losses` the residuals.
    """
    count, columns, width = len(rows), len(vector), sums.shape[1]
    samples, residuals = (matrix, row_stride), _residuals(losses, loss_stride, fitted, centre)
    wide, zero = widen(prototype), spread(0, prototype)
    chosen, images = pointer(rows.ctypes.data, INDEX), pointer(image.ctypes.data, wide)
    v = pointer(vector.ctypes.data, wide)
    recent = advance(pointer(partial_sums.ctypes.data, wide), share * width)
    settled = advance(pointer(sums.ctypes.data, DOUBLE), share * width)
    for start in range(0, width, LANES):
        store(recent, start, zero)
        store(settled, start, spread(0, DOUBLE))

    groups, last = share_of((count + _TOGETHER - 1) // _TOGETHER, share, shares), count - 1
    stride = -_TOGETHER if backwards else _TOGETHER
    for done in range(len(groups)):
        i = (groups.stop - 1 - done if backwards else groups.start + done) * _TOGETHER
        # Past the end, the last row stands in with weight 0.
        j, k, m = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        a, b, c, d = _four_rows(samples, residuals, prototype, chosen, i, last)
        ahead = _four_rows(samples, residuals, prototype, chosen, max(i + stride, 0), last)
        if multiplies:
            dot_a, dot_b, dot_c, dot_d = zero, zero, zero, zero
            for start in range(0, columns, LANES):
                _fetch(ahead[0], residuals, start)
                _fetch(ahead[1], residuals, start)
                along = load_until(v, start, columns, 0)
                dot_a = multiply_add(_entries(a, residuals, start, columns), along, dot_a)
                dot_b = multiply_add(_entries(b, residuals, start, columns), along, dot_b)
                dot_c = multiply_add(_entries(c, residuals, start, columns), along, dot_c)
                dot_d = multiply_add(_entries(d, residuals, start, columns), along, dot_d)
            images[i], images[j] = total(dot_a), total(dot_b)
            images[k], images[m] = total(dot_c), total(dot_d)
        of_a, of_b = narrow(scale * images[i], wide), narrow(scale * images[j] * (j > i), wide)
        of_c = narrow(scale * images[k] * (k > j), wide)
        of_d = narrow(scale * images[m] * (m > k), wide)
        for start in range(0, columns, LANES):
            _fetch(ahead[2], residuals, start)
            _fetch(ahead[3], residuals, start)
            part = _entries(a, residuals, start, columns) * of_a
            part = multiply_add(_entries(b, residuals, start, columns), of_b, part)
            part = multiply_add(_entries(c, residuals, start, columns), of_c, part)
            part = multiply_add(_entries(d, residuals, start, columns), of_d, part)
            store(recent, start, load(recent, start) + part)
        if (done + 1) % _GROUPS_PER_BLOCK == 0 or done + 1 == len(groups):
            for start in range(0, columns, LANES):
                store(settled, start, load(settled, start) + convert(load(recent, start), DOUBLE))
                store(recent, start, zero)
