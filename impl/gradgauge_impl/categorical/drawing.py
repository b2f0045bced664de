"""Choosing a class from each row of logits. A row with no valid class gives -1."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from gradgauge_impl.categorical.information import row_maximum

NO_CLASS = -1
# A longer row is drawn from in two stages, a block and then a class in it. That spares a running
# sum over the whole row, and resolves probabilities far below one uniform number's 2^-24.
_LONGEST_SINGLE_STAGE_ROW = 64


def mode(logits: Tensor) -> Tensor:
    best, index = logits.max(-1)
    return index.where(best > -math.inf, NO_CLASS)


def noise_mode(logits: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """The choice, and log(u) for the uniform numbers u whose Gumbel noise is -log(-log(u)).

    The largest sum of logit and noise is at the lowest p / log(u), which spares a logarithm.
    """
    uniform = uniform_like(logits.shape, logits, generator)
    # A uniform number can be exactly 0, and would then tie with the masked classes.
    logs = uniform.clamp_min_(torch.finfo(logits.dtype).tiny).log_()
    best, index = logits.softmax(-1).div_(logs).min(-1)
    return index.where(best < 0, NO_CLASS), logs


def sample(logits: Tensor, sample_shape: torch.Size, generator: torch.Generator | None) -> Tensor:
    maximum = row_maximum(logits)
    weights = (logits - maximum).exp_()
    classes = logits.shape[-1]
    shape = (*sample_shape, *logits.shape[:-1], 1)
    if classes <= _LONGEST_SINGLE_STAGE_ROW:
        drawn = _invert_cdf(weights, uniform_like(shape, logits, generator))
    else:
        width = math.isqrt(classes)
        block = _invert_cdf(_block_sums(weights, width), uniform_like(shape, logits, generator))
        members = block * width + torch.arange(width, device=logits.device)
        inside = weights.expand(*shape[:-1], -1).gather(-1, members.clamp_max(classes - 1))
        inside.masked_fill_(members >= classes, 0)
        drawn = block * width + _invert_cdf(inside, uniform_like(shape, logits, generator))
    return drawn.where(maximum.isfinite(), NO_CLASS).squeeze(-1)


def uniform_like(shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    device = like.device if generator is None else generator.device
    return torch.rand(shape, dtype=like.dtype, device=device, generator=generator).to(like.device)


def _block_sums(weights: Tensor, width: int) -> Tensor:
    blocks = weights.shape[-1] // width
    whole = weights[..., : blocks * width].unflatten(-1, (blocks, width)).sum(-1)
    sums = functional.pad(whole, (0, 1))
    sums[..., -1] = weights[..., blocks * width :].sum(-1)
    return sums


def _invert_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    """The first class whose running sum reaches its share (1 - uniform) of the total."""
    # A device's parallel scan can rise by a rounding at a class of weight 0, so rule those out.
    running = weights.cumsum(-1).masked_fill_(weights == 0, -1)
    level = (1 - uniform) * running.amax(-1, keepdim=True)
    return (running >= level).to(torch.uint8).argmax(-1, keepdim=True)
