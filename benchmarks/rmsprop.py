"""RMSprop."""

from typing import Any

import torch
from torch import Tensor

from gradgauge import OptimizerRoutine, Variant, Workload, hard_histories, models, stepwise

from ._compiled import compiled_optimizer
from ._real import language_model_parameters
from ._variants import EVERY_WIDTH, NEW_GRADIENTS, WITH_BFLOAT16, ours_and_published


def rule(
    weight: Tensor,
    grad: Tensor,
    state: dict[str, Any],
    lr: float = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0,
    momentum: float = 0,
    centered: bool = False,
    maximize: bool = False,
    master_weights: bool = False,
) -> Tensor:
    state["step"] = state.get("step", 0) + 1
    if master_weights:
        weight = state.get("master_weight", weight)
    g = (-grad if maximize else grad) + weight_decay * weight
    if centered:
        # Equal to E[g^2] - E[g]^2, which under a steady gradient cancels even in float64.
        mean = state.get("grad_avg", 0.0)
        derived = torch.as_tensor(state.get("square_avg", 0.0) - mean**2).clamp_min(0)
        before = state.get("variance", derived)
        spread = state["variance"] = alpha * (before + (1 - alpha) * (g - mean) ** 2)
        state["grad_avg"] = mean + (1 - alpha) * (g - mean)
        state["square_avg"] = spread + state["grad_avg"] ** 2
    else:
        spread = state["square_avg"] = alpha * state.get("square_avg", 0.0) + (1 - alpha) * g**2
    direction: Tensor = g / (spread.sqrt() + eps)
    if momentum > 0:
        direction = state["momentum_buffer"] = (
            momentum * state.get("momentum_buffer", 0.0) + direction
        )
    weight = weight - lr * direction
    if master_weights:
        state["master_weight"] = weight
    return weight


def plain_update(weights: Tensor, grads: Tensor, square_avg: Tensor, _t: Tensor) -> None:
    square_avg.mul_(0.99).addcmul_(grads, grads, value=0.01)
    weights.addcdiv_(grads, square_avg.sqrt() + 1e-8, value=-1e-2)


def traffic(weights: list[Tensor], momentum: float = 0, centered: bool = False, **_: Any) -> int:
    """Gradients are read; weights and state are read and written."""
    states, size = 1 + centered + (momentum > 0), weights[0].element_size()
    return sum(map(Tensor.numel, weights)) * (3 * size + 2 * states * max(size, 4))


CENTERED = {"centered": True, "momentum": 0.9}
ONLY_OURS = ("master_weights",)
RESNET50, GPT2, SMALL = map(
    models.random_parameters, (models.resnet50, models.gpt2_small, models.many_small)
)

rmsprop = OptimizerRoutine(
    name="rmsprop",
    oracle=stepwise(rule),
    tolerance=1e-5,
    traffic=traffic,
    master_weight_key="master_weight",
    drift_baseline="torch",
    hard=hard_histories(
        plain={},
        full={**CENTERED, "lr": 1e-3},
        centered={"centered": True},
        momentum={"momentum": 0.9},
        decay={"weight_decay": 0.1},
        maximize={"maximize": True, "weight_decay": 0.1},
        alpha_and_eps={"alpha": 0.5, "eps": 1e-3},
        master={"master_weights": True, "lr": 1e-5, "weight_decay": 0.1},
        master_full={"master_weights": True, **CENTERED},
    ),
    variants=[
        *ours_and_published(
            "FusedRMSprop", "rmsprop", unpublished_options=("maximize", *ONLY_OURS), triton=True
        ),
        Variant("torch", torch.optim.RMSprop, {"foreach": False}, unsupported_options=ONLY_OURS),
        Variant(
            "torch_foreach", torch.optim.RMSprop, {"foreach": True}, unsupported_options=ONLY_OURS
        ),
        compiled_optimizer(plain_update, "resnet50"),
        Variant(
            "torch_npu",
            "torch_npu.optim:NpuFusedRMSprop",
            unsupported_options=("maximize", *ONLY_OURS),
            devices=("npu",),
            dtypes=("float32", "float16"),
        ),
    ],
    workloads=[
        Workload("resnet50", RESNET50, dtypes=EVERY_WIDTH, threaded=True),
        Workload("resnet50_centered", RESNET50, CENTERED, WITH_BFLOAT16, tier="standard"),
        Workload("1000x256", SMALL),
        Workload("1000x256_centered", SMALL, CENTERED),
        Workload("1000x256_new_gradients", SMALL, scenario=NEW_GRADIENTS),
        Workload("gpt2", GPT2, tier="large"),
        Workload("distilgpt2", language_model_parameters, {"lr": 1e-4}, tier="large"),
    ],
)
