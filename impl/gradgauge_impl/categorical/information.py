"""Log-probabilities and entropy of softmax(logits), differentiable to any order.

These avoid `torch.log_softmax`, whose running sum on the CPU loses the many small terms beside a
large one. `Tensor.sum` adds pairwise.
"""

import math

import torch
from torch import Tensor

from gradgauge_impl._precision import widen
from gradgauge_impl._rows import Labels, pick_class

# exp of this is 0 even in float64, and unlike -inf it can be multiplied by that 0.
_NEGLIGIBLE_LOGIT = -1e3


def row_maximum(logits: Tensor) -> Tensor:
    return logits.detach().amax(-1, keepdim=True)


def log_softmax(logits: Tensor) -> Tensor:
    shifted = logits - row_maximum(logits)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def neglogp(logits: Tensor, labels: Labels) -> Tensor:
    """`labels` may have leading axes that `logits` lacks."""
    logits, (actions, ignored) = widen(logits), labels.split()
    maximum = row_maximum(logits)
    chosen = pick_class(logits.expand(*actions.shape, -1), actions, "actions")
    # An ignored row may have every class masked, and must not make a NaN on its way to 0.
    total = (logits - maximum.clamp_min(torch.finfo(logits.dtype).min)).exp_().sum(-1)
    values = total.where(~ignored, 1).log() + (maximum.squeeze(-1) - chosen)
    # A masked action has no gradient.
    return values.detach().where(chosen == -math.inf, values).masked_fill(ignored, 0)


def kl_divergence(first: Tensor, second: Tensor) -> Tensor:
    """Of two sets of log-probabilities."""
    absent, excluded = first == -math.inf, second == -math.inf
    values = (first.exp() * (first - second).masked_fill(absent | excluded, 0)).sum(-1)
    return values.masked_fill((excluded & ~absent).any(-1), math.inf)


def entropy(logits: Tensor) -> Tensor:
    logits = widen(logits)
    shifted = (logits - row_maximum(logits)).clamp_min(_NEGLIGIBLE_LOGIT)
    weights = shifted.exp()
    total = weights.sum(-1)
    return total.log() - (weights * shifted).sum(-1) / total
