"""Choosing a class from each row of logits. A row with no valid class gives -1."""

from typing import Any

import numpy as np

from gradgauge_impl.kernels.compiler import inlined
from gradgauge_impl.kernels.elements import DOUBLE, INDEX, advance, pointer, prefetch, widen
from gradgauge_impl.kernels.functions import exp, log, threefry
from gradgauge_impl.kernels.information import row_maximum
from gradgauge_impl.kernels.threads import Kernel, share_of
from gradgauge_impl.kernels.vectors import (
    LANES,
    bits_of,
    convert,
    lane_numbers,
    largest,
    load_until,
    multiply_add,
    smallest_integer,
    spread,
    store,
    store_until,
    total,
    where,
)

_BLOCK = 8 * LANES
_NOWHERE = 2**31 - 1
_SINGLE, _WORD = np.float32(0), np.int32(0)


def sample_scratch_size(classes: int) -> int:
    return _BLOCK + classes // _BLOCK + 8


@inlined
def _start_race(prototype: Any) -> Any:
    """For each lane: its best score, where that lies, and a NaN if it has met one."""
    return spread(-np.inf, prototype), spread(0, _WORD), spread(0, prototype)


@inlined
def _enter(race: Any, scores: Any, start: int) -> Any:
    best, places, spoilt = race
    ahead = scores > best
    spoilt = where(scores != scores, scores, spoilt)
    return where(ahead, scores, best), where(ahead, start, places), spoilt


@inlined
def _winner(race: Any) -> Any:
    best, places, spoilt = race
    top = largest(best)
    if top == -np.inf or bits_of(spoilt != spoilt):
        return -1
    return smallest_integer(where(best == top, places + lane_numbers(), _NOWHERE))


@Kernel
def mode(
    share: int, shares: int, prototype: Any, rows: int, classes: int, logits: int, chosen: int
) -> None:
    for index in share_of(rows, share, shares):
        row, race = advance(pointer(logits, prototype), index * classes), _start_race(prototype)
        for start in range(0, classes, LANES):
            race = _enter(race, load_until(row, start, classes, -np.inf), start)
        pointer(chosen, INDEX)[index] = _winner(race)


@inlined
def _gumbel(bits: Any) -> Any:
    """-log(-log(1 - v)). Large noise needs a small v, and those are resolved to 2^-32."""
    v = multiply_add(convert(bits >> 1, _SINGLE), 2.0**-31, 2.0**-32)
    series = v * multiply_add(multiply_add(multiply_add(v, 1 / 4, 1 / 3), v, 1 / 2), v, 1)
    waiting = where(v < 2.0**-6, series, 0 - log(where(v < 1, 1 - v, 2.0**-25)))
    return 0 - log(waiting)


@Kernel
def noise_mode(
    share: int,
    shares: int,
    prototype: Any,
    rows: int,
    classes: int,
    logits: int,
    chosen: int,
    key: int,
    shown: int,
) -> None:
    """The noise follows from the key, the row and the class. It is written to `shown`, if any."""
    wide = widen(prototype)
    for index in share_of(rows, share, shares):
        row, race = advance(pointer(logits, prototype), index * classes), _start_race(prototype)
        maximum = row_maximum(row, classes, prototype)
        for pair in range(0, classes, 2 * LANES):
            first, second = threefry(lane_numbers() + pair, spread(index, _WORD), key)
            for start in range(pair, min(pair + 2 * LANES, classes), LANES):
                prefetch(row, classes + start)
                noise = convert(_gumbel(first if start == pair else second), wide)
                # Shift first, or a large offset would round the noise away.
                shifted = load_until(row, start, classes, -np.inf) - maximum
                race = _enter(race, shifted + noise, start)
                if shown:
                    store_until(
                        advance(pointer(shown, wide), index * classes), start, classes, noise
                    )
        pointer(chosen, INDEX)[index] = _winner(race)


@inlined
def _invert_cdf(weights: Any, count: int, level: float) -> Any:
    """The first entry whose running sum passes `level`. Never one of weight 0."""
    place, running = 0, 0.0
    for entry in range(count):
        running += weights[entry]
        place += running <= level  # Counting has no branch to mispredict.
    place = min(place, count - 1)
    while place and weights[place] == 0:
        place -= 1
    return place


@inlined
def _weigh_block(row: Any, block: int, classes: int, maximum: Any, weights: Any) -> Any:
    mass = spread(0, maximum)
    for start in range(block, min(block + _BLOCK, classes), LANES):
        prefetch(row, classes + start)
        weight = exp(load_until(row, start, classes, -np.inf) - maximum)
        store(weights, start - block, weight)
        mass += weight
    return total(mass)


@Kernel
def sample(
    share: int,
    shares: int,
    prototype: Any,
    rows: int,
    classes: int,
    logits: int,
    chosen: int,
    draws: int,
    uniforms: int,
    scratch: int,
    scratch_size: int,
) -> None:
    """By inverse CDF in two stages, a block and then a class in it, from one uniform float64."""
    own = scratch + 8 * share * scratch_size
    weights, masses = pointer(own, widen(prototype)), advance(pointer(own, DOUBLE), _BLOCK)
    blocks = (classes + _BLOCK - 1) // _BLOCK
    for index in share_of(rows, share, shares):
        row = advance(pointer(logits, prototype), index * classes)
        maximum, mass = row_maximum(row, classes, prototype), 0.0
        for block in range(blocks):
            masses[block] = _weigh_block(row, block * _BLOCK, classes, maximum, weights)
            mass += masses[block]
        for place in range(index, draws * rows, rows):
            level, block = pointer(uniforms, DOUBLE)[place] * mass, 0
            if blocks > 1:
                block = _invert_cdf(masses, blocks, level)
                for earlier in range(block):
                    level -= masses[earlier]
                _weigh_block(row, block * _BLOCK, classes, maximum, weights)
            start = block * _BLOCK
            drawn = start + _invert_cdf(weights, min(_BLOCK, classes - start), max(level, 0.0))
            pointer(chosen, INDEX)[place] = drawn if mass > 0 else -1
