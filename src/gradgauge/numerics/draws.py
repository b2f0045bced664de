"""Grading a sampler's draws against the oracle's probabilities."""

import math

import numpy as np
import torch
from scipy import special
from torch import Tensor

from gradgauge.numerics import policy
from gradgauge.numerics.checks import Check, Limit


def grade_draws(draws: Tensor, probabilities: Tensor) -> list[Check]:
    """Test draws of shape (row, draw) against probabilities of shape (row, class)."""
    classes = probabilities.shape[1]
    drawable = ~probabilities.isnan().any(1)
    valid = (draws >= 0) & (draws < classes)
    chance = probabilities.gather(1, draws.clamp(0, classes - 1))
    impossible = torch.where(drawable.unsqueeze(1), ~valid | (chance == 0), valid)
    if impossible.any():
        row, draw = impossible.nonzero()[0].tolist()
        detail = (
            f"{int(impossible.sum())} of {draws.numel():,} draws are impossible; "
            f"row {row} drew class {int(draws[row, draw])}, whose probability is 0"
        )
        return [Check("support", math.inf, detail, error=math.inf)]
    draws, probabilities = draws[drawable], probabilities[drawable]
    if not draws.numel():
        return [Check.unchecked("draws", "no row has a class to draw")]

    # Ordered by probability, a wrong temperature shifts the whole distribution one way.
    ranked, order = probabilities.sort(dim=1, stable=True)
    return [
        _uniformity("fit by rank", order.argsort(1).gather(1, draws), ranked),
        _uniformity("fit by class", draws, probabilities),
        _class_counts(draws, probabilities),
    ]


def _uniformity(quantity: str, draws: Tensor, probabilities: Tensor) -> Check:
    """Run a Kolmogorov-Smirnov test on the draws, each spread over its class's part of the CDF."""
    # Not from torch's generator, where it might repeat the sampler's own numbers.
    jitter = torch.from_numpy(np.random.RandomState(20_180_223).random_sample(draws.shape))
    places = probabilities.cumsum(1).gather(1, draws) - jitter * probabilities.gather(1, draws)
    gaps = np.sort(places.numpy(), axis=None) - np.arange(draws.numel()) / draws.numel()
    distance = float(max(gaps.max(), 1 / draws.numel() - gaps.min()))
    limit = float(special.kolmogi(policy.FALSE_ALARM_RATE)) / math.sqrt(draws.numel())
    detail = (
        f"the CDF of {draws.numel():,} draws is off by {distance:.3g}; chance allows {limit:.3g}"
    )
    origin = f"a Kolmogorov-Smirnov test with a false-alarm rate of {policy.FALSE_ALARM_RATE:g}"
    return Check(
        quantity,
        distance / limit,
        detail,
        error=distance,
        noise_floor=limit,
        limit=Limit("statistical", limit, origin),
        wrong_answer_used=policy.PLAINLY_WRONG / limit,
    )


def _class_counts(draws: Tensor, probabilities: Tensor) -> Check:
    """Run a binomial test on each class's count. It is conservative where the rows differ."""
    total, shares = draws.numel(), probabilities.mean(0).clamp_max(1).numpy()
    counts = draws.flatten().bincount(minlength=len(shares)).numpy()
    tails = np.minimum(
        special.bdtr(counts, total, shares), special.bdtrc(counts - 1, total, shares)
    )
    worst = int(tails.argmin())
    surprise = -math.log(max(tails[worst], 1e-300))
    expected = total * shares[worst]
    detail = f"class {worst} was drawn {counts[worst]} times, should be about {expected:.4g}"
    return Check(
        "class counts", surprise / -math.log(policy.FALSE_ALARM_RATE / (2 * len(shares))), detail
    )
