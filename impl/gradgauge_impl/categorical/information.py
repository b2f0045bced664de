"""Log-probabilities and entropy of softmax(logits), differentiable to any order.

These avoid `torch.log_softmax`, whose running sum on the CPU loses the many small terms beside a
large one. `Tensor.sum` adds pairwise.
"""

import math

from torch import Tensor

from gradgauge_impl._rows import pick_class

# exp of this is 0 even in float64, and unlike -inf it can be multiplied by that 0.
_NEGLIGIBLE_LOGIT = -1e3


def row_maximum(logits: Tensor) -> Tensor:
    return logits.detach().amax(-1, keepdim=True)


def log_softmax(logits: Tensor) -> Tensor:
    shifted = logits - row_maximum(logits)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def neglogp(logits: Tensor, actions: Tensor) -> Tensor:
    """`actions` may have leading axes that `logits` lacks."""
    maximum = row_maximum(logits)
    chosen = pick_class(logits.expand(*actions.shape, -1), actions, "actions")
    values = (logits - maximum).exp_().sum(-1).log() + (maximum.squeeze(-1) - chosen)
    return values.detach().where(chosen == -math.inf, values)  # A masked action has no gradient.


def entropy(logits: Tensor) -> Tensor:
    shifted = (logits - row_maximum(logits)).clamp_min(_NEGLIGIBLE_LOGIT)
    weights = shifted.exp()
    total = weights.sum(-1)
    return total.log() - (weights * shifted).sum(-1) / total
