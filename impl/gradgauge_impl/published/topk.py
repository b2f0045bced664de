"""Smooth top-k in log space, the method of Berrada, Zisserman and Kumar (2018)."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradgauge_impl._rows import Reduction, reduce_rows

_EPS = 1e-5
_LOG_OF_EMPTY_SUM = -1 / _EPS


def log_esp(x: Tensor, k: int, *, p: int | None = None, thresh: float = 1e-5) -> Tensor:
    """[log S_{k-1}, log S_k]. The gradient falls back on a series of `p` terms below `thresh`."""
    terms = int(1 + 0.2 * k) if p is None else p
    rows = x.reshape(-1, x.shape[-1])
    result: Tensor = _LogEsp.apply(rows, k, terms, thresh)  # type: ignore[no-untyped-call]
    return result.reshape(*x.shape[:-1], 2)


def smooth_topk_loss(
    scores: Tensor,
    target: Tensor,
    *,
    k: int = 5,
    tau: float = 1.0,
    alpha: float = 1.0,
    reduction: Reduction = "mean",
    p: int | None = None,
    thresh: float = 1e-5,
) -> Tensor:
    """Switches to the hard loss in rows whose k-th and next scores lie far apart."""
    rows, labels = scores.reshape(-1, scores.shape[-1]), target.reshape(-1)
    top = rows.detach().topk(k + 1).values
    hard = top[:, k - 1] - top[:, k] >= k * tau * math.log(1000)
    losses = rows.new_zeros(len(rows))
    if hard.any():
        losses[hard] = hard_topk_loss(rows[hard], labels[hard], k=k, alpha=alpha, reduction=None)
        rows, labels = rows[~hard], labels[~hard]
    if len(rows) or not len(hard):
        own, others = _split(rows / (k * tau), labels)
        lower, upper = log_esp(others, k, p=p, thresh=thresh).unbind(1)
        without_margin = lower + own
        losses[~hard] = tau * (
            torch.logaddexp(without_margin, upper + alpha / tau) - without_margin
        )
    return reduce_rows(losses.reshape(target.shape), reduction)


def hard_topk_loss(
    scores: Tensor, target: Tensor, *, k: int = 5, alpha: float = 1.0, reduction: Reduction = "mean"
) -> Tensor:
    own, others = _split(scores.reshape(-1, scores.shape[-1]), target.reshape(-1))
    losses = (alpha + (others.topk(k).values[:, -1] - own) / k).relu()
    return reduce_rows(losses.reshape(target.shape), reduction)


class SmoothTopkSVM(torch.nn.Module):
    """`smooth_topk_loss` as a module, with the same options."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = options

    def forward(self, scores: Tensor, target: Tensor) -> Tensor:
        return smooth_topk_loss(scores, target, **self.options)


def _split(rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    places = torch.arange(rows.shape[1] - 1, device=rows.device)
    labels = labels.unsqueeze(1)
    return rows.gather(1, labels).squeeze(1), rows.gather(1, places + (places >= labels))


class _LogEsp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, k: int, terms: int, thresh: float) -> Tensor:
        log_s = _log_coefficients(x, k + terms - 1)
        ctx.save_for_backward(x, log_s)
        ctx.options = k, terms, thresh
        return log_s[k - 1 : k + 1].T.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        if torch.is_grad_enabled():
            raise NotImplementedError("the published log_esp has no second derivative")
        x, log_s = ctx.saved_tensors
        k, terms, thresh = ctx.options
        gradient = torch.zeros_like(x)
        for degree, weight in zip((k - 1, k), upstream.T, strict=True):
            if degree > 0:
                partial = _log_partial(x, log_s.unsqueeze(2), degree, terms, thresh)
                share = (partial + x - log_s[degree].unsqueeze(1)).exp_()
                gradient.addcmul_(share, weight.unsqueeze(1))
        return gradient, None, None, None


def _log_coefficients(x: Tensor, degree: int) -> Tensor:
    """log S_0 to log S_degree, as (degree + 1, row), by divide and conquer."""
    factors = torch.stack([torch.zeros_like(x), x])
    while factors.shape[2] > 1:
        if factors.shape[2] % 2:  # Pair the odd one out with the polynomial 1.
            factors = functional.pad(factors, (0, 1), value=-math.inf)
            factors[0, :, -1] = 0
        left, right = factors.chunk(2, dim=2)
        size = len(factors)
        factors = left.new_full((min(2 * size - 1, degree + 1), *left.shape[1:]), -math.inf)
        for power in range(size):
            window = factors[power : power + size]
            torch.logaddexp(window, left[power] + right[: len(window)], out=window)
    return functional.pad(factors.squeeze(2), (0, 0, 0, degree + 1 - len(factors)), value=-math.inf)


def _log_partial(x: Tensor, log_s: Tensor, j: int, terms: int, thresh: float) -> Tensor:
    """log dS_j/de_i, from an alternating sum, or from a series where that sum looks unstable."""
    positive, negative = _split_sum([log_s[j - 1 - m].add(x, alpha=m) for m in range(j)])
    unstable = (positive - negative) / (negative.abs() + _EPS) < thresh
    series = _split_sum([log_s[j + m].add(x, alpha=-(m + 1)) for m in range(terms)])
    positive, negative = series[0].where(unstable, positive), series[1].where(unstable, negative)
    return positive + (negative - positive).exp_().neg_().log1p_()


def _split_sum(log_terms: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The logs of the sums of the even and of the odd terms."""
    even = torch.stack(log_terms[::2]).logsumexp(0)
    if len(log_terms) == 1:
        lowest = max(_LOG_OF_EMPTY_SUM, torch.finfo(even.dtype).min)
        return even, torch.full_like(even, lowest)
    return even, torch.stack(log_terms[1::2]).logsumexp(0)
