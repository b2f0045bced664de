"""Several implementations of a function across the values of one size: a table and a chart."""

from collections.abc import Callable, Iterable

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from gradgauge.metrics.definitions import METRICS
from gradgauge.numerics.checks import WORST
from gradgauge.reports.style import Tags, chart_style, colours, to_svg

# The figures of a sweep, with their headings.
COLUMNS = {
    "forward_time": "forward time",
    "backward_time": "backward time",
    "peak_memory": "peak memory",
    "error": "relative error",
}


def swept(cases: pd.DataFrame) -> pd.DataFrame:
    """Return the cases that belong to a sweep, in the order of their size."""
    return cases[cases.swept != ""].sort_values("swept_size", kind="stable")


def chart(cases: pd.DataFrame) -> str:
    """Draw each figure against the size, with a row of panels for each dtype and device."""
    places = list(cases.groupby(["dtype", "device", "threads"], sort=False))
    shades, tags = colours(cases.variant.unique()), Tags()
    with chart_style():
        figure = Figure(figsize=(13, 3.2 * len(places)), layout="constrained")
        panels = figure.subplots(len(places), len(COLUMNS), squeeze=False)
        for ((dtype, device, threads), own), row in zip(places, panels, strict=True):
            for (metric, heading), axes in zip(COLUMNS.items(), row, strict=True):
                drawn = own[(own[metric] > 0) & (own[metric] < WORST)]
                for variant, line in drawn.groupby("variant", sort=False):
                    sizes, shade = line.swept_size.astype(float), shades[str(variant)]
                    style = {"color": shade, **tags.of(variant=str(variant))}
                    axes.plot(sizes, line[metric], "o-", label=str(variant), **style)
                    wrong = line.status == "failed"
                    axes.plot(sizes[wrong], line[metric][wrong], "X", ms=11, mec="k", **style)
                place = f"{dtype}, {device}{f', {threads} threads' * (threads != 1)}"
                axes.set(title=f"{heading} ({place})", xlabel=own.swept.iloc[0], xscale="log")
                _label(axes, own.swept_size.unique(), drawn[metric], METRICS[metric].format)
        pairs = (axes.get_legend_handles_labels() for axes in panels.flat)
        key = {
            name: line for lines, names in pairs for line, name in zip(lines, names, strict=True)
        }
        figure.legend(key.values(), key, loc="outside upper center", ncols=6, frameon=False)
        return tags.applied(to_svg(figure))


def _label(
    axes: Axes, sizes: Iterable[int], values: "pd.Series[float]", wording: Callable[[float], str]
) -> None:
    ticks = [int(size) for size in sizes]
    axes.set_xticks(ticks, [f"{size:,}" for size in ticks])
    if not len(values):
        axes.set_yticks([])
    elif values.max() > 8 * values.min():
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(
            LogLocator(subs=(1, 3)[: 1 + (values.max() < 100 * values.min())])
        )
    else:
        axes.set_ylim(0, 1.15 * values.max())
    axes.yaxis.set_major_formatter(lambda value, _: wording(value) if value else "0")
    axes.minorticks_off()
