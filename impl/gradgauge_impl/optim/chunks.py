"""Cutting a batch into chunks, so that a portable step's temporaries stay small."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradgauge_impl._boundary import PLAIN_TYPES

WEIGHT, GRAD = "weight", "gradient"
# On a CPU, a chunk stays in the cache from one operation to the next.
_ELEMENTS_PER_THREAD = 1 << 17
# A card pays for every launch, so there the chunks are large and few.
_FEWEST_ELEMENTS_ON_A_CARD, _MOST_CHUNKS_ON_A_CARD = 1 << 22, 8

Piece = tuple[Tensor, ...]  # The same elements of a weight, its gradient and its state.


class Chunk(NamedTuple):
    tensors: dict[str, list[Tensor]]
    owners: Sequence[int]  # For each piece, its parameter's place in the batch.


def chunk_size(device: torch.device, total: int = 0) -> int:
    if device.type == "cpu":
        return _ELEMENTS_PER_THREAD * torch.get_num_threads()
    return max(_FEWEST_ELEMENTS_ON_A_CARD, total // _MOST_CHUNKS_ON_A_CARD)


def chunks(tensors: dict[str, list[Tensor]], total: int) -> Iterator[Chunk]:
    if total <= (limit := chunk_size(tensors[WEIGHT][0].device, total)):
        yield Chunk(tensors, range(len(tensors[WEIGHT])))
        return

    def chunk_of(pieces: list[Piece], owners: list[int]) -> Chunk:
        columns = map(list, zip(*pieces, strict=True))
        return Chunk(dict(zip(tensors, columns, strict=True)), owners)

    pieces: list[Piece] = []
    owners: list[int] = []
    size = 0
    for owner, whole in enumerate(zip(*tensors.values(), strict=True)):
        for piece in _cut(whole, limit):
            if pieces and size + piece[0].numel() > limit:
                yield chunk_of(pieces, owners)
                pieces, owners, size = [], [], 0
            pieces.append(piece)
            owners.append(owner)
            size += piece[0].numel()
    yield chunk_of(pieces, owners)


def _cut(whole: Piece, limit: int) -> Iterator[Piece]:
    """Along the outermost axis in memory. A subclass need not support views, and stays whole."""
    state = whole[-1]
    if state.numel() <= limit or any(type(tensor) not in PLAIN_TYPES for tensor in whole):
        yield whole
        return
    axis = max((axis for axis, size in enumerate(state.shape) if size > 1), key=state.stride)
    rows = max(limit * state.shape[axis] // state.numel(), 1)
    for piece in zip(*(tensor.split(rows, axis) for tensor in whole), strict=True):
        yield from _cut(piece, limit)
