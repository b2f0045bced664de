"""gRDA in one pass over memory. Tensors arrive as arrays of addresses."""

from typing import Any

import numpy as np
from numba import prange

from gradgauge_impl.kernels.compiler import kernel, threaded_kernel
from gradgauge_impl.kernels.elements import narrow, pointer, widen
from gradgauge_impl.kernels.threads import share_of_tensor


@kernel
def serial(
    share: int,
    shares: int,
    offsets: Any,
    specimen: Any,
    weights: Any,
    grads: Any,
    scalars: Any,
    accumulators: Any,
) -> None:
    lr, thresholds = scalars[0], scalars[1:]
    for tensor in range(len(weights)):
        weight = pointer(weights[tensor], specimen)
        grad = pointer(grads[tensor], specimen)
        accumulator = pointer(accumulators[tensor], scalars)
        threshold = thresholds[tensor]

        start, stop = share_of_tensor(offsets, tensor, share, shares)
        for i in range(start, stop):
            a = accumulator[i] - lr * widen(grad[i])
            accumulator[i] = a
            clipped = threshold if a > threshold else a
            clipped = -threshold if a < -threshold else clipped
            weight[i] = narrow(a - clipped, specimen)


@threaded_kernel
def threaded(
    shares: int,
    offsets: Any,
    specimen: Any,
    weights: Any,
    grads: Any,
    scalars: Any,
    accumulators: Any,
) -> None:
    for share in prange(shares):
        serial(np.int64(share), shares, offsets, specimen, weights, grads, scalars, accumulators)
