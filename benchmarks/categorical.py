"""The five jobs of a categorical distribution."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical
from torch.nn import functional

from gradgauge import (
    Bound,
    FunctionRoutine,
    HardInputs,
    SamplerRoutine,
    Variant,
    Workload,
    invariants,
    regimes,
)

from ._compiled import compiled_function
from ._scores import Maker, normal_scores, passes_over, real_scores, unmask_labels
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
    adapter = partial(call_method, method, options)
    return [
        *ours_and_published(
            "CategoricalPd", "drawing", adapter=adapter, triton=method in ("entropy", "neglogp")
        ),
        Variant("torch", peer),
    ]


def workloads(*names: str) -> list[Workload]:
    def sized(rows: int, classes: int, **settings: Any) -> Workload:
        return Workload(f"{rows}x{classes}", normal_scores(rows, classes, *names), **settings)

    return [
        sized(4096, 18, draws=100_000),
        sized(256, 1000, dtypes=EVERY_WIDTH),
        sized(64, 50_257, dtypes=WITH_BFLOAT16, threaded=True, tier="standard", draws=2048),
        Workload("distilgpt2", real_scores(*names), tier="large", draws=2048),
    ]


def hard_inputs(*names: str, choosing: bool = False) -> list[HardInputs]:
    def sized(rows: int, classes: int) -> Maker:
        return normal_scores(rows, classes, *names)

    every = ["ordinary", *regimes.SCALES, *regimes.VALUES, *regimes.LOGITS, *regimes.LAYOUTS]
    wide = ["ordinary", "offset", "peaked", "masked_inf"]
    of = partial(HardInputs, sized, vary=names[:1], repair=unmask_labels(*names))
    return [
        of((64, 100), regimes=every + ["one_row_masked"] * choosing),
        of((4, 150_000), regimes=wide, suffix="wide", dtypes=WITH_BFLOAT16, searched=False),
    ]


def hard_draws() -> list[HardInputs]:
    of = partial(HardInputs, partial(normal_scores, scores="logits"), vary=("logits",))
    values = [
        *regimes.SCALES,
        *regimes.VALUES,
        *regimes.LOGITS,
        "one_row_masked",
        "strided",
        "no_rows",
    ]
    return [
        # Enough draws to see a temperature that is 5% off.
        of((4096, 18), regimes=["ordinary"], draws=200_000),
        of((2048, 18), regimes=[*values, "fewest_columns"]),
        of(
            (1024, 131),
            regimes=["ordinary", "masked_inf", "offset"],
            suffix="medium",
            draws=50_000,
            searched=False,
        ),
        of(
            (16, 20_000),
            regimes=["masked_inf", "peaked"],
            suffix="wide",
            dtypes=WITH_BFLOAT16,
            draws=500,
            searched=False,
        ),
        # Enough masked classes to meet a random number that rounds to 0 in float16.
        of(
            (2048, 1000),
            regimes=["one_unmasked"],
            suffix="rare",
            dtypes=("float16",),
            draws=250_000,
            searched=False,
        ),
    ]


def torch_distribution(logits: Tensor) -> Categorical:
    return Categorical(logits=logits, validate_args=False)


def gumbel_max(logits: Tensor) -> Tensor:
    """The noise of `torch.nn.functional.gumbel_softmax`."""
    return (logits - torch.empty_like(logits).exponential_().log_()).argmax(-1)


def cross_entropy(logits: Tensor, actions: Tensor) -> Tensor:
    rows = logits.reshape(-1, logits.shape[-1])
    return functional.cross_entropy(rows, actions.flatten(), reduction="none").view(actions.shape)


def plain_entropy(logits: Tensor) -> Tensor:
    logs = logits.log_softmax(-1)
    return -(logs.exp() * logs).sum(-1)


VALUE, GRADIENT = Bound(absolute=1e-5, relative=1e-5), Bound(absolute=1e-5)

neglogp = FunctionRoutine(
    name="neglogp",
    oracle=neglogp_oracle,
    bound=VALUE,
    gradients=("logits",),
    traffic=passes_over("logits", 3),
    gradient_bound=GRADIENT,
    invariants=[
        invariants.shift("logits", GRADIENT),
        invariants.permutation("logits", GRADIENT, labels="actions"),
    ],
    hard=hard_inputs("logits", "actions"),
    variants=[
        *variants("neglogp", cross_entropy, reduction="none"),
        compiled_function(cross_entropy, "64x50257"),
    ],
    workloads=workloads("logits", "actions"),
)

entropy = FunctionRoutine(
    name="entropy",
    oracle=entropy_oracle,
    bound=VALUE,
    gradients=("logits",),
    traffic=passes_over("logits", 3),
    gradient_bound=GRADIENT,
    invariants=[invariants.shift("logits", GRADIENT), invariants.permutation("logits", GRADIENT)],
    hard=hard_inputs("logits"),
    variants=[
        *variants("entropy", lambda logits: torch_distribution(logits).entropy(), reduction="none"),
        compiled_function(plain_entropy, "64x50257"),
    ],
    workloads=workloads("logits"),
)

mode = FunctionRoutine(
    name="mode",
    oracle=mode_oracle,
    bound=Bound(),
    traffic=passes_over("logits", 1),
    hard=hard_inputs("logits", choosing=True),
    variants=variants("mode", lambda logits: logits.argmax(-1)),
    workloads=workloads("logits"),
)

sample = SamplerRoutine(
    name="sample",
    oracle=probabilities,
    traffic=passes_over("logits", 1),
    hard=hard_draws(),
    variants=variants("sample", lambda logits: torch_distribution(logits).sample()),
    workloads=workloads("logits"),
)

noise_mode = SamplerRoutine(
    name="noise_mode",
    oracle=probabilities,
    traffic=passes_over("logits", 1),
    hard=hard_draws(),
    variants=variants("noise_mode", gumbel_max),
    workloads=workloads("logits"),
)
