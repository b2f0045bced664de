"""A chart of matplotlib's, with the points that a reader can point at."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from gradgauge.reports.style import Tags, to_svg

SIZE = (4.2, 2.4)  # In inches. It fits a phone at its natural size.
_FRAME = (0.2, 0.19, 0.72, 0.78)
# Its place as shares of the chart from the top left, its words, the variant or routine
# that it belongs to, and its revision.
Point = tuple[float, float, str, str, int]


@dataclass(frozen=True)
class Plot:
    svg: str
    points: list[Point]
    marks: dict[str, str] = field(default_factory=dict)  # What each kind of mark means.


class Canvas:
    """Draws every chart on the same figure, because making one costs more than drawing it."""

    def __init__(self, size: tuple[float, float] = SIZE) -> None:
        self.figure = Figure(figsize=size)
        self.axes: Axes = self.figure.add_axes(_FRAME)
        self.axes.xaxis.set_label_coords(0.5, -0.14)
        self.axes.yaxis.set_label_coords(-0.23, 0.5)
        self.axes.set_title("", y=1)  # Or each drawing would lay the axes out once more.
        self._points: list[tuple[Any, Any, Sequence[str], str, Any]] = []
        self.tags = Tags()

    def start(self, x_label: str, y_label: str) -> Axes:
        for artist in [*self.axes.lines, *self.axes.collections, *self.axes.texts]:
            artist.remove()
        self._points, self.tags = [], Tags()
        self.axes.set(xlabel=x_label, ylabel=y_label)
        return self.axes

    def explain(
        self, x: Any, y: Any, texts: Sequence[str], variant: str, revisions: Any = -1
    ) -> None:
        self._points.append((x, y, texts, variant, revisions))

    def scale(
        self,
        name: str,
        values: Iterable[float],
        wording: Callable[[float], str],
        least: float = 0.02,
    ) -> None:
        """Fit an axis closely around the values.

        It spans at least the share `least` of them, and has two labels or more.
        """
        finite = np.fromiter(values, float)
        finite = finite[np.isfinite(finite)]
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 1.0)
        logarithmic = low > 0 and high > 8 * low
        if logarithmic:
            margin = (high / low) ** 0.1
            low, high = low / margin, high * margin
            ticks = _log_ticks(low, high)
        else:
            margin = max(0.15 * (high - low), least * abs(high)) or 1.0
            ticks = [
                t
                for t in MaxNLocator(4, steps=[1, 2, 5, 10], min_n_ticks=3).tick_values(
                    low - margin, high + margin
                )
                if t >= 0 or low < 0
            ]
            low, high = low - margin, high + margin
        axis = getattr(self.axes, f"{name}axis")
        if axis.get_scale() != (kind := "log" if logarithmic else "linear"):
            getattr(self.axes, f"set_{name}lim")(1, 2)
            getattr(self.axes, f"set_{name}scale")(kind)
        getattr(self.axes, f"set_{name}lim")(low, high)
        ticks = [tick for tick in ticks if low <= tick <= high]
        if len(set(map(wording, ticks))) < len(ticks):
            wording = "{:.4g}".format
        axis.set_major_locator(FixedLocator(ticks))
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(FuncFormatter(lambda value, _: wording(value)))

    def finish(self, marks: dict[str, str] | None = None) -> Plot:
        to_shares, points = self.axes.transData + self.figure.transFigure.inverted(), list[Point]()
        for x, y, texts, variant, revisions in self._points:
            across, up = to_shares.transform(np.column_stack([x, y]).astype(float)).T
            columns = across.round(4).tolist(), (1 - up).round(3).tolist(), texts
            numbers = np.broadcast_to(revisions, len(texts)).tolist()
            points += zip(*columns, [variant] * len(texts), numbers, strict=True)
        points = [point for point in points if math.isfinite(point[0] + point[1])]
        return Plot(self.tags.applied(to_svg(self.figure)), points, marks or {})


def _log_ticks(low: float, high: float) -> list[float]:
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for factors in ((1,), (1, 3), (1, 2, 5)):
        ticks = [tick for d in decades for f in factors if low <= (tick := f * 10.0**d) <= high]
        if len(ticks) >= 3:
            break
    return ticks[:: -(-len(ticks) // 5)]
