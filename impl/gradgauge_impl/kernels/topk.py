"""log S_{k-1} and log S_k, or the smooth top-k loss, of each row, forward and backward.

A row is cut at a score that at least 2k classes reach. The few *leaders* above it are coins, as in
the portable form, and are multiplied in float64. The *crowd* has odds u = exp(score - cut) <= 1;
its polynomial is multiplied out in vectors. A member's gradient is u S_{j-1}(without it) / S_j,
which is the series u S_{j-1} / S_j - u^2 S_{j-2} / S_j + ... With 2k classes ahead, each term is
smaller than the last, so the sum keeps at least half of the first and nothing cancels.

The memo of a row is its cut, its k-th score, the loss's slope and the crowd's polynomial.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gradgauge_impl._rows import MASKED_BELOW
from gradgauge_impl.kernels.compiler import helper, inlined
from gradgauge_impl.kernels.elements import DOUBLE, INDEX, advance, narrow, pointer, prefetch, widen
from gradgauge_impl.kernels.functions import exp
from gradgauge_impl.kernels.selection import (
    collect_leaders,
    estimate_cut,
    load_rivals,
    nth_largest,
    room_for_leaders,
)
from gradgauge_impl.kernels.threads import Kernel, share_of
from gradgauge_impl.kernels.vectors import (
    LANES,
    convert,
    load,
    load_until,
    multiply_add,
    spread,
    store,
    store_until,
    where,
)

# Few enough factors for a lane that float32 neither overflows nor gathers rounding.
_BLOCK = 32 * LANES
# Coefficients start from this in place of 0, and so never pass through the slow subnormals.
_NEARLY_ZERO = 1e-30
_BEFORE_POLYNOMIAL = 3


class _Scratch(NamedTuple):
    values: Any  # Of the leaders.
    places: Any
    heads: Any
    tails: Any
    block: Any  # Polynomials, one for each lane.
    lanes: Any
    factor: Any
    prefixes: Any  # The crowd's polynomial times the first i leaders', for each i.


def scratch_size(options: list[float]) -> int:
    k = int(options[0])
    return int(_layout(k)[-1])


@inlined
def _layout(k: int) -> Any:
    leaders, polynomials = room_for_leaders(2 * k) + LANES, (k + 2) * LANES
    return leaders, polynomials, 4 * leaders + 3 * polynomials + leaders * (k + 1)


@helper
def _carve(scratch: int, share: int, k: int, wide: Any) -> Any:
    leaders, polynomials, size = _layout(k)
    start, step = scratch + 8 * share * size, 8 * leaders
    later = pointer(start + 4 * step + 8 * polynomials, DOUBLE)
    return _Scratch(
        pointer(start, wide),
        pointer(start + step, INDEX),
        pointer(start + 2 * step, DOUBLE),
        pointer(start + 3 * step, DOUBLE),
        pointer(start + 4 * step, wide),
        later,
        advance(later, polynomials),
        advance(later, 2 * polynomials),
    )


@inlined
def _crowd_odds(row: Any, start: int, classes: int, target: int, cut: Any, rate: float) -> Any:
    scores = load_rivals(row, start, classes, target)
    return exp(where(scores > cut, -np.inf, (scores - cut) * rate))


@helper
def _multiply_lanes(into: Any, factor: Any, k: int) -> None:
    for power in range(k, -1, -1):
        coefficient = spread(0, DOUBLE)
        for own in range(power + 1):
            left, right = load(into, own * LANES), load(factor, (power - own) * LANES)
            coefficient = multiply_add(left, right, coefficient)
        store(into, power * LANES, coefficient)


@helper
def _multiply_crowd(
    row: Any, classes: int, target: int, k: int, cut: Any, rate: float, work: Any
) -> None:
    """Leaves the product of (1 + u t) in the first lane of `work.lanes`."""
    for block in range(0, classes, _BLOCK):
        for power in range(k + 1):
            store(work.block, power * LANES, spread(_NEARLY_ZERO if power else 1, cut))
        for start in range(block, min(block + _BLOCK, classes), LANES):
            prefetch(row, classes + start)
            odds, lower = _crowd_odds(row, start, classes, target, cut, rate), spread(1, cut)
            for power in range(1, k + 1):
                coefficient = load(work.block, power * LANES)
                store(work.block, power * LANES, multiply_add(odds, lower, coefficient))
                lower = coefficient
        for power in range(k + 1):
            widened = convert(load(work.block, power * LANES), DOUBLE)
            store(work.factor if block else work.lanes, power * LANES, widened)
        if block:
            _multiply_lanes(work.lanes, work.factor, k)
    store(work.lanes, (k + 1) * LANES, spread(0, DOUBLE))
    for half in (8, 4, 2, 1):
        _multiply_lanes(work.lanes, advance(work.lanes, half), k)


@helper
def _multiply_leaders(count: int, k: int, kth: float, rate: float, crowd: Any, work: Any) -> Any:
    """The whole polynomial, in odds against the k-th score, each coin's likelier side being 1."""
    for start in range(0, count, LANES):
        gaps = (convert(load_until(work.values, start, count, 0), DOUBLE) - kth) * rate
        unlikely = exp(where(gaps > 0, 0 - gaps, gaps))
        store(work.heads, start, where(gaps > 0, 1, unlikely))
        store(work.tails, start, where(gaps > 0, unlikely, 1))
    before = work.prefixes
    for power in range(k + 1):
        before[power] = crowd[power]
    for leader in range(count):
        heads, tails, after = work.heads[leader], work.tails[leader], advance(before, k + 1)
        lower = 0.0
        for power in range(k + 1):
            coefficient = before[power]
            after[power], lower = tails * coefficient + heads * lower, coefficient
        before = after
    return before


