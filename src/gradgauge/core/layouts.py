"""The ways in which the same values can lie in memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradgauge.core.tensors import identical

# In the gaps, so that code which reads them gives a wrong answer, and always the same one.
_FILLER = 77


def _in_order(*order: int) -> Callable[[Tensor], Tensor]:
    """Return a layout in which these two axes are swapped in memory."""

    def lay_out(x: Tensor) -> Tensor:
        fits = all(-x.dim() <= axis < x.dim() for axis in order)
        return x.transpose(*order).contiguous().transpose(*order) if fits else x

    return lay_out


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x


def _within(x: Tensor, width: int, columns: slice) -> Tensor:
    filler = _FILLER if x.is_floating_point() else 0
    return x.new_full((*x.shape[:-1], width), filler)[..., columns].copy_(x)


def _with_offset(x: Tensor) -> Tensor:
    return _within(x.flatten(), x.numel() + 3, slice(3, None)).view(x.shape)


def _expanded(x: Tensor) -> Tensor:
    """Give a stride of 0 to each axis along which the values repeat."""
    compact = x
    for axis in range(x.dim()):
        if x.numel() and identical(compact.narrow(axis, 0, 1).expand_as(x), x):
            compact = compact.narrow(axis, 0, 1)
    return compact.clone(memory_format=torch.contiguous_format).expand_as(x)


LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "transposed": _in_order(-1, -2),
    "batch_second": _in_order(0, 1),
    "heads_transposed": _in_order(1, 2),
    "channels_last": _channels_last,
    "strided": lambda x: _within(x, 2 * x.shape[-1], slice(None, None, 2)),
    "sliced": lambda x: _within(x, 2 * x.shape[-1] + 1, slice(1, 1 + x.shape[-1])),
    "storage_offset": _with_offset,
    "expanded": _expanded,
}
# The fewest axes with which a layout differs from those before it.
FEWEST_AXES = {"transposed": 2, "batch_second": 3, "heads_transposed": 4, "channels_last": 4}


def in_one_buffer(tensors: list[Tensor]) -> list[Tensor]:
    """Return copies that lie end to end from an odd offset, as flattened parameters do."""
    flat = _with_offset(torch.cat([x.flatten() for x in tensors]))
    parts = flat.split([x.numel() for x in tensors])
    return [part.view(x.shape) for part, x in zip(parts, tensors, strict=True)]


def lay_out(x: Tensor, layout: str) -> Tensor:
    """Return a tensor with the same values in the named layout, detached from any graph."""
    return LAYOUTS[layout](x.detach()).requires_grad_(x.requires_grad) if layout and x.dim() else x
