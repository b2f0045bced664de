"""Exact copies of tensors that a running program owns, strides included."""

import torch
from torch import Tensor

# In the gaps between elements, so that a kernel which reads them is wrong in every run.
_FILLER = 77
_COMPARABLE = (
    torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.complex128,
    torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool,
)  # fmt: skip


def is_plain(x: Tensor) -> bool:
    """Tell whether a tensor is dense, and has a dtype that the CPU can compute in."""
    ordinary = type(x) in (Tensor, torch.nn.Parameter) and not x.is_nested
    return ordinary and x.layout == torch.strided and x.dtype in _COMPARABLE


def snapshot(x: Tensor) -> Tensor:
    """Return a copy on the CPU with the same strides."""
    return laid_out(x.detach(), x.stride(), 0, "cpu", fill=False)


def placed(x: Tensor, place: str) -> Tensor:
    """Return a copy on the device `place`, with the same strides and storage offset."""
    return laid_out(x.detach(), x.stride(), int(x.storage_offset()), place)


def laid_out(
    values: Tensor, strides: tuple[int, ...], offset: int, place: str, fill: bool = True
) -> Tensor:
    """Return a copy of `values` on the device `place`, with these strides and this offset.

    An axis of stride 0 gets its first value throughout. If the strides make elements overlap in any
    other way, the copy is contiguous. `fill` puts a fixed number into the gaps.
    """
    compact = values
    for axis, stride in enumerate(strides):
        compact = compact.narrow(axis, 0, 1) if stride == 0 and values.numel() else compact
    span = 1
    for stride, size in sorted(zip(strides, compact.shape, strict=True)):
        if size == 0 or (size > 1 and stride < span):
            return torch.empty(values.shape, dtype=values.dtype, device=place).copy_(values)
        span += (size - 1) * stride
    buffer = torch.empty(int(offset) + span, dtype=values.dtype, device=place)
    if fill and buffer.numel() > compact.numel():
        buffer.fill_(_FILLER if values.is_floating_point() else 0)
    buffer.as_strided(compact.shape, strides, offset).copy_(compact)
    return buffer.as_strided(values.shape, strides, offset)


def widened(x: Tensor) -> Tensor:
    """Return a contiguous copy in double precision, on which no fault of layout can show."""
    wide = torch.complex128 if x.is_complex() else torch.float64 if x.is_floating_point() else None
    return x.detach().to(wide or x.dtype, copy=True, memory_format=torch.contiguous_format)