@helper
def _summarise(
    row: Any, classes: int, target: int, k: int, rate: float, kept: Any, work: Any
) -> Any:
    """Fills in the memo. Returns the number of leaders, and log(P_{k-1}) and log(P_k)."""
    cut = estimate_cut(row, classes, target, 2 * k, work.values)
    count, cut = collect_leaders(row, classes, target, 2 * k, cut, work.values, work.places)
    kth = np.float64(nth_largest(work.values, count, k) if count >= k else cut)
    kept[0], kept[1] = cut, kth
    if not kth > -np.inf:
        return count, 0.0, 0.0
    crowd = advance(kept, _BEFORE_POLYNOMIAL)
    crowd[0], scale, step = 1.0, 1.0, math.exp((cut - kth) * rate)
    if step > 0:
        _multiply_crowd(row, classes, target, k, cut, rate, work)
    for power in range(1, k + 1):
        scale *= step
        crowd[power] = work.lanes[power * LANES] * scale if step > 0 else 0.0
    whole = _multiply_leaders(count, k, kth, rate, crowd, work)
    return count, math.log(whole[k - 1]), math.log(whole[k])


@inlined
def _options(options: Any) -> Any:
    k, temperature, alpha = options
    return int(k), min(1 / temperature, 1e38), temperature / k, alpha


@Kernel
def forward(
    share: int,
    shares: int,
    prototype: Any,
    rows: int,
    classes: int,
    scores: int,
    targets: int,
    ignore_index: int,
    options: Any,
    scratch: int,
    memo: int,
    values: int,
) -> None:
    """The loss, or without `targets` the two logarithms."""
    k, rate, tau, alpha = _options(options)
    work, out = _carve(scratch, share, k, widen(prototype)), pointer(values, widen(prototype))
    for index in share_of(rows, share, shares):
        row = advance(pointer(scores, prototype), index * classes)
        kept = advance(pointer(memo, DOUBLE), index * (_BEFORE_POLYNOMIAL + k + 1))
        target = pointer(targets, INDEX)[index] if targets else -1
        if targets and target == ignore_index:
            out[index] = 0
            continue
        count, lower, upper = _summarise(row, classes, target, k, rate, kept, work)
        kth = kept[1]
        if targets:
            own = np.float64(widen(row[target]))
            exponent = (alpha + (kth - own) / k) / tau + (upper - lower)
            if kth == -np.inf and not np.isnan(own):  # In the top k for certain.
                exponent = -np.inf
            small = math.exp(-abs(exponent))
            out[index] = tau * ((0.0 if exponent < 0 else exponent) + math.log1p(small))
            slope = (small if exponent < 0 else 1.0) / (1 + small)
            kept[2] = 0.0 if own < MASKED_BELOW else slope
        else:
            leading, missing = 0.0, k - 1
            for leader in range(count):
                if work.values[leader] > kth:
                    leading, missing = leading + work.values[leader], missing - 1
            leading += missing * kth if missing else 0.0
            out[2 * index] = leading + lower if k > 1 else 0.0
            out[2 * index + 1] = leading + kth + upper


