"""Summing a tensor up in a few numbers from which its distance to another can be read.

A parameter gets a count sketch (Charikar, Chen and Farach-Colton, 2002). Each element is multiplied
by a fixed random number and added to one of 64 sums. The sketch is linear, the distance between two
sketches is that between the tensors to about 10%, and no single wrong element is missed.

An activation must give the same summary however its batch is split or ordered. So each row along
its last axis is projected onto a few fixed directions, and all rows' projections are summed.

The random numbers come from a hash of their index, so they are the same in every version of torch.
"""

import hashlib
import math
from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from gradgauge.core.tensors import finite_l2, in_blocks, raw_bytes
from gradgauge.results.recordings import DIGEST_MODULUS

_SUMS, DIRECTIONS, _BLOCK, SAMPLED = 64, 8, 1 << 16, 4096
_SPLITMIX64 = ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1))


def scrambled(keys: Tensor) -> Tensor:
    """Turn int64 keys, in place, into numbers that are spread evenly over all of int64."""
    for shift, factor in _SPLITMIX64:  # The mask makes the shift an unsigned one.
        keys.bitwise_xor_((keys >> shift).bitwise_and_((1 << 64 - shift) - 1)).mul_(factor)
    return keys


def keys(count: int, stream: int) -> Tensor:
    """Return the first so many random int64 numbers of a stream."""
    return scrambled(scrambled(torch.arange(count, device="cpu").add_(1)).add_(stream))


def digest(*parts: object) -> int:
    """Hash tensors by their bytes, and other values by their text."""
    found = hashlib.blake2b(digest_size=8)
    for part in parts:
        found.update(raw_bytes(part) if isinstance(part, Tensor) else repr(part).encode())
    return int.from_bytes(found.digest()) % DIGEST_MODULUS


def sketch(x: Tensor) -> Tensor:
    """Return the count sketch of a tensor of any dtype, on any device."""
    flat, total = _real(x).cpu().reshape(-1), torch.zeros(_SUMS, dtype=torch.float64, device="cpu")
    whole = min(-(-len(flat) // _SUMS) * _SUMS, _BLOCK)
    scratch, weights = total.new_empty(whole), _weights(2 * _BLOCK)
    for number, block in enumerate(flat.split(_BLOCK) if len(flat) else ()):
        start = number * 40_503 % _BLOCK  # The golden ratio of a block, so that none repeats.
        scratch[len(block) :] = 0
        scratch[: len(block)] = block
        total += scratch.mul_(weights[start : start + whole]).view(-1, _SUMS).sum(0)
    return total[: len(flat)]


def sample(x: Tensor) -> Tensor:
    """Return a copy of some evenly spread elements, in float64 on the CPU."""
    flat = _real(x).reshape(-1)
    return flat[:: len(flat) // SAMPLED | 1].cpu().to(torch.float64, copy=True)


def rows_of(x: Tensor) -> Tensor:
    x = _real(x)
    return x.reshape(-1, x.shape[-1] if x.dim() > 1 else 1)


def projected(rows: Tensor) -> Tensor:
    """Return the rows' projections, in a column for each row. An infinity counts as 0."""
    directions = _weights(rows.shape[1] * DIRECTIONS).view(-1, DIRECTIONS).t()
    found = directions @ rows.t()
    if not math.isfinite(found[0].sum()):
        found = directions @ rows.nan_to_num(math.nan, 0, 0).t()
    return found


def weighted_by_place(projections: Tensor, samples: int) -> Tensor:
    """Give each row a fixed weight for its place within its sample."""
    return projections * _weights(projections.shape[1] // samples).repeat(samples)


def totals(projections: Tensor) -> tuple[float, ...]:
    """Return the sum of the projections onto each direction, and then the sums of their sizes."""
    return *projections.sum(1).tolist(), *(float(each.abs().sum()) for each in projections)


def size_and_error(exact: Tensor, real: Tensor) -> tuple[float, float]:
    """Return the norms of the twin's rows and of the real ones' error, where the twin is finite."""
    size = error = 0.0
    for wanted, got in in_blocks(exact, real.cpu()):
        difference = got.to(torch.float64, copy=True).sub_(wanted)
        if not math.isfinite(wrong := float(difference.norm())):
            wrong = float(difference[wanted.isfinite()].norm())
        size, error = math.hypot(size, finite_l2(wanted)), math.hypot(error, wrong)
    return size, error


def digests_of_samples(batch: Tensor) -> Iterator[int]:
    """Yield a hash of each sample. That of integers leaves out zeros and ignored labels."""
    for row in batch.cpu().reshape(len(batch), -1):
        yield digest(row if row.is_floating_point() else row[row > 0].long())


@lru_cache(maxsize=64)
def _weights(count: int) -> Tensor:
    """Return numbers of either sign whose mean square is 1, and none of which is near 0."""
    uniform = keys(count, 0).double().div_(2.0**64)
    return uniform.add_(uniform.sign(), alpha=0.5).div_(math.sqrt(7 / 12))


def _real(x: Tensor) -> Tensor:
    x = x.detach() if x.layout == torch.strided else x.detach().to_dense()
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
