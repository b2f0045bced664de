"""The five jobs of a categorical distribution."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical
from torch.nn import functional

from gradgauge import Bound, FunctionRoutine, SamplerRoutine, Variant, Workload

from ._scores import normal_scores, real_scores
from ._variants import EVERY_WIDTH, WITH_BFLOAT16, ours_and_published


def log_probabilities(logits: Tensor) -> Tensor:
    shifted = logits - logits.detach().amax(-1, keepdim=True)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def probabilities(logits: Tensor) -> Tensor:
    return log_probabilities(logits).exp()


def neglogp_oracle(logits: Tensor, actions: Tensor) -> Tensor:
    values = -log_probabilities(logits).gather(-1, actions[..., None])[..., 0]
    return values.masked_fill(values == math.inf, math.inf)


def entropy_oracle(logits: Tensor) -> Tensor:
    logs = log_probabilities(logits)
    return -(logs.exp() * logs.masked_fill(logits == -math.inf, 0)).sum(-1)


def mode_oracle(logits: Tensor) -> Tensor:
    best = logits.amax(-1, keepdim=True)
    places = torch.arange(logits.shape[-1]).where(logits == best, logits.shape[-1])
    return places.amin(-1).where(best[..., 0] > -math.inf, -1)


def call_method(
    method: str,
    options: dict[str, Any],
    distribution: Callable[..., Any],
    logits: Tensor,
    **given: Tensor,
) -> Any:
    return getattr(distribution(logits), method)(**given, **options)


def variants(method: str, peer: Callable[..., Tensor], **options: Any) -> list[Variant]:
    through = partial(call_method, method, options)
    return [*ours_and_published("CategoricalPd", through=through), Variant("torch", peer)]


def workloads(*names: str) -> list[Workload]:
    def sized(rows: int, classes: int, **settings: Any) -> Workload:
        return Workload(f"{rows}x{classes}", normal_scores(rows, classes, *names), **settings)

    return [
        sized(4096, 18, draws=100_000),
        sized(256, 1000, dtypes=EVERY_WIDTH),
        sized(64, 50_257, dtypes=WITH_BFLOAT16, threaded=True, tier="standard", draws=2048),
        Workload("distilgpt2", real_scores(*names), tier="large", draws=2048),
    ]


def torch_distribution(logits: Tensor) -> Categorical:
    return Categorical(logits=logits, validate_args=False)


def gumbel_max(logits: Tensor) -> Tensor:
    """The noise of `torch.nn.functional.gumbel_softmax`."""
    return (logits - torch.empty_like(logits).exponential_().log_()).argmax(-1)


def cross_entropy(logits: Tensor, actions: Tensor) -> Tensor:
    rows = logits.reshape(-1, logits.shape[-1])
    return functional.cross_entropy(rows, actions.flatten(), reduction="none").view(actions.shape)


VALUE, GRADIENT = Bound(absolute=1e-5, relative=1e-5), Bound(absolute=1e-5)

neglogp = FunctionRoutine(
    name="neglogp",
    oracle=neglogp_oracle,
    bound=VALUE,
    gradients=("logits",),
    gradient_bound=GRADIENT,
    variants=variants("neglogp", cross_entropy, reduction="none"),
    workloads=workloads("logits", "actions"),
)

entropy = FunctionRoutine(
    name="entropy",
    oracle=entropy_oracle,
    bound=VALUE,
    gradients=("logits",),
    gradient_bound=GRADIENT,
    variants=variants(
        "entropy", lambda logits: torch_distribution(logits).entropy(), reduction="none"
    ),
    workloads=workloads("logits"),
)

mode = FunctionRoutine(
    name="mode",
    oracle=mode_oracle,
    bound=Bound(),
    variants=variants("mode", lambda logits: logits.argmax(-1)),
    workloads=workloads("logits"),
)

sample = SamplerRoutine(
    name="sample",
    oracle=probabilities,
    variants=variants("sample", lambda logits: torch_distribution(logits).sample()),
    workloads=workloads("logits"),
)

noise_mode = SamplerRoutine(
    name="noise_mode",
    oracle=probabilities,
    variants=variants("noise_mode", gumbel_max),
    workloads=workloads("logits"),
)
