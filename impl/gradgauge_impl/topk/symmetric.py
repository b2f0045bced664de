"""Elementary symmetric polynomials of exp(x), without overflow or cancellation.

S_j is the coefficient of t^j in the product of (1 + e_i t). Read each factor as a coin with odds
exp(x_i - c): S_j is then a known multiple of the chance of exactly j heads. We pick c so that
about k - 1/2 heads are expected. Both S_{k-1} and S_k then sit at the peak of that distribution,
whatever the scale of x, and whatever underflows does not matter.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgauge_impl._arguments import check_class_scores, check_count
from gradgauge_impl._backend import Backend, choose
from gradgauge_impl._fused_rows import RowKernels, fused_rows
from gradgauge_impl._precision import widen
from gradgauge_impl._rows import MASKED_BELOW
from gradgauge_impl.topk.product import truncated_product

# Beyond this the kernel's float64 coefficients, up to (classes choose k), could overflow.
_LARGEST_FUSED_K, _MOST_FUSED_CLASSES = 64, 500_000


class Coins(NamedTuple):
    """The coin tosses of each row. Only `log_chances` carries a gradient."""

    top_scores: Tensor  # (row, k), descending; -inf where too few classes are unmasked
    top_classes: Tensor  # (row, k)
    tilt: Tensor  # (row,): c less the k-th largest x
    log_odds: Tensor  # (row, class)
    log_chances: Tensor  # (row, 2): of k - 1 and of k heads, less `log_scale`
    log_scale: Tensor  # (row,)


def log_esp(x: Tensor, k: int, *, backend: Backend = "auto") -> Tensor:
    """[log S_{k-1}, log S_k] over the last axis, which maps (..., n) to (..., 2).

    S_j is the sum, over all subsets of j classes, of exp(the sum of their x). Classes masked with
    -inf or -1e9 get gradient 0. With fewer than j unmasked classes, log S_j is -inf.

    >>> log_esp(torch.tensor([1.0, 2.0, 3.0]).log(), 2).exp()
    tensor([ 6.0000, 11.0000])
    """
    check_class_scores("x", x)
    check_count("k", k, 1, x.shape[-1])
    portable = partial(_portable_log_esp, k=k)
    if choose("log_esp", backend, x, obstacle=size_obstacle(x.shape[-1], k)) == "fused":
        kernels = RowKernels("topk", [2], k + 4)
        return fused_rows(kernels, portable, x, None, (float(k), 1.0, 0.0)).to(x.dtype)
    return portable(x).to(x.dtype)


def size_obstacle(classes: int, k: int) -> str | None:
    if k > _LARGEST_FUSED_K or (classes > _MOST_FUSED_CLASSES and k > _LARGEST_FUSED_K // 2):
        return "the kernel takes k up to 64, and up to 32 beyond 500,000 classes"
    return None


def _portable_log_esp(x: Tensor, k: int) -> Tensor:
    scores = widen(x).reshape(-1, x.shape[-1])
    coins = toss_coins(scores, scores.detach(), k, temperature=1.0)

    # Each coin was divided by its likelier side. Put that back, as the j largest scores plus
    # small terms for the coins that lean against their rank.
    top_odds = coins.log_odds.gather(1, coins.top_classes)
    against_rank = (-top_odds).relu()
    rest = coins.log_odds.relu().scatter(1, coins.top_classes, 0.0).sum(1) + coins.log_scale
    rest = rest + against_rank[:, :-1].sum(1)
    corrections = torch.stack([rest + top_odds[:, -1].relu(), rest + against_rank[:, -1]], 1)
    leading = coins.top_scores[:, :-1].sum(1)
    largest_term = torch.stack([leading, leading + coins.top_scores[:, -1]], 1)

    result = largest_term + (corrections + coins.log_chances)
    result = result.masked_fill(largest_term == -math.inf, -math.inf)
    if k == 1:  # S_0 is 1 exactly, not to within rounding.
        result = torch.stack([torch.zeros_like(leading), result[:, 1]], 1)
    return result.reshape(*x.shape[:-1], 2)


def toss_coins(scores: Tensor, competing: Tensor, k: int, temperature: float) -> Coins:
    """Coins for x = competing / temperature, with gradients that flow to `scores`.

    `competing` is `scores`, detached, with any classes to leave out set to -inf.
    """
    competing = competing.masked_fill(competing < MASKED_BELOW, -math.inf)
    top_scores, top_classes = competing.topk(k, dim=1)
    # Subtract before dividing: a difference of near scores is exact, their quotients are not.
    gaps = (competing - top_scores[:, -1:].clamp_min(2 * MASKED_BELOW)).div_(temperature)
    tilt = _balancing_tilt(gaps, k)
    log_odds = gaps.sub_(tilt)

    tails = log_odds.neg().clamp_max_(0).exp_()
    heads = log_odds.clamp_max(0).exp_()
    heads = _GrowsExponentially.apply(scores, heads, 1 / temperature)  # type: ignore[no-untyped-call]
    coefficients, log_scale = truncated_product(torch.stack([tails, heads]), k)
    chances = coefficients[k - 1 :].T
    log_chances = chances.masked_fill(chances == 0, 1).log()
    return Coins(top_scores, top_classes, tilt.squeeze(1), log_odds, log_chances, log_scale)


def _balancing_tilt(gaps: Tensor, k: int) -> Tensor:
    """The shift at which about k - 1/2 heads are expected, by bisection."""
    low, high = -math.log(2 * k), math.log(2 * gaps.shape[1])
    tilt = gaps.new_full((len(gaps), 1), (low + high) / 2)
    uncertainty = (high - low) / 2
    # The number of heads varies by at most sqrt(k), so this is within two deviations of it.
    while uncertainty > 2 / math.sqrt(k):
        uncertainty /= 2
        surplus = (gaps - tilt).sigmoid_().sum(1, keepdim=True) - (k - 0.5)
        tilt = tilt + uncertainty * surplus.sign()
    return tilt


class _GrowsExponentially(torch.autograd.Function):
    """`value`, as the function value * exp(rate * (x - x0)) at x = x0."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, value: Tensor, rate: float) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
        ctx.rate = inputs[2]
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (value,) = ctx.saved_tensors
        return (upstream * value).mul_(ctx.rate), None, None
