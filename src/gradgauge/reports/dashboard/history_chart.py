"""The chart of one series across commits. It has its own axis, so that a small change shows."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.lines import Line2D

from gradgauge.metrics.definitions import in_unit
from gradgauge.reports.dashboard.history import History
from gradgauge.reports.dashboard.plots import Canvas, Plot

_MOST_MARKED_POINTS = 80
_RED, _GREY = "#b03a00", "#767676"
_BOTTOM, _TOP = 0.03, 0.97  # Shares of the chart's height, for what has no value.


def history_chart(canvas: Canvas, history: History, shade: str) -> Plot:
    key, count, places, values = history.key, len(history.axis), history.places, history.values
    axes, wording = canvas.start("commit", history.label), partial(in_unit, unit=key.unit)
    canvas.scale("x", [0, 1], str)
    axes.set_xlim(-0.5 - count / 100, count - 0.5 + count / 100)
    ticks = np.unique(np.linspace(0, count - 1, count if count < 6 else 4).round().astype(int))
    axes.set_xticks(ticks, [history.axis[tick].label for tick in ticks], size=8)
    clear = values[~history.noisy] if (~history.noisy).sum() > 1 else values
    paired = key.source == "compare"
    canvas.scale("y", [*clear, *[0.95, 1.05] * paired], wording, least=0.05)

    def along_axis(x: Any, heights: Any, **style: Any) -> None:
        axes.add_line(Line2D(x, heights, transform=axes.get_xaxis_transform(), **style))

    few = count <= _MOST_MARKED_POINTS
    if few:
        stems = np.stack([history.lows, history.highs, np.full(len(places), np.nan)], 1).ravel()
        axes.add_line(Line2D(places.repeat(3), stems, color=shade, lw=3, alpha=0.3))
    for part in np.split(np.arange(len(places)), history.breaks):
        line = np.full(count, np.nan)
        line[places[part]] = np.where(history.noisy[part], np.nan, values[part])
        known = np.isfinite(line)
        # A point between two gaps has no line to show it.
        alone = known & ~np.append(known[1:], False) & ~np.append(False, known[:-1])
        marked: Any = known if few or paired else alone
        style: dict[str, Any] = {"ls": "" if paired else "-", "marker": "o", "ms": 3.5}
        axes.add_line(
            Line2D(np.arange(count), line, color=shade, lw=1.2, markevery=marked, **style)
        )
    for index in history.breaks:
        along_axis([places[index] - 0.5] * 2, [0, 1], color=_GREY, ls="--", lw=1)
    if paired:
        axes.add_line(Line2D([-count, 2 * count], [1, 1], color=_GREY, lw=1))

    bottom, top = (axes.transAxes + axes.transData.inverted()).transform([[0, _BOTTOM], [0, _TOP]])[
        :, 1
    ]
    heights = np.where(history.failed, top, np.nan_to_num(values, nan=bottom).clip(bottom, top))
    marks: list[tuple[str, str, Any, dict[str, Any]]] = [
        ("○", "too noisy", history.noisy, {"marker": "o", "ms": 4.5, "mfc": "white"}),
        ("✖", "a failure", history.failed, {"marker": "X", "ms": 8, "mfc": _RED}),
        (
            "□",
            "no value",
            np.isnan(values) & ~history.failed,
            {"marker": "s", "ms": 5, "mfc": "white"},
        ),
    ]
    legend = {"─": "the base"} if paired else {}
    legend |= {"╎": "a changed benchmark"} if len(history.breaks) else {}
    for sign, meaning, chosen, style in marks:
        if chosen.any():
            legend[sign] = meaning
            axes.add_line(Line2D(places[chosen], heights[chosen], ls="", mec=shade, **style))
    for change in (change for change in history.changes if change.factor != 1):
        marker, height = "^" if change.factor > 1 else "v", heights[places == change.place]
        legend |= {"▲": "a rise"} if change.factor > 1 else {"▼": "a fall"}
        along_axis([change.place] * 2, [0, 1], color=shade, ls=":", lw=1.2)
        axes.add_line(Line2D([change.place], height, marker=marker, mfc=shade, mec="black", ms=8))
    revisions = [history.axis[place].number for place in places.tolist()]
    canvas.explain(places, heights, history.texts(), "", revisions)
    return canvas.finish(legend)
