"""Scores over classes, for top-k and the categorical routines."""

from collections.abc import Callable

import torch

from gradgauge import Inputs

from . import _real

Maker = Callable[[torch.Generator], Inputs]


def normal_scores(rows: int, classes: int, scores: str, labels: str | None = None) -> Maker:
    """N(0, 2^2) under the name `scores`, and uniform class indices under the name `labels`."""

    def make(generator: torch.Generator) -> Inputs:
        inputs = {scores: 2 * torch.randn(rows, classes, generator=generator)}
        if labels is not None:
            inputs[labels] = torch.randint(classes, (rows,), generator=generator)
        return inputs

    return make


def real_scores(scores: str, labels: str | None = None) -> Maker:
    """distilgpt2's logits at 64 places in a text, and the tokens that followed."""

    def make(_: torch.Generator) -> Inputs:
        logits, tokens = _real.language_model_logits()
        return {scores: logits} if labels is None else {scores: logits, labels: tokens}

    return make


def unmask_labels(scores: str, labels: str | None = None) -> Callable[[Inputs], Inputs]:
    """A masked label has no agreed gradient, so move it to the row's best class."""

    def repair(inputs: Inputs) -> Inputs:
        if labels is None:
            return inputs
        masked = inputs[scores].gather(-1, inputs[labels][..., None])[..., 0] < -0.99e9
        return inputs | {labels: inputs[scores].argmax(-1).where(masked, inputs[labels])}

    return repair


def passes_over(scores: str, passes: int) -> Callable[..., int]:
    """Traffic: one pass to read the scores; with a gradient, two more to read them and write it."""
    return lambda **inputs: passes * int(inputs[scores].nbytes)
