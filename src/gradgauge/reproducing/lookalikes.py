"""Random inputs that can stand in for a call's real ones, in a file that is passed around.

No real element is copied, moved or interpolated. All that is taken from a tensor is its layout,
the powers of two of its sizes, which signs it has, whether it is sorted or symmetric, and whether
0, infinity or NaN occur in it.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gradgauge.core.call import Call
from gradgauge.core.snapshots import laid_out
from gradgauge.core.tensors import masked_places
from gradgauge.core.torch_internals import leaves

_SPREADS = ("typical", "up to the largest", "every size", "one sign")
_SEEDS = 2
_MOST_LISTED = 8  # A list of this many numbers may be a shape, and a longer one may be data.


def lookalikes(call: Call) -> Iterator[Call]:
    """Yield a few calls like this one with random tensors, the most ordinary first.

    It yields none if the call has data in lists of numbers, which it cannot tell from settings.
    """
    for value in call.inputs.values():
        if sum(isinstance(x, int | float | complex) for x in leaves(value)) > _MOST_LISTED:
            return
    for seed in range(_SEEDS):
        for spread in _SPREADS:
            # Not a seed that scripts use, or the draws could be the script's own.
            generator = torch.Generator().manual_seed(0x6A09E667 + seed)
            yield call.with_tensors(_like(x, spread, generator) for x in call.tensors().values())


def _like(x: Tensor, spread: str, generator: torch.Generator) -> Tensor:
    real = x.detach().resolve_conj()
    if not real.numel():
        values = real
    elif real.is_complex():
        values = torch.complex(*(_floats(p, spread, generator) for p in (real.real, real.imag)))
    elif real.is_floating_point():
        values = _floats(real, spread, generator)
    else:
        values = _integers(real.long(), generator)
    if real.dim() > 1 and real.equal(real.mT):
        values = values.triu() + values.triu(1).mT
    copy = laid_out(values.to(x.dtype), x.stride(), int(x.storage_offset()), "cpu")
    return copy.requires_grad_(x.requires_grad)


def _floats(real: Tensor, spread: str, generator: torch.Generator) -> Tensor:
    ordinary = real.isfinite() & (real != 0)
    if (masked := masked_places(real.nan_to_num(0, 0, 0))) is not None:
        ordinary &= ~masked
    values = torch.zeros(real.shape, dtype=torch.float64)
    if (sizes := real[ordinary].abs().double()).numel():
        least, usual, most = (math.log2(x) for x in (sizes.min(), sizes.median(), sizes.max()))
        if spread in ("typical", "one sign"):
            values.normal_(generator=generator).abs_().mul_(2.0 ** math.floor(usual))
        elif spread == "up to the largest":
            values.uniform_(generator=generator).mul_(2.0 ** math.floor(most))
        else:
            values.uniform_(math.floor(least), math.floor(most) + 1, generator=generator).exp2_()
        negative = real[ordinary] < 0
        share = (int(negative.any()) + int(negative.all())) / 2
        share = share // 1 if spread == "one sign" else share  # Sums then grow, as real ones may.
        flipped = torch.rand(real.shape, generator=generator) < share
        values = values.where(~flipped, -values).clamp_(
            *(s * torch.finfo(real.dtype).max for s in (-1, 1))
        )
    if spread == "every size":
        # At the same places in every tensor, since 0 / 0 needs two of them to meet.
        present = {0.0: real == 0, math.inf: real.isposinf(), -math.inf: real.isneginf()}
        for place, (special, found) in enumerate((present | {math.nan: real.isnan()}).items()):
            if found.any():
                values.view(-1)[place % real.numel() :: 7] = special
    return values


def _integers(real: Tensor, generator: torch.Generator) -> Tensor:
    """They may be indices or lengths that a kernel trusts, so they stay within the real range."""
    top = 1 << int(real.max()).bit_length() >> 1 if real.max() > 0 else 0
    values = torch.randint(int(real.min() > 0), top + 1, real.shape, generator=generator)
    if real.dim() == 1 and len(real) > 1 and bool((real.diff() >= 0).all()):  # As offsets are.
        values = values.sort().values
        values[0] *= bool(real[0])
    return values
