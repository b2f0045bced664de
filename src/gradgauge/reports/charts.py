"""One chart for each routine: its variants' time, memory and error, case by case."""

from collections.abc import Callable

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from gradgauge.cases import Setting
from gradgauge.grading.checks import WORST
from gradgauge.reports import figures
from gradgauge.reports.style import chart_style, colour, to_svg
from gradgauge.reports.summary import Line, setting_label

_PANELS: dict[str, tuple[str, Callable[[float], str]]] = {
    "time": ("time for one call", figures.seconds),
    "peak_memory": ("peak tensor memory", figures.size),
    "error": ("error against the oracle", lambda value: f"{value:.0e}"),
}


def routine_chart(groups: dict[Setting, list[Line]]) -> str | None:
    """An SVG element, or None if nothing was measured."""
    groups = {s: lines for s, lines in groups.items() if any(line.result.metrics for line in lines)}
    if not groups:
        return None
    variants = list(
        dict.fromkeys(line.result.variant for lines in groups.values() for line in lines)
    )
    with chart_style():
        height = 1.1 + len(groups) * (0.16 + 0.07 * len(variants))
        figure = Figure(figsize=(11, height), layout="constrained")
        panels = figure.subplots(1, len(_PANELS), sharey=True)
        for axes, metric in zip(panels, _PANELS, strict=True):
            _draw_panel(axes, metric, list(groups.values()), variants)
        panels[0].set_yticks(range(len(groups)), [setting_label(setting) for setting in groups])
        panels[0].set_ylim(len(groups) - 0.5, -0.5)
        handles = [Line2D([], [], color=colour(v), marker="o", ls="", label=v) for v in variants]
        handles.append(Line2D([], [], color="black", marker="X", ls="", label="outside its bound"))
        figure.legend(
            handles=handles, loc="outside upper center", ncols=len(handles), frameon=False
        )
        return to_svg(figure)


def _draw_panel(axes: Axes, metric: str, groups: list[list[Line]], variants: list[str]) -> None:
    title, wording = _PANELS[metric]
    values = []
    for row, lines in enumerate(groups):
        if row % 2:
            axes.axhspan(row - 0.5, row + 0.5, color="#f5f5f5", zorder=0, linewidth=0)
        for result in (line.result for line in lines if metric in line.result.metrics):
            measured, shade = result.metrics[metric], colour(result.variant)
            y = row + 0.8 * ((variants.index(result.variant) + 0.5) / len(variants) - 0.5)
            if 0 < measured.value < WORST:
                values.append(measured.value)
                axes.plot(
                    measured.value,
                    y,
                    "X" if result.status == "failed" else "o",
                    color=shade,
                    ms=5.5,
                )
                if measured.low is not None and measured.high is not None:
                    axes.plot([measured.low, measured.high], [y, y], color=shade, linewidth=1.2)
            else:  # A log axis has no place for these, so write them at its ends.
                x, side, text = (
                    (0.99, "right", "unbounded") if measured.value else (0.01, "left", "0")
                )
                axes.text(x, y, text, color=shade, ha=side, va="center", weight="bold", size=8,
                          transform=axes.get_yaxis_transform())  # fmt: skip
    axes.set_xlabel(title)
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
