"""A small network on scikit-learn's digits (Alpaydin and Kaynak 1998, from the UCI repository)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

_TRAINING_IMAGES = 1200


class Images(NamedTuple):
    pixels: Tensor
    labels: Tensor


def split(seed: int) -> tuple[Images, Images]:
    """1,200 images to train on and 597 to test."""
    pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    train, test = (
        Images(pixels[rows].float() / 16, labels[rows]) for rows in order.split(_TRAINING_IMAGES)
    )
    return train, test


def network(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))


def fit(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss: Callable[[Tensor, Tensor], Tensor],
    images: Images,
    epochs: int,
    batch: int,
) -> None:
    for _ in range(epochs):
        for rows in torch.randperm(len(images.labels)).split(batch):
            optimizer.zero_grad()
            loss(model(images.pixels[rows]), images.labels[rows]).backward()
            optimizer.step()


def accuracy(model: nn.Module, images: Images, top: int = 1) -> float:
    """In percent."""
    hits = model(images.pixels).topk(top).indices == images.labels[:, None]
    return 100 * float(hits.any(1).float().mean())
