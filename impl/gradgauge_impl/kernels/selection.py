"""Finding a row's leading scores without sorting it."""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from gradgauge_impl._rows import MASKED_BELOW
from gradgauge_impl.kernels.compiler import compile_cached, helper, inlined
from gradgauge_impl.kernels.elements import INDEX, pointer, widen
from gradgauge_impl.kernels.vectors import (
    LANES,
    bits_of,
    lane_numbers,
    largest,
    load_until,
    spread,
    store,
    where,
)


@compile_cached
def all_within(labels: int, rows: int, classes: int, ignore_index: int) -> bool:
    outside = False
    for row in range(rows):
        label = pointer(labels, INDEX)[row]
        outside |= ((label < 0) | (label >= classes)) & (label != ignore_index)
    return not outside


@inlined
def room_for_leaders(rank: int) -> int:
    return 2 * rank + 2 * LANES


@inlined
def load_rivals(row: Any, start: int, classes: int, target: int) -> Any:
    """Scores, with -inf for the target and for masked classes."""
    scores = load_until(row, start, classes, -np.inf)
    if start <= target < start + LANES:
        scores = where(lane_numbers() == target - start, -np.inf, scores)
    return where(scores < MASKED_BELOW, -np.inf, scores)


@helper
def nth_largest(values: Any, count: int, rank: int) -> Any:
    """By counting, which has no branch to mispredict. -inf if there are too few."""
    best = spread(-np.inf, values[0])
    for start in range(0, count, LANES):
        candidates, behind = load_until(values, start, count, -np.inf), lane_numbers() * 0
        for other in range(count):
            behind = where(candidates > values[other], behind + 1, behind)
        best = where((behind < count - rank + 1) & (candidates > best), candidates, best)
    return largest(best)


@helper
def estimate_cut(row: Any, classes: int, target: int, rank: int, values: Any) -> Any:
    """A score that at least `rank` classes reach, and usually few more: from groups' maxima."""
    groups = (2 * rank + LANES - 1) // LANES * LANES
    for group in range(0, groups, LANES):
        best = spread(-np.inf, row[0])
        for start in range(group, classes, groups):
            scores = load_rivals(row, start, classes, target)
            best = where(scores > best, scores, best)
        store(values, group, best)
    return nth_largest(values, groups, rank)


@helper
def collect_leaders(
    row: Any, classes: int, target: int, rank: int, cut: Any, values: Any, places: Any
) -> Any:
    """The number of scores above the cut, and the cut, raised if they did not fit; or NaN."""
    count = 0
    for start in range(0, classes, LANES):
        if count > room_for_leaders(rank) - LANES:
            cut, kept = nth_largest(values, count, rank), 0
            for leader in range(count):
                values[kept], places[kept] = values[leader], places[leader]
                kept += values[leader] > cut
            count = kept
        scores = load_rivals(row, start, classes, target)
        lanes = bits_of((scores > cut) | (scores != scores))
        while lanes:
            place = start + trailing_zeros(lanes)
            values[count], places[count] = widen(row[place]), place
            if np.isnan(values[count]):
                return 0, values[count]
            count, lanes = count + 1, lanes & (lanes - 1)
    return count, cut
