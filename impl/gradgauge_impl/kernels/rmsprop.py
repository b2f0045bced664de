"""RMSprop in one pass over memory.

Tensors arrive as arrays of addresses. A buffer that the options do not need is None, and Numba
compiles its branches away.
"""

from typing import Any

import numpy as np

from gradgauge_impl.kernels.compiler import inlined
from gradgauge_impl.kernels.elements import pointer
from gradgauge_impl.kernels.threads import Kernel, prefetch_next, share_of_tensor
from gradgauge_impl.kernels.vectors import (
    LANES,
    load_until,
    rounded,
    square_root,
    store_until,
    where,
)

# Shorter streams end before the processor has learnt to fetch ahead in them.
_VECTORS_FOR_TWO_STREAMS = 1024


@inlined
def _in_two_streams(turn: int, count: int) -> int:
    """From the two halves in turn, so that one core has more reads from memory under way."""
    if count <= _VECTORS_FOR_TWO_STREAMS:
        return turn
    return (turn >> 1) + (turn & 1) * ((count + 1) >> 1)


@Kernel
def step(
    share: int,
    shares: int,
    offsets: Any,
    prototype: Any,
    weights: Any,
    grads: Any,
    scalars: Any,
    spreads: Any,
    means: Any,
    velocities: Any,
    masters: Any,
) -> None:
    lr, alpha, one_minus_alpha, eps, weight_decay, momentum, sign = scalars
    for tensor in range(len(weights)):
        weight = pointer(weights[tensor], prototype)
        grad = pointer(grads[tensor], prototype)
        spread = pointer(spreads[tensor], scalars[0])
        if means is not None:
            mean = pointer(means[tensor], scalars[0])
        if velocities is not None:
            velocity = pointer(velocities[tensor], scalars[0])
        if masters is not None:
            master = pointer(masters[tensor], scalars[0])

        for addresses in (weights, grads, spreads):
            prefetch_next(addresses, tensor)
        start, stop = share_of_tensor(offsets, tensor, share, shares)
        vectors = (np.int64(stop - start) + LANES - 1) // LANES
        for turn in range(vectors):
            i = np.int64(start) + LANES * _in_two_streams(turn, vectors)
            w = load_until(weight, i, stop, 0)
            if masters is not None:
                # A weight that its master no longer rounds to was set from outside, and wins.
                precise = load_until(master, i, stop, 0)
                w = where(rounded(precise, prototype) == w, precise, w)
            g = sign * load_until(grad, i, stop, 0)
            if weight_decay != 0:
                g = g + weight_decay * w

            v = load_until(spread, i, stop, 0)
            if means is not None:
                m = load_until(mean, i, stop, 0)
                deviation = g - m
                v = alpha * (v + one_minus_alpha * deviation * deviation)
                store_until(mean, i, stop, m + one_minus_alpha * deviation)
            else:
                v = alpha * v + one_minus_alpha * g * g
            store_until(spread, i, stop, v)

            direction = g / (square_root(v) + eps)
            if velocities is not None:
                direction += momentum * load_until(velocity, i, stop, 0)
                store_until(velocity, i, stop, direction)

            w -= lr * direction
            if masters is not None:
                store_until(master, i, stop, w)
            store_until(weight, i, stop, w)