@helper
def _spread_gradient(
    row: Any, out: Any, classes: int, target: int, k: int, rate: float, kept: Any, work: Any,
    lower: float, upper: float,
) -> None:  # fmt: skip
    """Writes `lower` times the gradient of log S_{k-1} plus `upper` times that of log S_k."""
    prototype, kth = row[0], kept[1]
    cut = narrow(kept[0], widen(prototype))
    count, _ = collect_leaders(row, classes, target, 2 * k, cut, work.values, work.places)
    if not kth > -np.inf:  # Only S_{k-1} can be there, with every unmasked class in it.
        for place in range(classes):
            out[place] = narrow(kth if np.isnan(kth) else 0.0, prototype)
        for leader in range(count if count == k - 1 else 0):
            out[work.places[leader]] = narrow(lower, prototype)
        return

    whole = _multiply_leaders(count, k, kth, rate, advance(kept, _BEFORE_POLYNOMIAL), work)
    lower, upper = lower / whole[k - 1] if k > 1 else 0.0, upper / whole[k]
    # In units of the largest, so that a tiny upstream gradient does not underflow on the way.
    unit = max(abs(lower * whole[k - 1]), abs(upper * whole[k]), _NEARLY_ZERO)
    series, scale, step = work.block, -1 / unit, math.exp((cut - kth) * rate)
    for term in range(k):
        scale *= -step
        below = whole[k - 2 - term] if term < k - 1 else 0.0
        coefficient = scale * (upper * whole[k - 1 - term] + lower * below)
        series[term] = 0.0 if abs(coefficient) < _NEARLY_ZERO else coefficient
    for start in range(0, classes, LANES):
        prefetch(row, classes + start)
        slope = spread(0, prototype)
        if step > 0:
            odds = _crowd_odds(row, start, classes, target, cut, rate)
            for term in range(k - 1, -1, -1):
                slope = multiply_add(slope, odds, series[term])
            slope *= odds * unit
        store_until(out, start, classes, slope)

    adjoint = work.factor
    for power in range(k + 2):
        adjoint[power] = 0.0
    adjoint[k - 1], adjoint[k] = lower, upper
    for leader in range(count - 1, -1, -1):
        heads, tails = work.heads[leader], work.tails[leader]
        before, share = advance(work.prefixes, leader * (k + 1)), 0.0
        for power in range(k + 1):
            higher = adjoint[power + 1]
            share += higher * before[power]
            adjoint[power] = tails * adjoint[power] + heads * higher
        out[work.places[leader]] = narrow(heads * share, prototype)


@Kernel
def backward(
    share: int,
    shares: int,
    prototype: Any,
    rows: int,
    classes: int,
    scores: int,
    targets: int,
    ignore_index: int,
    options: Any,
    scratch: int,
    memo: int,
    upstream: int,
    gradient: int,
) -> None:
    k, rate, _, _ = _options(options)
    work, weights = _carve(scratch, share, k, widen(prototype)), pointer(upstream, widen(prototype))
    for index in share_of(rows, share, shares):
        row = advance(pointer(scores, prototype), index * classes)
        out = advance(pointer(gradient, prototype), index * classes)
        kept = advance(pointer(memo, DOUBLE), index * (_BEFORE_POLYNOMIAL + k + 1))
        if targets and pointer(targets, INDEX)[index] == ignore_index:
            for start in range(0, classes, LANES):
                store_until(out, start, classes, spread(0, prototype))
            continue
        if targets:
            target, upper = pointer(targets, INDEX)[index], weights[index] * kept[2] / k
            lower = -upper
        else:
            target, lower, upper = -1, np.float64(weights[2 * index]), weights[2 * index + 1]
        _spread_gradient(row, out, classes, target, k, rate, kept, work, lower, upper)
        if targets:
            out[target] = narrow(lower, prototype)
