"""The elementary symmetric polynomials, and the smooth top-k loss built on them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradgauge import (
    Bound,
    Check,
    FunctionRoutine,
    HardInputs,
    Probe,
    Variant,
    Workload,
    grade,
    invariants,
    regimes,
)

from ._compiled import compiled_function
from ._scores import Maker, normal_scores, passes_over, real_scores, unmask_labels
from ._variants import EVERY_WIDTH, ours_and_published

MASKED_BELOW = -0.99e9


def relative_sums(scores: Tensor, k: int, temperature: float) -> tuple[Tensor, Tensor]:
    """The k largest scores, and log(S_j / its largest term) for j = k - 1 and k.

    S_j of the first i classes is a running sum of e_i * S_{j-1} of those before. With the classes
    in descending order and each degree divided by its largest term, no factor exceeds 1.
    """
    ordered = scores.masked_fill(scores < MASKED_BELOW, -math.inf).sort(descending=True).values
    top = ordered.detach()[..., :k]
    sums = torch.ones_like(ordered)
    totals = [sums[..., 0]]
    for j in range(k):
        factors = ((ordered[..., j:] - top[..., j, None].clamp_min(-1e10)) / temperature).exp()
        sums = running_sum(factors * sums[..., : factors.shape[-1]])
        totals.append(sums[..., -1])
    last_two = torch.stack(totals[-2:], -1)
    return top, last_two.masked_fill(last_two == 0, 1).log()


def running_sum(terms: Tensor, block: int = 32) -> Tensor:
    """cumsum, in blocks: the plain one's rounding would exceed the bound for float64."""
    count = terms.shape[-1]
    if count <= block:
        return terms.cumsum(-1)
    within: Tensor = (
        functional.pad(terms, (0, -count % block)).unflatten(-1, (-1, block)).cumsum(-1)
    )
    before = functional.pad(running_sum(within[..., :-1, -1]), (1, 0))
    return (within + before[..., None]).flatten(-2)[..., :count]


def log_esp_oracle(x: Tensor, k: int) -> Tensor:
    top, relative = relative_sums(x, k, 1.0)
    largest = torch.stack([top[..., :-1].sum(-1), top.sum(-1)], -1)
    return (largest + relative).masked_fill(largest == -math.inf, -math.inf)


def loss_oracle(
    scores: Tensor, target: Tensor, k: int, reduction: str, tau: float = 1.0, alpha: float = 1.0
) -> Tensor:
    own = scores.gather(-1, target[..., None])[..., 0]
    top, relative = relative_sums(scores.scatter(-1, target[..., None], -math.inf), k, k * tau)
    unrivalled = top[..., -1] == -math.inf
    margin = alpha + (top[..., -1] - own).masked_fill(unrivalled, 0) / k
    losses = -tau * functional.logsigmoid(-(margin / tau + relative[..., 1] - relative[..., 0]))
    return losses.detach().where(own < MASKED_BELOW, losses).masked_fill(unrivalled, 0)


def one_plus_top_magnitudes(x: Tensor, k: int) -> Tensor:
    magnitudes = x.topk(k).values.abs()
    magnitudes = magnitudes.masked_fill(magnitudes > -MASKED_BELOW, 0)
    return 1 + torch.stack([magnitudes[..., :-1].sum(-1), magnitudes.sum(-1)], -1)


def plain_log_esp(x: Tensor, k: int) -> Tensor:
    """What a torch user would write: the same recurrence in log space, left to autograd."""
    sums = torch.zeros_like(x)
    totals = [sums[..., 0]]
    for j in range(k):
        sums = (x[..., j:] + sums[..., : x.shape[-1] - j]).logcumsumexp(-1)
        totals.append(sums[..., -1])
    return torch.stack(totals[-2:], -1)


def plain_loss(
    scores: Tensor, target: Tensor, k: int, reduction: str, tau: float = 1.0, alpha: float = 1.0
) -> Tensor:
    x, places = scores / (k * tau), torch.arange(scores.shape[-1] - 1, device=scores.device)
    own = x.gather(-1, target[..., None])[..., 0]
    lower, upper = plain_log_esp(x.gather(-1, places + (places >= target[..., None])), k).unbind(-1)
    return tau * functional.softplus(alpha / tau - own + upper - lower)


def cross_entropy(scores: Tensor, target: Tensor, **_: Any) -> Tensor:
    return functional.cross_entropy(scores, target, reduction="none")


