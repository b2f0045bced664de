"""Handing a batch to a kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradgauge_impl import _triton
from gradgauge_impl._boundary import AddressTable
from gradgauge_impl._loading import kernels
from gradgauge_impl.optim.batch import Batch
from gradgauge_impl.optim.chunks import GRAD, WEIGHT

Array = NDArray[Any]


def run_kernel(name: str, batch: Batch, scalars: Sequence[float], buffers: Sequence[str]) -> None:
    """Run the kernel of this name on the batch. A buffer that the batch lacks is passed as None."""
    tensors, tables = batch.tensors, batch.tables
    if not batch.kind.aligned:
        copies = {key: _laid_out_like(tensors[key], tensors[buffers[0]]) for key in (WEIGHT, GRAD)}
        tables = tables | {key: AddressTable(key, each) for key, each in copies.items()}

    addresses = [
        tables[key].addresses if key in tables else None for key in (WEIGHT, GRAD, *buffers)
    ]
    numbers = np.array(scalars, np.float64 if batch.kind.dtype == torch.float64 else np.float32)
    (_on_a_card if batch.kind.form == "triton" else _on_the_cpu)(name, batch, numbers, addresses)

    if batch.kind.aligned:
        # Autograd must refuse a backward pass through weights that have since been written.
        torch.autograd.graph.increment_version(tensors[WEIGHT])
    else:
        torch._foreach_copy_(tensors[WEIGHT], copies[WEIGHT])


def _on_the_cpu(name: str, batch: Batch, scalars: Array, addresses: list[Array | None]) -> None:
    shares = kernels("threads").count_shares(int(batch.offsets[-1]))
    prototype = kernels("elements").PROTOTYPES[batch.kind.dtype]
    kernels(name).step(shares, batch.offsets, prototype, *addresses[:2], scalars, *addresses[2:])


def _on_a_card(name: str, batch: Batch, scalars: Array, addresses: list[Array | None]) -> None:
    module, device, sizes = _triton.kernels("optimizers"), batch.kind.device, np.diff(batch.offsets)

    def on_device(key: str, values: Array) -> Tensor:
        """Addresses and options seldom change, and are sent only if they have."""
        if key not in batch.uploads or not np.array_equal(batch.uploads[key][0], values):
            batch.uploads[key] = values, _triton.upload(values, device)
        uploaded: Tensor = batch.uploads[key][1]
        return uploaded

    if "blocks" not in batch.uploads:
        counts = -(-sizes // module.BLOCK)
        owners = np.repeat(np.arange(len(sizes)), counts)
        places = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        on_device("blocks", np.stack([owners, places], 1).astype(np.int32))
    blocks = batch.uploads["blocks"][1]
    table = np.stack([sizes, *(0 * sizes if each is None else each for each in addresses)], 1)
    _triton.launch(
        getattr(module, name), device, len(blocks), blocks, on_device("table", table),
        on_device("scalars", scalars),
        DTYPE=_triton.kernels("elements").DTYPES[batch.kind.dtype],
        PRESENT=sum(1 << bit for bit, each in enumerate(addresses[2:]) if each is not None),
        ALIGNED=not (table[:, 1:] % 16).any(), BLOCK=module.BLOCK,
    )  # fmt: skip


def _laid_out_like(tensors: list[Tensor], layouts: list[Tensor]) -> list[Tensor]:
    return [
        torch.empty_like(layout, dtype=tensor.dtype).copy_(tensor)
        for tensor, layout in zip(tensors, layouts, strict=True)
    ]
