"""RMSprop in one pass over memory.

Tensors arrive as arrays of addresses. A buffer that the options do not need is None, and Numba
compiles its branches away.
"""

from typing import Any

import numpy as np

from gradgauge_impl.kernels.elements import narrow, pointer, widen
from gradgauge_impl.kernels.threads import Kernel, prefetch_next, share_of_tensor


@Kernel
def step(
    share: int,
    shares: int,
    offsets: Any,
    specimen: Any,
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
        weight = pointer(weights[tensor], specimen)
        grad = pointer(grads[tensor], specimen)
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
        for i in range(start, stop):
            w = widen(weight[i])
            if masters is not None:
                # A weight that its master no longer rounds to was set from outside, and wins.
                precise = master[i]
                w = precise if narrow(precise, specimen) == weight[i] else w
            g = sign * widen(grad[i])
            g = g + weight_decay * w if weight_decay != 0 else g

            if means is not None:
                deviation = g - mean[i]
                v = alpha * (spread[i] + one_minus_alpha * deviation * deviation)
                mean[i] += one_minus_alpha * deviation
            else:
                v = alpha * spread[i] + one_minus_alpha * g * g
            spread[i] = v

            direction = g / (np.sqrt(v) + eps)
            if velocities is not None:
                direction += momentum * velocity[i]
                velocity[i] = direction

            w -= lr * direction
            if masters is not None:
                master[i] = w
            weight[i] = narrow(w, specimen)
