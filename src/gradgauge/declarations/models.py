"""Weights and gradients in the shapes of well-known models."""

from collections.abc import Callable

import torch

from gradgauge.core.call import Inputs

Shapes = list[tuple[int, ...]]


def resnet50() -> Shapes:
    """He et al. 2016: 161 tensors, 25,557,032 values."""

    def convolution_and_norm(inputs: int, outputs: int, kernel: int) -> Shapes:
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]

    shapes, channels = convolution_and_norm(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution_and_norm(channels, width, 1)
            shapes += convolution_and_norm(width, width, 3)
            shapes += convolution_and_norm(width, 4 * width, 1)
            if block == 0:
                shapes += convolution_and_norm(channels, 4 * width, 1)
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]


def gpt2_small() -> Shapes:
    """Radford et al. 2019: 148 tensors, 124,439,808 values."""
    width = 768
    norm: Shapes = [(width,), (width,)]
    attention: Shapes = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    feed_forward: Shapes = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return [(50_257, width), (1024, width), *(norm + attention + norm + feed_forward) * 12, *norm]


def many_small() -> Shapes:
    """1,000 tensors of 256 values, on which the cost for each tensor shows."""
    return [(256,)] * 1000


def random_parameters(shapes: Callable[[], Shapes]) -> Callable[[torch.Generator], Inputs]:
    """Make an optimizer's inputs: normal weights and gradients in the given shapes.

    Args:
        shapes: A function that returns the shapes, such as `resnet50`.

    Returns:
        A function to pass to `Workload` as `make`.

    >>> len(random_parameters(many_small)(torch.Generator())["grads"])
    1000
    """

    def make(generator: torch.Generator) -> Inputs:
        return {
            name: [torch.empty(shape).normal_(0, spread, generator=generator) for shape in shapes()]
            for name, spread in (("weights", 0.02), ("grads", 0.01))
        }

    return make