def workloads(*names: str, **options: Any) -> list[Workload]:
    small, wide = normal_scores(256, 1000, *names), normal_scores(256, 10_000, *names)
    top5, top20 = {"k": 5, **options}, {"k": 20, **options}
    return [
        Workload("256x1000_k5", small, top5, EVERY_WIDTH, threaded=True),
        Workload("256x1000_k20", small, top20, tier="standard"),
        Workload("256x10000_k5", wide, top5, threaded=True, tier="standard"),
        Workload("distilgpt2_k5", real_scores(*names), top5, tier="large"),
    ]


def hard_inputs(*names: str, **options: Any) -> list[HardInputs]:
    def sized(rows: int, classes: int) -> Maker:
        return normal_scores(rows, classes, *names)

    def of(shape: tuple[int, int], chosen: list[str], suffix: str, **more: Any) -> HardInputs:
        fewest = more["k"] + len(names) - 1  # The target is no rival of its own.
        return HardInputs(
            sized,
            shape,
            names[:1],
            chosen,
            options | more,
            suffix,
            fewest,
            searched=more["k"] <= 5,
            repair=unmask_labels(*names),
        )

    every = ["ordinary", *regimes.SCALES, *regimes.VALUES, *regimes.LOGITS, *regimes.LAYOUTS]
    few = ["ordinary", "large", "log_probabilities", "zeros"]
    sets = [
        of((64, 100), every, "", k=5),
        of((16, 100), [*few, "fewest_columns"], "k1", k=1),
        replace(of((2, 10_000), few, "k50", k=50), dtypes=("float32",)),
    ]
    if len(names) > 1:
        sets.append(of((64, 12), [*few, "small"], "cold", k=3, tau=0.01, alpha=0.5))
    return sets


def gradient_is_a_share(probe: Probe) -> Iterator[Check]:
    """The gradient of log S_j lies in [0, 1] and sums to j."""
    for column, degree in enumerate((probe.options["k"] - 1, probe.options["k"])):
        upstream = torch.eye(2)[column].expand(*probe.inputs["x"].shape[:-1], 2)
        value, gradients = probe.run(probe.inputs, upstream)
        shares = gradients["x"]
        inside = grade(
            "gradient in [0, 1]", shares, shares.double().nan_to_num().clamp(0, 1), GRADIENT
        )
        yield inside.without_errors()
        sums = shares.double().sum(-1)
        right = degree * (value[..., column] > -math.inf).double()
        info = torch.finfo(probe.dtype)
        allowed = (
            degree * max(100 * min(info.eps, 2**-23), info.eps)
            + shares.shape[-1] * info.tiny * info.eps
        )
        if sums.numel():
            off = (sums - right).abs().nan_to_num(math.inf).flatten()
            row = int(off.argmax())
            detail = f"row {row} sums to {sums.flatten()[row]:.16g}, not {right.flatten()[row]:g}"
            yield Check("gradient's sum", float(off[row] and off[row] / allowed), detail)


def per_temperature(tau: float = 1.0, **_: Any) -> Tensor:
    return torch.tensor(max(1, 1 / tau))


GRADIENT = Bound(absolute=1e-5)

log_esp = FunctionRoutine(
    name="log_esp",
    oracle=log_esp_oracle,
    # Over flat scores log S_j is far larger than any score, and float32 cannot hold it to 4e-6.
    # `relative` allows two units in its last place.
    bound=Bound(absolute=4e-6, scale=one_plus_top_magnitudes, relative=2**-22),
    gradients=("x",),
    traffic=passes_over("x", 3),
    gradient_bound=GRADIENT,
    invariants=[
        gradient_is_a_share,
        invariants.shift("x", GRADIENT),
        invariants.permutation("x", GRADIENT),
    ],
    hard=hard_inputs("x"),
    variants=[*ours_and_published("log_esp", "topk"), Variant("torch", plain_log_esp)],
    workloads=workloads("x"),
)

topk_loss = FunctionRoutine(
    name="topk_loss",
    oracle=loss_oracle,
    bound=Bound(absolute=1e-5, relative=1e-5),
    gradients=("scores",),
    traffic=passes_over("scores", 3),
    gradient_bound=GRADIENT,
    second_derivative_bound=Bound(absolute=1e-5, scale=per_temperature),
    invariants=[
        invariants.shift("scores", GRADIENT),
        invariants.permutation("scores", GRADIENT, labels="target"),
    ],
    hard=hard_inputs("scores", "target", reduction="none"),
    variants=[
        *ours_and_published("smooth_topk_loss", "topk"),
        Variant("torch", plain_loss),
        compiled_function(plain_loss, "256x1000_k5"),
        Variant("cross_entropy", cross_entropy, role="reference"),
    ],
    # A mean would divide the gradients' errors by the number of rows.
    workloads=workloads("scores", "target", reduction="none"),
)
