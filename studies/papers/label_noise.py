"""Berrada et al. 2018: the smooth top-k loss withstands label noise better than cross-entropy.

As in the paper, a noisy label is drawn anew from its group of k classes. Here the groups are the
pairs 0 and 1, 2 and 3, and so on, with k = 2.
"""

from collections.abc import Iterator

import pandas as pd
import torch
from matplotlib.figure import Figure

from gradgauge_impl import SmoothTopkSVM
from studies.papers import digits
from studies.papers.bands import draw_bands

NOISE, TOP1, TOP2 = "labels drawn anew (%)", "top-1 test accuracy (%)", "top-2 test accuracy (%)"
LOSSES = {"smooth top-2": SmoothTopkSVM(k=2), "cross-entropy": torch.nn.CrossEntropyLoss()}


def measure(seed: int) -> Iterator[dict[str, object]]:
    train, test = digits.split(seed)
    generator = torch.Generator().manual_seed(seed)
    lots = 100 * torch.rand(len(train.labels), generator=generator)
    redrawn = train.labels // 2 * 2 + torch.randint(2, train.labels.shape, generator=generator)
    for noise in (0, 25, 50, 75, 100):
        noisy = train._replace(labels=redrawn.where(lots < noise, train.labels))
        for method, loss in LOSSES.items():
            model = digits.network(seed)
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
            digits.fit(model, optimizer, loss, noisy, 200, 128)
            accuracies = {TOP1: digits.accuracy(model, test), TOP2: digits.accuracy(model, test, 2)}
            yield {"method": method, NOISE: noise, **accuracies}


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    return table.pivot_table([TOP1, TOP2], NOISE, "method")


def draw(figure: Figure, table: pd.DataFrame) -> None:
    for axes, accuracy in zip(figure.subplots(1, 2), (TOP1, TOP2), strict=True):
        draw_bands(axes, table, NOISE, NOISE, accuracy)
        axes.legend(frameon=False)
