"""gRDA."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradgauge import (
    Check,
    Evaluation,
    OptimizerRoutine,
    Variant,
    Workload,
    hard_histories,
    models,
    stepwise,
)

from ._compiled import compiled_optimizer
from ._real import language_model_parameters
from ._variants import EVERY_WIDTH, NEW_GRADIENTS, ours_and_published


def rule(
    weight: Tensor,
    grad: Tensor,
    state: dict[str, Any],
    lr: float = 0.01,
    c: float = 0.0,
    mu: float = 0.7,
) -> Tensor:
    t = state["step"] = state.get("step", 0) + 1
    accumulator: Tensor = state.get("accumulator", weight) - lr * grad
    threshold = state.get("threshold", 0.0) + c * lr ** (0.5 + mu) * (t**mu - (t - 1) ** mu)
    state.update(accumulator=accumulator, threshold=threshold)
    return torch.nn.functional.softshrink(accumulator, threshold)


def judge_zeros(evaluation: Evaluation) -> Iterator[Check]:
    """The zeros are the oracle's, except where |A| is within rounding of T."""
    dtype = evaluation.dtype
    eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    for index, (weight, (right, state)) in enumerate(
        zip(evaluation.value, evaluation.expected, strict=True)
    ):
        if state and weight.isfinite().all():
            size, threshold = state["accumulator"].abs(), state["threshold"]
            # A weight that the dtype cannot tell from 0 is unclear too.
            clear = (size - threshold).abs() > 4 * eps * size.max() + torch.finfo(
                dtype
            ).tiny * torch.finfo(dtype).eps
            wrong = (((weight == 0) != (right == 0)) & clear).nonzero()[:, 0].tolist()
            places = (
                f"weights[{index}][{i}] is {weight[i]:.9g}, should be {right[i]:.9g}" for i in wrong
            )
            yield Check.that("zeros", not wrong, next(places, ""))


def sgd(params: list[Tensor], lr: float, **_: float) -> torch.optim.SGD:
    return torch.optim.SGD(params, lr, foreach=True)


def plain_update(
    weights: Tensor, grads: Tensor, accumulator: Tensor, t: Tensor, lr: float, c: float, mu: float
) -> None:
    # The first step's weights are the accumulator's start.
    accumulator.copy_(weights.where(t == 1, accumulator) - lr * grads)
    threshold = c * lr ** (0.5 + mu) * t**mu
    weights.copy_(accumulator - accumulator.clamp(-threshold, threshold))


def traffic(weights: list[Tensor], **_: Any) -> int:
    """Gradients are read and weights written; the accumulator is both."""
    size = weights[0].element_size()
    return sum(map(Tensor.numel, weights)) * (2 * size + 2 * max(size, 4))


PRUNING = {"lr": 0.1, "c": 0.005, "mu": 0.6}
SMALL = models.random_parameters(models.many_small)

grda = OptimizerRoutine(
    name="grda",
    oracle=stepwise(rule),
    tolerance=1e-5,
    traffic=traffic,
    master_weight_key="accumulator",
    drift_baseline="published",
    judge=judge_zeros,
    hard=hard_histories(
        plain=PRUNING,
        full={"lr": 0.05, "c": 0.005, "mu": 0.7},
        as_sgd={"c": 0.0},
        all_pruned={"c": 100.0},
        slow_growth={"mu": 0.1},
    ),
    variants=[
        *ours_and_published("GRDA", "grda", triton=True),
        compiled_optimizer(plain_update, "resnet50"),
        Variant("torch_sgd", sgd, role="reference"),
    ],
    workloads=[
        Workload(
            "resnet50",
            models.random_parameters(models.resnet50),
            PRUNING,
            EVERY_WIDTH,
            threaded=True,
        ),
        Workload("1000x256", SMALL, PRUNING),
        Workload("1000x256_new_gradients", SMALL, PRUNING, scenario=NEW_GRADIENTS),
        Workload("gpt2", models.random_parameters(models.gpt2_small), PRUNING, tier="large"),
        Workload("distilgpt2", language_model_parameters, PRUNING, tier="large"),
    ],
)
