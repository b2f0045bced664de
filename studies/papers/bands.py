"""A line for the mean over seeds, in a band from the least to the most."""

import pandas as pd
from matplotlib.axes import Axes

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#666666")


def draw_bands(axes: Axes, table: pd.DataFrame, level: str, x: str, y: str) -> None:
    """A line for each `method`, with a point for each value of `level`."""
    for shade, (method, rows) in zip(_COLOURS, table.groupby("method", sort=False), strict=False):
        groups = rows.groupby(level)
        places = groups[x].mean()
        axes.plot(places, groups[y].mean(), ".-", color=shade, label=str(method))
        axes.fill_between(places, groups[y].min(), groups[y].max(), color=shade, alpha=0.15, lw=0)
    axes.set(xlabel=x, ylabel=y)
