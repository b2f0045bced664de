"""The top-k hinge loss and its smooth form."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from gradgauge_impl._arguments import (
    check_class_scores,
    check_count,
    check_number,
    checked_labels,
)
from gradgauge_impl._backend import Backend, check_backend, choose
from gradgauge_impl._fused_rows import RowKernels, fused_rows
from gradgauge_impl._precision import as_loss, widen
from gradgauge_impl._rows import (
    IGNORE_INDEX,
    MASKED_BELOW,
    Labels,
    Reduction,
    check_reduction,
    pick_class,
    reduce_rows,
)
from gradgauge_impl.topk.symmetric import size_obstacle, toss_coins


def smooth_topk_loss(
    scores: Tensor,
    target: Tensor,
    *,
    k: int = 5,
    tau: float = 1.0,
    alpha: float = 1.0,
    reduction: Reduction = "mean",
    ignore_index: int = IGNORE_INDEX,
    backend: Backend = "auto",
) -> Tensor:
    """tau * log(1 + exp(alpha / tau - s_y / (k * tau)) * S_k / S_{k-1}).

    S_j is the elementary symmetric polynomial of exp(scores / (k * tau)) over the classes other
    than the target y. For k = 1, tau = 1 and alpha = 0 this is cross-entropy. A row whose
    target is `ignore_index` gives 0, and no mean counts it.

    >>> scores, target = torch.tensor([[2.0, 1.0, 0.0]]), torch.tensor([0])
    >>> smooth_topk_loss(scores, target, k=1, alpha=0.0)
    tensor(0.4076)
    """
    _check_smooth_options(k, tau, alpha, reduction, backend)
    labels = _checked_target(scores, target, k, ignore_index)
    portable = partial(_portable_losses, k=k, tau=tau, alpha=alpha)
    if (
        choose(
            "smooth_topk_loss", backend, scores, target, obstacle=size_obstacle(scores.shape[-1], k)
        )
        == "fused"
    ):
        options = float(k), float(k * tau), float(alpha)
        losses = fused_rows(
            RowKernels("topk", [], k + 4, "target"), portable, scores, labels, options
        )
    else:
        losses = portable(scores, labels)
    return as_loss(reduce_rows(losses, reduction, labels), scores.dtype)


def _portable_losses(scores: Tensor, labels: Labels, k: int, tau: float, alpha: float) -> Tensor:
    rows, own, others = _split_at_target(scores, labels)
    coins = toss_coins(rows, others, k, temperature=k * tau)
    rival = coins.top_scores[:, -1]
    smoothing = coins.tilt + (coins.log_chances[:, 1] - coins.log_chances[:, 0])
    exponent = _margin(rival, own, k, alpha) / tau + smoothing
    losses = -tau * functional.logsigmoid(-exponent)
    return _finish(losses, rival, own, labels.indices)


def hard_topk_loss(
    scores: Tensor,
    target: Tensor,
    *,
    k: int = 5,
    alpha: float = 1.0,
    reduction: Reduction = "mean",
    ignore_index: int = IGNORE_INDEX,
    backend: Backend = "auto",
) -> Tensor:
    """max(0, alpha + (k-th largest other score - s_y) / k): the smooth loss as tau goes to 0.

    >>> hard_topk_loss(torch.tensor([[0.0, 3.0, 1.0]]), torch.tensor([0]), k=2)
    tensor(1.5000)
    """
    choose("hard_topk_loss", backend, scores)
    check_number("alpha", alpha)
    labels = _checked_target(scores, target, k, ignore_index)
    rows, own, others = _split_at_target(scores, labels)
    top_scores, top_classes = others.topk(k, dim=1)
    rival = rows.gather(1, top_classes[:, -1:]).squeeze(1)
    rival = rival.masked_fill(top_scores[:, -1] < MASKED_BELOW, -math.inf)
    losses = _margin(rival, own, k, alpha).relu()
    # topk ranks a NaN first, where the k-th score would hide it.
    losses = losses.masked_fill(top_scores[:, 0].isnan(), math.nan)
    losses = _finish(losses, rival, own, target)
    return as_loss(reduce_rows(losses, reduction, labels), scores.dtype)


class SmoothTopkSVM(torch.nn.Module):
    """`smooth_topk_loss` as a module. Unlike the original, it takes no number of classes."""

    ignore_index = IGNORE_INDEX  # For a module that was pickled without one.

    def __init__(
        self,
        k: int = 5,
        tau: float = 1.0,
        alpha: float = 1.0,
        reduction: Reduction = "mean",
        *,
        ignore_index: int = IGNORE_INDEX,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        _check_smooth_options(k, tau, alpha, reduction, backend)
        self.k, self.tau, self.alpha, self.ignore_index = k, tau, alpha, ignore_index
        self.reduction: Reduction = reduction
        self.backend: Backend = backend

    def forward(self, scores: Tensor, target: Tensor) -> Tensor:
        return smooth_topk_loss(
            scores,
            target,
            k=self.k,
            tau=self.tau,
            alpha=self.alpha,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return f"k={self.k}, tau={self.tau}, alpha={self.alpha}, reduction={self.reduction!r}"


def _check_smooth_options(
    k: int, tau: float, alpha: float, reduction: Reduction, backend: Backend
) -> None:
    check_backend(backend)
    check_count("k", k, 1)
    check_number("tau", tau)
    if tau == 0:
        raise ValueError("tau must be above 0; hard_topk_loss is the limit at 0")
    check_number("alpha", alpha)
    check_reduction(reduction)


def _checked_target(scores: Tensor, target: Tensor, k: int, ignore_index: int) -> Labels:
    check_class_scores("scores", scores)
    labels = checked_labels("target", target, scores, ignore_index)
    check_count("k", k, 1, scores.shape[-1] - 1)
    return labels


def _split_at_target(scores: Tensor, labels: Labels) -> tuple[Tensor, Tensor, Tensor]:
    """The scores as rows, the target's score, and the detached rows with the target at -inf.

    An ignored row has no rivals, and so no loss.
    """
    rows = widen(scores).reshape(-1, scores.shape[-1])
    indices, ignored = (each.reshape(-1) for each in labels.split())
    own = pick_class(rows, indices, "target").masked_fill(ignored, 0)
    others = rows.detach().scatter(1, indices.unsqueeze(1), -math.inf)
    return rows, own, others.masked_fill_(ignored.unsqueeze(1), -math.inf)


def _margin(rival: Tensor, own: Tensor, k: int, alpha: float) -> Tensor:
    # Rows without a k-th rival are zeroed later; until then they must not make a NaN.
    return alpha + (rival - own).masked_fill(rival == -math.inf, 0) / k


def _finish(losses: Tensor, rival: Tensor, own: Tensor, target: Tensor) -> Tensor:
    losses = losses.detach().where(own < MASKED_BELOW, losses)  # A masked target has no gradient.
    # With fewer than k rivals the target is in the top k for certain.
    losses = losses.masked_fill((rival == -math.inf) & ~own.isnan() & ~losses.isnan(), 0)
    return losses.reshape(target.shape)
