"""One chart for each routine: its variants' time, memory and error, case by case."""

import math

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from gradgauge.accuracy.checks import WORST
from gradgauge.metrics.definitions import METRICS
from gradgauge.reports.style import chart_style, colour, to_svg
from gradgauge.reports.summary import setting_label

_PANELS = {
    "time": "time for one call",
    "peak_memory": "peak tensor memory",
    "error": "error against the oracle",
}


def routine_chart(cases: pd.DataFrame) -> str | None:
    """An SVG element, or None if nothing was measured."""
    cases = cases.dropna(subset=list(_PANELS), how="all")
    if not len(cases):
        return None
    cases = cases.assign(label=list(map(setting_label, cases.itertuples())))
    labels, variants = list(cases.label.unique()), list(cases.variant.unique())
    with chart_style():
        height = 1.1 + len(labels) * (0.16 + 0.07 * len(variants))
        figure = Figure(figsize=(11, height), layout="constrained")
        panels = figure.subplots(1, len(_PANELS), sharey=True)
        for axes, metric in zip(panels, _PANELS, strict=True):
            _draw_panel(axes, metric, cases, labels, variants)
        panels[0].set_yticks(range(len(labels)), labels)
        panels[0].set_ylim(len(labels) - 0.5, -0.5)
        handles = [Line2D([], [], color=colour(v), marker="o", ls="", label=v) for v in variants]
        handles.append(Line2D([], [], color="black", marker="X", ls="", label="outside its bound"))
        if (cases.error.notna() & (cases.status == "unchecked")).any():
            handles.append(Line2D([], [], c="black", mfc="w", marker="o", ls="", label="unchecked"))
        figure.legend(
            handles=handles, loc="outside upper center", ncols=len(handles), frameon=False
        )
        return to_svg(figure)


def _draw_panel(
    axes: Axes, metric: str, cases: pd.DataFrame, labels: list[str], variants: list[str]
) -> None:
    values, wording = [], "{:.0e}".format if metric == "error" else METRICS[metric].format
    for row in range(1, len(labels), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f5f5f5", zorder=0, linewidth=0)
    for case in cases.to_dict("records"):
        value, shade = case[metric], colour(case["variant"])
        offset = (variants.index(case["variant"]) + 0.5) / len(variants) - 0.5
        y = labels.index(case["label"]) + 0.8 * offset
        if 0 < value < WORST:
            values.append(value)
            unchecked = metric == "error" and case["status"] == "unchecked"
            marker = "X" if case["status"] == "failed" else "o"
            axes.plot(value, y, marker, color=shade, mfc="white" if unchecked else shade, ms=5.5)
            if metric == "time":
                axes.plot([case["low"], case["high"]], [y, y], color=shade, linewidth=1.2)
        elif not math.isnan(value):  # A log axis has no place for these, so write them at its ends.
            x, side, text = (0.99, "right", "unbounded") if value else (0.01, "left", "0")
            axes.text(x, y, text, color=shade, ha=side, va="center", weight="bold", size=8,
                      transform=axes.get_yaxis_transform())  # fmt: skip
    axes.set_xlabel(_PANELS[metric])
    axes.grid(False, axis="y")
    axes.tick_params(axis="y", length=0)
    if not values:
        axes.set_xticks([])
        return
    axes.set_xscale("log")
    axes.set_xlim(min(values) / 4, max(values) * 4)
    axes.xaxis.set_major_locator(LogLocator(numticks=6))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: wording(value)))
