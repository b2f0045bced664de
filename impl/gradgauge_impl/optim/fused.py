"""Handing a batch to a CPU kernel."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gradgauge_impl._boundary import AddressTable
from gradgauge_impl._loading import kernels
from gradgauge_impl.optim.batch import GRAD, WEIGHT, Batch


def run_kernel(name: str, batch: Batch, scalars: Sequence[float], buffers: Sequence[str]) -> None:
    """Run `kernels.<name>` on the batch. A buffer that the batch lacks is passed as None."""
    tensors, tables = batch.tensors, batch.tables
    if not batch.kind.aligned:
        copies = {key: _laid_out_like(tensors[key], tensors[buffers[0]]) for key in (WEIGHT, GRAD)}
        tables = tables | {key: AddressTable(key, each) for key, each in copies.items()}

    kernels(name).step(
        kernels("threads").count_shares(int(batch.offsets[-1])),
        batch.offsets,
        kernels("elements").PROTOTYPES[batch.kind.dtype],
        tables[WEIGHT].addresses,
        tables[GRAD].addresses,
        np.array(scalars, np.float64 if batch.kind.dtype == torch.float64 else np.float32),
        *(tables[key].addresses if key in tables else None for key in buffers),
    )

    if batch.kind.aligned:
        # Autograd must refuse a backward pass through weights that have since been written.
        torch.autograd.graph.increment_version(tensors[WEIGHT])
    else:
        torch._foreach_copy_(tensors[WEIGHT], copies[WEIGHT])


def _laid_out_like(tensors: list[Tensor], layouts: list[Tensor]) -> list[Tensor]:
    return [
        torch.empty_like(layout, dtype=tensor.dtype).copy_(tensor)
        for tensor, layout in zip(tensors, layouts, strict=True)
    ]
