"""gRDA in one pass over memory. Tensors arrive as arrays of addresses."""

from typing import Any

import numpy as np

from gradgauge_impl.kernels.elements import pointer
from gradgauge_impl.kernels.threads import Kernel, prefetch_next, share_of_tensor
from gradgauge_impl.kernels.vectors import (
    LANES,
    fence,
    load_until,
    store_past_cache,
    store_until,
    where,
)

# The weights are only written. Those of a model too large for any cache need not be read into it.
_ELEMENTS_BEYOND_CACHE = 1 << 22


@Kernel
def step(
    share: int,
    shares: int,
    offsets: Any,
    prototype: Any,
    weights: Any,
    grads: Any,
    scalars: Any,
    accumulators: Any,
) -> None:
    lr, thresholds = scalars[0], scalars[1:]
    for tensor in range(len(weights)):
        weight = pointer(weights[tensor], prototype)
        grad = pointer(grads[tensor], prototype)
        accumulator = pointer(accumulators[tensor], scalars[0])
        threshold = thresholds[tensor]

        for addresses in (grads, accumulators):
            prefetch_next(addresses, tensor)
        start, stop = share_of_tensor(offsets, tensor, share, shares)
        streams = offsets[-1] > _ELEMENTS_BEYOND_CACHE and weights[tensor] % 64 == 0
        for i in range(np.int64(start), np.int64(stop), LANES):
            a = load_until(accumulator, i, stop, 0) - lr * load_until(grad, i, stop, 0)
            store_until(accumulator, i, stop, a)
            clipped = where(a < -threshold, -threshold, where(a > threshold, threshold, a))
            if streams and i + LANES <= stop:
                store_past_cache(weight, i, a - clipped)
            else:
                store_until(weight, i, stop, a - clipped)
    fence()
