"""Hard inputs for optimizers: small weights, and their gradients step by step."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from gradgauge.core.call import Inputs
from gradgauge.declarations import regimes
from gradgauge.declarations.hard import HardInputs

SHORT, LONG = (20, 101), (2000, 256)
# Beyond the size at which kernels split a tensor, and no multiple of any chunk.
WIDE = (3, 70_001)


def history(
    steps: int,
    size: int,
    *,
    scheduled: bool = False,
    missing: bool = False,
    also: tuple[int, ...] = (),
) -> Callable[[torch.Generator], Inputs]:
    def make(generator: torch.Generator) -> Inputs:
        sizes = (size, 3, 17, *also) if missing else (size, *also)
        inputs: Inputs = {
            "weights": [0.02 * torch.randn(n, generator=generator) for n in sizes],
            "history": [0.01 * torch.randn(steps, n, generator=generator) for n in sizes],
        }
        if scheduled:  # Warm-up from 0, then a cosine.
            progress = torch.arange(steps) / steps
            inputs["lr_factors"] = (
                (10 * progress).clamp_max(1) * (1 + (math.pi * progress).cos()) / 2
            )
        if missing:
            inputs["skipped"] = torch.rand(steps, len(sizes), generator=generator) < 0.3
            inputs["skipped"][: steps // 4, -1] = True  # A late first gradient.
        return inputs

    return make


def hard_histories(
    plain: Mapping[str, Any], full: Mapping[str, Any], **single_options: Mapping[str, Any]
) -> list[HardInputs]:
    """Make hard gradient histories for an `OptimizerRoutine`.

    They cover every scale and kind of value, missing gradients, a learning-rate schedule, a long
    tensor and runs of 2,000 steps.

    Args:
        plain: The optimizer's simplest options.
        full: Options that switch on all of its state.
        **single_options: Further options, each tried under its keyword on top of `plain`.

    Returns:
        A list to pass to the routine as `hard`.

    >>> hard_histories({}, {"momentum": 0.9}, decay={"weight_decay": 0.1})[1].options
    {'momentum': 0.9}
    """
    of = partial(HardInputs, vary=("history",))
    values = [*regimes.SCALES, *regimes.VALUES, "steady", "one_row", "fewest_columns"]
    long = partial(of, shape=LONG, dtypes=("float32", "bfloat16"), searched=False)
    return [
        of(history, SHORT, regimes=["ordinary", *values], options=plain),
        of(history, SHORT, regimes=["ordinary", *values], options=full, suffix="full"),
        of(history, WIDE, regimes=["ordinary"], options=full, suffix="wide", searched=False),
        HardInputs(history, SHORT, ("weights",), ["strided", "zeros", "large"], full, "weights"),
        of(
            partial(history, missing=True),
            SHORT,
            regimes=["ordinary"],
            options=full,
            suffix="missing",
        ),
        of(
            partial(history, scheduled=True),
            SHORT,
            regimes=["ordinary"],
            options=full,
            suffix="scheduled",
        ),
        *(
            of(history, SHORT, regimes=["ordinary"], options={**plain, **options}, suffix=name)
            for name, options in single_options.items()
        ),
        long(history, regimes=["ordinary", "steady", "vanishing"], options=plain, suffix="long"),
        long(history, regimes=["steady"], options=full, suffix="long_full"),
        long(
            partial(history, scheduled=True),
            regimes=["ordinary"],
            options=full,
            suffix="long_scheduled",
        ),
    ]
