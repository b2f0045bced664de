"""Handing a batch to a CPU kernel."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gradgauge_impl._loading import kernels
from gradgauge_impl.optim.batch import Batch, addresses


def run_kernel(name: str, batch: Batch, scalars: Sequence[float], buffers: Sequence[str]) -> None:
    """Run `kernels.<name>` on the batch. A buffer that the batch lacks is passed as None."""
    weights, grads = batch.params, batch.grads
    if not batch.kind.aligned:
        layouts = next(iter(batch.buffers.values()))
        weights, grads = _laid_out_like(weights, layouts), _laid_out_like(grads, layouts)

    kernels(name).step(
        kernels("threads").count_shares(int(batch.offsets[-1])),
        batch.offsets,
        kernels("elements").PROTOTYPES[batch.kind.dtype],
        batch.addresses if batch.kind.aligned else addresses(weights),
        addresses(grads),
        np.array(scalars, np.float64 if batch.kind.dtype == torch.float64 else np.float32),
        *(addresses(batch.buffers[key]) if key in batch.buffers else None for key in buffers),
    )

    if batch.kind.aligned:
        # Autograd must refuse a backward pass through weights that have since been written.
        torch.autograd.graph.increment_version(batch.params)
    else:
        torch._foreach_copy_(batch.params, weights)


def _laid_out_like(tensors: list[Tensor], layouts: list[Tensor]) -> list[Tensor]:
    return [
        torch.empty_like(layout, dtype=tensor.dtype).copy_(tensor)
        for tensor, layout in zip(tensors, layouts, strict=True)
    ]
