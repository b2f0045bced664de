"""Norms, distances and equality of tensors that may be huge, tiny or not finite."""

import ctypes
import math
from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType

import torch
from torch import Tensor

from gradgauge.core.torch_internals import inner_tensors, leaves

_BLOCK_ELEMENTS = 1 << 16
SMALLEST_MASK = -9900.0  # Older models mask with -1e4.


def in_blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield views of the same few rows of each tensor, since large temporaries are slow."""
    first = tensors[0]
    if first.numel() <= _BLOCK_ELEMENTS:
        return iter([tensors])
    rows = max(_BLOCK_ELEMENTS * len(first) // first.numel(), 1)
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def raw_bytes(tensor: Tensor) -> memoryview:
    """Return the bytes of the elements in order. It needs no NumPy, which a worker may lack."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    data = (ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())
    vars(data)["owner"] = flat
    return memoryview(data)


def computable(x: Tensor) -> Tensor:
    """Return a float8 tensor in float32, since torch has few operations for float8."""
    return x.float() if x.is_floating_point() and x.itemsize == 1 else x


def l2(values: Tensor) -> float:
    """Return the L2 norm, even of values whose squares overflow or underflow."""
    norm = float(torch.linalg.vector_norm(values))
    if 1e-140 < norm < math.inf or not values.numel():
        return norm
    peak = float(values.abs().max())
    return peak * float(torch.linalg.vector_norm(values / peak)) if 0 < peak < math.inf else peak


def finite_l2(values: Tensor) -> float:
    """Return the L2 norm of the elements that are finite."""
    norm = l2(values)
    return norm if math.isfinite(norm) else l2(values.nan_to_num(0, 0, 0))


def ratio(part: float, whole: float) -> float:
    """Divide, taking 0 / 0 to be 0 and anything else over 0 to be infinite."""
    if part == 0:
        return 0.0
    return part / whole if whole else math.inf


def all_finite(tree: object) -> bool:
    tensors = (computable(leaf) for leaf in leaves(tree) if isinstance(leaf, Tensor))
    return all(bool(x.isfinite().all()) for x in tensors)


def identical(first: object, second: object) -> bool:
    """Tell whether two pytrees hold the same values. Here NaN equals NaN."""
    left, right = leaves(first), leaves(second)
    return len(left) == len(right) and all(map(_same_leaf, left, right))


def _same_leaf(first: object, second: object) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return type(first) is type(second) and first == second
    first, second = computable(first.detach().cpu()), computable(second.detach().cpu())
    return first.shape == second.shape and bool(
        ((first == second) | (first.isnan() & second.isnan())).all()
    )


def masked_places(x: Tensor) -> Tensor | None:
    """Return where a tensor holds an attention mask, or None if it has none.

    A mask is -inf, or a huge negative number that is far from all the other values.
    """
    if not (x.is_floating_point() and x.numel()) or float(x.min()) > SMALLEST_MASK:
        return None
    masked = x <= SMALLEST_MASK
    rest = float(x.abs().masked_fill_(masked, 0).max())
    return masked if -float(x.masked_fill(~masked, -math.inf).max()) >= 16 * rest else None


def signed_noise(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Return random numbers of either sign from 1/2 to 1 in size, so that none is near 0."""
    noise = torch.rand(shape, generator=generator, dtype=torch.float64).sub_(0.5)
    return noise.add_(noise.sign(), alpha=0.5)


def magnitudes(x: Tensor) -> Tensor:
    """Return the size of each finite element, with the median size in place of a 0."""
    size = x.abs().nan_to_num_(0, 0, 0)
    return size.masked_fill_(x == 0, float(size.median()) or 1.0)


def storage_bytes(holder: object, others: object = ()) -> int:
    """Return the bytes of storage that `holder` keeps alive in any way, and `others` do not."""
    own, theirs = (
        {
            x.untyped_storage().data_ptr(): x.untyped_storage().nbytes()
            for x in _tensors(each, set())
        }
        for each in (holder, others)
    )
    return sum(size for address, size in own.items() if address not in theirs)


def _tensors(value: object, seen: set[int]) -> Iterator[Tensor]:
    if id(value) in seen or isinstance(value, type | ModuleType | str | int | float):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield from inner_tensors(value)
    parts = [*getattr(value, "__dict__", {}).values()]
    if isinstance(value, Mapping | list | tuple | set | deque):
        parts += value.values() if isinstance(value, Mapping) else value
    for part in parts:
        yield from _tensors(part, seen)
