"""Per-sample gradients, with outliers planted among them."""

import math
from collections.abc import Callable

import torch

from gradgauge import Inputs

from . import _real

Maker = Callable[[torch.Generator], Inputs]
OUTLIER_SHARE = 0.1


def synthetic(
    samples: int,
    width: int,
    share: float = OUTLIER_SHARE,
    strength: float = 20.0,
    common: float = 0.0,
) -> Maker:
    """Rewards linear in Gaussian scores. An outlier's score also leans one way.

    `common` is the size of a gradient that all samples share, which only centring removes.
    """

    def make(generator: torch.Generator) -> Inputs:
        grad_logp = torch.randn(samples, width, generator=generator)
        truth, pull = torch.nn.functional.normalize(torch.randn(2, width, generator=generator))
        advantages = grad_logp @ truth + 0.05 * torch.randn(samples, generator=generator)
        outliers = torch.randperm(samples, generator=generator) < round(share * samples)
        grad_logp[outliers] += 5 * pull
        loss_grad = grad_logp * advantages.masked_fill(outliers, strength)[:, None] + common * truth
        return {"loss_grad": loss_grad, "grad_logp": grad_logp, "outliers": outliers}

    return make


def with_broken_rows(samples: int, width: int) -> Maker:
    def make(generator: torch.Generator) -> Inputs:
        inputs = synthetic(samples, width)(generator)
        inputs["loss_grad"][1, 0], inputs["loss_grad"][2, -1] = math.nan, -math.inf
        inputs["grad_logp"][3, 0] = math.inf
        return inputs

    return make


def cartpole(generator: torch.Generator) -> Inputs:
    """Real policy gradients, of which some have their reward blown up."""
    grad_logp, advantages = _real.policy_gradients()
    outliers = torch.randperm(len(grad_logp), generator=generator) < OUTLIER_SHARE * len(grad_logp)
    loss_grad = grad_logp * (-100 * advantages).where(outliers, advantages)[:, None]
    return {"loss_grad": loss_grad, "grad_logp": grad_logp, "outliers": outliers}


def linear_system(samples: Maker) -> Maker:
    """The first system that Sever solves on these samples."""

    def make(generator: torch.Generator) -> Inputs:
        inputs = samples(generator)
        return {"grad_logp": inputs["grad_logp"], "b": inputs["loss_grad"].mean(0)}

    return make
