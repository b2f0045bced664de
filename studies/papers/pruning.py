"""Chao et al. 2020: gRDA reaches high sparsity at about the accuracy of SGD."""

import copy
from collections.abc import Iterator

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from gradgauge_impl import GRDA
from studies.papers import digits
from studies.papers.bands import draw_bands

SPARSITY, ACCURACY = "weights that are zero (%)", "test accuracy (%)"


def measure(seed: int) -> Iterator[dict[str, object]]:
    train, test = digits.split(seed)
    dense = digits.network(seed)
    digits.fit(dense, torch.optim.SGD(dense.parameters(), 0.1), cross_entropy, train, 100, 32)
    for c in (0.0, 0.005, 0.01, 0.02, 0.05, 0.1):
        model = digits.network(seed)
        optimizer = GRDA(model.parameters(), lr=0.1, c=c, mu=0.55)
        digits.fit(model, optimizer, cross_entropy, train, 100, 32)
        sparsity = optimizer.sparsity()
        for method, each in (
            ("gRDA", model),
            ("SGD, smallest weights cut", _cut(dense, sparsity)),
            ("SGD, dense", dense),
        ):
            yield {
                "method": method,
                "c": c,
                SPARSITY: 100 * sparsity,
                ACCURACY: digits.accuracy(each, test),
            }


def _cut(model: torch.nn.Module, sparsity: float) -> torch.nn.Module:
    weights, pruned = parameters_to_vector(model.parameters()).detach(), copy.deepcopy(model)
    smallest = weights.abs().argsort()[: round(sparsity * len(weights))]
    vector_to_parameters(weights.index_fill(0, smallest, 0), pruned.parameters())
    return pruned


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    means = table.pivot_table(ACCURACY, "c", "method")
    return means.assign(sparsity=table.groupby("c")[SPARSITY].mean())


def draw(figure: Figure, table: pd.DataFrame) -> None:
    axes = figure.subplots()
    draw_bands(axes, table, "c", SPARSITY, ACCURACY)
    axes.legend(frameon=False)
