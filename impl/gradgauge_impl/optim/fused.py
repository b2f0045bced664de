"""Handing a batch to a CPU kernel."""

from collections.abc import Sequence
from importlib import import_module

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradgauge_impl.optim.batch import Batch


def run_kernel(name: str, batch: Batch, scalars: Sequence[float], buffers: Sequence[str]) -> None:
    """Run `kernels.<name>` on the batch. A buffer that the batch lacks is passed as None."""
    from gradgauge_impl.kernels.elements import SPECIMENS
    from gradgauge_impl.kernels.threads import launch

    module = import_module(f"gradgauge_impl.kernels.{name}")
    weights, grads = batch.params, batch.grads
    if not batch.kind.aligned:
        layouts = next(iter(batch.buffers.values()))
        weights, grads = _laid_out_like(weights, layouts), _laid_out_like(grads, layouts)

    launch(
        module.serial,
        module.threaded,
        int(batch.offsets[-1]),
        batch.offsets,
        SPECIMENS[batch.kind.dtype],
        _address_array(weights),
        _address_array(grads),
        np.array(scalars, np.float64 if batch.kind.dtype == torch.float64 else np.float32),
        *(_address_array(batch.buffers[key]) if key in batch.buffers else None for key in buffers),
    )

    if batch.kind.aligned:
        # Autograd must refuse a backward pass through weights that have since been written.
        torch.autograd.graph.increment_version(batch.params)
    else:
        torch._foreach_copy_(batch.params, weights)


def _address_array(tensors: list[Tensor]) -> NDArray[np.int64]:
    return np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))


def _laid_out_like(tensors: list[Tensor], layouts: list[Tensor]) -> list[Tensor]:
    return [
        torch.empty_like(layout, dtype=tensor.dtype).copy_(tensor)
        for tensor, layout in zip(tensors, layouts, strict=True)
    ]
