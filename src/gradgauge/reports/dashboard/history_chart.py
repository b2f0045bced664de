"""A history as a chart."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from gradgauge.metrics.definitions import in_unit, label
from gradgauge.reports.dashboard.history import History, Series
from gradgauge.reports.style import colour, to_svg

_MOST_MARKED_POINTS = 80
_RED, _GREY = "#b03a00", "#767676"
# Shares of the chart's height. Below the axis's zero, and above its largest value.
_BOTTOM, _TOP = 0.03, 0.97


class HistoryCanvas:
    """Draws each history on the same figure, because making one costs more than drawing it."""

    def __init__(self) -> None:
        self._figure = Figure(figsize=(4.8, 2.5))
        self._axes = self._figure.add_axes((0.17, 0.18, 0.76, 0.8))
        self._axes.set_xlabel("commit")
        self._axes.xaxis.set_label_coords(0.5, -0.14)
        self._axes.yaxis.set_label_coords(-0.175, 0.5)
        self._axes.grid(False, axis="x")
        self._axes.set_title("", y=1)  # Or each drawing would lay the axes out once more.

    def draw(self, history: History) -> str:
        axes, key, count = self._axes, history.key, len(history.axis)
        for artist in [*axes.lines, *axes.collections, *axes.texts]:
            artist.remove()
        axes.set_xlim(-0.5 - count / 100, count - 0.5 + count / 100)
        ticks = np.unique(np.linspace(0, count - 1, 5).round().astype(int))
        axes.set_xticks(ticks, [history.axis[tick].label for tick in ticks], size=8)
        values = np.concatenate([series.values for series in history.series])
        self._scale(values)
        floor = -np.inf if (values < 0).any() else 0
        axes.yaxis.set_major_formatter(
            FuncFormatter(lambda y, _: in_unit(y, key.unit) if y >= floor else "")
        )
        axes.set_ylabel(label(key.metric, key.unit))

        seen = set()
        for series in history.series:
            self._draw_series(series, count)
            if series.variant in seen:
                self._along_axis([series.first - 0.5] * 2, [0, 1], color=_GREY, ls="--", lw=1)
            seen.add(series.variant)
        for change in history.changes:
            shade = colour(change.variant)
            self._along_axis([change.place] * 2, [0, 1], color=shade, ls=":", lw=1.2)
            marker = "^" if change.factor > 1 else "v"
            axes.plot(change.place, change.step.after, marker, color=shade, mec="black", ms=8)
        return to_svg(self._figure)

    def _scale(self, values: Any) -> None:
        axes, values = self._axes, values[np.isfinite(values)]
        low, high = (values.min(), values.max()) if len(values) else (0.0, 1.0)
        if low > 0 and high > 20 * low:
            axes.set_yscale("log")
            margin = (high / low) ** 0.12
            axes.set_ylim(low / margin, high * margin)
            axes.yaxis.set_major_locator(LogLocator(numticks=5))
        else:
            axes.set_yscale("linear")
            low, high = min(low, 0), max(high, 0) or 1
            axes.set_ylim(low - 0.1 * (high - low), high + 0.15 * (high - low))
            axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.yaxis.set_minor_locator(NullLocator())

    def _draw_series(self, series: Series, count: int) -> None:
        axes, shade, places = self._axes, colour(series.variant), np.arange(count)
        known = np.isfinite(series.values)
        # A point between two gaps has no line to show it.
        alone = known & ~np.append(known[1:], False) & ~np.append(False, known[:-1])
        marked: Any = known if count <= _MOST_MARKED_POINTS else alone
        axes.add_line(
            Line2D(places, series.values, color=shade, lw=1.2, marker="o", ms=3.5, markevery=marked)
        )
        if np.isfinite(series.lows).any():
            stems = np.stack([series.lows, series.highs, np.full(count, np.nan)], 1).ravel()
            axes.add_line(
                Line2D(
                    places.repeat(3),
                    stems,
                    color=shade,
                    lw=3 if marked is known else 0.8,
                    alpha=0.3,
                )
            )
        if len(series.failed):
            self._along_axis(
                series.failed,
                [_TOP] * len(series.failed),
                ls="",
                marker="X",
                ms=8,
                color=_RED,
                mec=shade,
            )
        if len(series.unavailable):
            bottom = [_BOTTOM] * len(series.unavailable)
            self._along_axis(
                series.unavailable, bottom, ls="", marker="s", ms=5, mfc="white", mec=shade
            )

    def _along_axis(self, places: Any, heights: Any, **style: Any) -> None:
        line = Line2D(places, heights, transform=self._axes.get_xaxis_transform(), **style)
        self._axes.add_line(line)
