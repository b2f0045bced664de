"""-log p(action) and the entropy of each row of logits, forward and backward.

The forward pass leaves three numbers for each row: its maximum, the sum of exp(logit - maximum),
and the mean of logit - maximum. Each of the three is an array over the rows. The backward pass
takes the exponentials again, which costs less than keeping them.
"""

import math
from typing import Any

import numpy as np

from gradgauge_impl.kernels.compiler import inlined
from gradgauge_impl.kernels.elements import DOUBLE, INDEX, advance, narrow, pointer, prefetch, widen
from gradgauge_impl.kernels.functions import exp, log
from gradgauge_impl.kernels.threads import Kernel, share_of
from gradgauge_impl.kernels.tiles import NARROW_ROW, load_columns, new_columns
from gradgauge_impl.kernels.vectors import (
    LANES,
    convert,
    lane_numbers,
    largest,
    load,
    load_until,
    multiply_add,
    spread,
    store_until,
    total,
    where,
)

# Sums go block by block with compensation, or a large term would swallow many small ones.
_BLOCK = 16 * LANES
# exp of this is 0 even in float64, and unlike -inf it can be multiplied by that 0.
_NEGLIGIBLE = -1e3
_AHEAD = 1024


def scratch_size(options: list[float]) -> int:
    return 0


@inlined
def row_maximum(row: Any, classes: int, prototype: Any) -> Any:
    """Passes over NaN."""
    best = spread(-np.inf, prototype)
    for start in range(0, classes, LANES):
        logits = load_until(row, start, classes, -np.inf)
        best = where(logits > best, logits, best)
    return largest(best)


@inlined
def _shift(logits: Any, maximum: Any) -> Any:
    shifted = logits - maximum
    return where(shifted < _NEGLIGIBLE, _NEGLIGIBLE, shifted)


@inlined
def _shifted(row: Any, start: int, classes: int, maximum: Any) -> Any:
    return _shift(load_until(row, start, classes, -np.inf), maximum)


@inlined
def _add(running: Any, lost: Any, term: Any) -> Any:
    """Kahan's summation."""
    term += lost
    after = running + term
    return after, term - (after - running)


@inlined
def _parts(memo: int, rows: int) -> Any:
    first = pointer(memo, DOUBLE)
    return first, advance(first, rows), advance(first, 2 * rows)


@inlined
def _summarise_narrow_rows(columns: Any, classes: int, labels: Any, prototype: Any) -> Any:
    """With a row in each lane: the logits at the labels, and the three numbers of the memo."""
    maximum = chosen = spread(-np.inf, prototype)
    for column in range(classes):
        logits = load(columns, column * LANES)
        maximum = where(logits > maximum, logits, maximum)
        chosen = where(labels == column, logits, chosen)
    mass = lost = moment = spread(0, prototype)
    for column in range(classes):
        shifted = _shift(load(columns, column * LANES), maximum)
        weights = exp(shifted)
        mass, lost = _add(mass, lost, weights)
        moment = multiply_add(weights, shifted, moment)
    return chosen, maximum, mass, moment / mass


@Kernel
def forward(
    share: int,
    shares: int,
    prototype: Any,
    rows: int,
    classes: int,
    logits: int,
    actions: int,
    ignore_index: int,
    options: Any,
    scratch: int,
    memo: int,
    values: int,
) -> None:
    """-log p, or without `actions` the entropy."""
    zero, own_rows = spread(0, prototype), share_of(rows, share, shares)
    maxima, masses, means = _parts(memo, rows)
    if classes <= NARROW_ROW:
        columns, stop = new_columns(prototype), own_rows.stop
        for first in range(own_rows.start, stop, LANES):
            source = advance(pointer(logits, prototype), first * classes)
            load_columns(columns, source, stop - first, classes)
            labels = load_until(pointer(actions, INDEX), first, stop if actions else first, 0)
            chosen, top, sums, centre = _summarise_narrow_rows(columns, classes, labels, prototype)
            for part, numbers in ((maxima, top), (masses, sums), (means, centre)):
                store_until(part, first, stop, convert(numbers, DOUBLE))
            result = where(sums != sums, sums, log(sums))
            if actions:
                result = where(labels == ignore_index, 0, result + (top - chosen))
            else:
                result -= centre
            store_until(pointer(values, widen(prototype)), first, stop, result)
        return

    for index in own_rows:
        if actions and pointer(actions, INDEX)[index] == ignore_index:
            pointer(values, widen(prototype))[index] = 0
            continue
        row = advance(pointer(logits, prototype), index * classes)
        maximum = row_maximum(row, classes, prototype)
        mass, lost_mass, moment, lost_moment = zero, zero, zero, zero
        for block in range(0, classes, _BLOCK):
            block_mass, block_moment = zero, zero
            for start in range(block, min(block + _BLOCK, classes), LANES):
                prefetch(row, classes + start)
                shifted = _shifted(row, start, classes, maximum)
                weights = exp(shifted)
                block_mass += weights
                block_moment = multiply_add(weights, shifted, block_moment)
            mass, lost_mass = _add(mass, lost_mass, block_mass)
            moment, lost_moment = _add(moment, lost_moment, block_moment)
        normaliser = np.float64(total(mass))
        mean = total(moment) / normaliser
        maxima[index], masses[index], means[index] = maximum, normaliser, mean
        if actions:
            mean = np.float64(widen(row[pointer(actions, INDEX)[index]])) - maximum
        pointer(values, maximum)[index] = math.log(normaliser) - mean


@Kernel
def backward(
    share: int,
    shares: int,
    prototype: Any,
    rows: int,
    classes: int,
    logits: int,
    actions: int,
    ignore_index: int,
    options: Any,
    scratch: int,
    memo: int,
    upstream: int,
    gradient: int,
) -> None:
    """p - one_hot(action), or without `actions` p * (mean - shifted)."""
    wide, own_rows = widen(prototype), share_of(rows, share, shares)
    maxima, masses, means = _parts(memo, rows)
    for index in own_rows:
        row = advance(pointer(logits, prototype), index * classes)
        out = advance(pointer(gradient, prototype), index * classes)
        if actions and pointer(actions, INDEX)[index] == ignore_index:
            for start in range(0, classes, LANES):
                store_until(out, start, classes, spread(0, prototype))
            continue
        maximum, mean = narrow(maxima[index], wide), narrow(means[index], wide)
        weight = pointer(upstream, wide)[index]
        factor = weight / masses[index]
        action = pointer(actions, INDEX)[index] if actions else 0
        if actions and widen(row[action]) == -np.inf:  # A masked action has no gradient.
            factor, weight = 0.0, wide
        for start in range(0, classes, LANES):
            prefetch(row, start + _AHEAD)
            shifted = _shifted(row, start, classes, maximum)
            chances = exp(shifted) * factor
            if actions:
                slope = where(lane_numbers() == action - start, chances - weight, chances)
            else:
                slope = chances * (mean - shifted)
            # A whole vector is quicker to store, and the next row overwrites the surplus.
            store_until(out, start, (own_rows.stop - index) * classes, slope)
