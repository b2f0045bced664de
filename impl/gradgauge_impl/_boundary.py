"""The one place where a tensor becomes an address for a kernel.

A kernel trusts its addresses. A tensor need not hold its values there: it may stand for zeros or
for the negative of its memory, wrap another tensor, or have had its storage freed.
"""

from collections.abc import Sequence
from operator import is_

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from gradgauge_impl._torch_internals import (
    is_eager_tensor,
    is_ordinary_tensor,
    layout_guard,
    owns_memory,
)

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class StorageError(ValueError, RuntimeError):
    """Bad input, and the RuntimeError that torch raises for a tensor without memory."""


def is_readable(tensor: Tensor, kind: str = "cpu") -> bool:
    """Whether a kernel for this kind of device can work on the tensor, or on a copy of it."""
    return type(tensor) in PLAIN_TYPES and is_ordinary_tensor(tensor, kind)


def is_addressable(tensor: Tensor, kind: str = "cpu") -> bool:
    """Whether its values are in its own memory, on this kind of device."""
    return type(tensor) in PLAIN_TYPES and is_eager_tensor(tensor, kind)


def check_storage(name: str, tensor: Tensor) -> None:
    """torch's own operations would read beyond a storage that was freed or shrunk, too."""
    if not torch.compiler.is_compiling() and type(tensor) in PLAIN_TYPES and owns_memory(tensor):
        _check_extent(name, tensor, _span(tensor))


def _check_extent(name: str, tensor: Tensor, span: int) -> None:
    held = tensor.untyped_storage().nbytes()
    if span and held < (needed := (int(tensor.storage_offset()) + span) * tensor.itemsize):
        raise StorageError(
            f"the storage of {name} was freed or shrunk: it holds {held} of {needed} bytes"
        )


def operand(
    tensor: Tensor, dtype: torch.dtype | None = None, size: int | None = None
) -> tuple[Tensor, int]:
    """The tensor or a contiguous copy, which the caller must keep alive, and its address."""
    if not (is_addressable(tensor) and tensor.is_contiguous()):
        if not is_readable(tensor):
            raise RuntimeError(f"a kernel cannot use this kind of {type(tensor).__name__}")
        check_storage("an input", tensor)
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    count = tensor.numel()
    if dtype not in (None, tensor.dtype) or size not in (None, count):
        raise RuntimeError(
            f"a kernel needs {size} elements of {dtype}, and got {count} of {tensor.dtype}"
        )
    _check_extent("an input", tensor, count)
    return tensor, tensor.data_ptr()


def matrix_operand(matrix: Tensor) -> tuple[Tensor, int]:
    """The same for a matrix whose rows may lie apart."""
    if not (is_addressable(matrix) and matrix.stride(1) == 1):
        return operand(matrix)
    _check_extent("an input", matrix, _span(matrix))
    return matrix, matrix.data_ptr()


def strided_operand(
    tensor: Tensor, device: torch.device, size: int, dtype: torch.dtype | None = None
) -> Tensor:
    """For a Triton kernel, which takes the tensor itself and follows its strides."""
    if tensor.device != device or not is_readable(tensor, device.type):
        raise RuntimeError(f"a kernel on {device} cannot use this {type(tensor).__name__}")
    if dtype not in (None, tensor.dtype) or size != tensor.numel():
        raise RuntimeError(
            f"a kernel needs {size} elements of {dtype}, and got {tensor.numel()} of {tensor.dtype}"
        )
    check_storage("an input", tensor)
    return tensor if is_addressable(tensor, device.type) else tensor.clone()


def own_address(tensor: Tensor) -> int:
    """Of a tensor that the caller has allocated, and that no other code has seen."""
    if type(tensor) is not Tensor:  # A mode of torch's may wrap whatever is allocated.
        raise RuntimeError(f"a kernel cannot write to a {type(tensor).__name__}")
    return tensor.data_ptr()


def place(tensor: Tensor) -> int:
    """A number that tensors share if they start in the same memory, or 0 if that is unknown."""
    return tensor.data_ptr() if owns_memory(tensor) and tensor.numel() else 0


class AddressTable:
    """Where the tensors of a long list lie, if the list is much the same at every step."""

    def __init__(self, name: str, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            check_storage(name, tensor)
        self._addressable = all(is_addressable(each, each.device.type) for each in tensors)
        self._own_memory = all(map(owns_memory, tensors))
        self._same_layouts = layout_guard(tensors)
        self._spans = np.array([_span(tensor) for tensor in tensors], np.int64)
        self._itemsizes = np.array([tensor.itemsize for tensor in tensors], np.int64)
        self._remember(self._locate(tensors))

    @property
    def addresses(self) -> NDArray[np.int64]:
        if not self._addressable:
            raise RuntimeError("a kernel cannot use this kind of tensor")
        return self._addresses

    def update(self, tensors: Sequence[Tensor], *, may_move: bool) -> bool:
        """Whether these can stand in for the first ones. If so, `addresses` are now theirs."""
        if not self._same_layouts(*tensors):
            return False
        if (found := self._locate(tensors)) == self._known:  # Resizing a storage moves it.
            return True
        if not (may_move and self._own_memory and self._fit_their_storages(tensors)):
            return False
        self._remember(found)
        return True

    def _locate(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr if self._own_memory else place, tensors))

    def _remember(self, places: list[int]) -> None:
        self._known, self._addresses = places, np.fromiter(places, np.int64, len(places))

    def _fit_their_storages(self, tensors: Sequence[Tensor]) -> bool:
        storages = map(Tensor.untyped_storage, tensors)
        held = np.fromiter(map(UntypedStorage.nbytes, storages), np.int64, len(tensors))
        starts = np.fromiter(map(Tensor.storage_offset, tensors), np.int64, len(tensors))
        return bool((((starts + self._spans) * self._itemsizes <= held) | (self._spans == 0)).all())


class ViewTable(AddressTable):
    """The same for views of a buffer that we keep alive, whose layouts therefore need no guard."""

    def __init__(self, buffer: Tensor, views: list[Tensor]) -> None:
        super().__init__("a view", views)
        self._storage, self._views = buffer.untyped_storage(), views
        self._bytes = self._storage.nbytes()

    def update(self, tensors: Sequence[Tensor], *, may_move: bool) -> bool:
        same = self._storage.nbytes() == self._bytes and all(map(is_, tensors, self._views))
        return same and self._locate(tensors) == self._known

    def remaining(self) -> list[Tensor]:
        """The views that still lie in the buffer."""
        pairs = zip(self._views, self._known, strict=True)
        intact = self._storage.nbytes() == self._bytes
        return [view for view, address in pairs if intact and place(view) == address]


def _span(tensor: Tensor) -> int:
    """How many places in the storage lie from its first element to its last."""
    if tensor.is_contiguous():  # As an empty one always is.
        return tensor.numel()
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in axes)
