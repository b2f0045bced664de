"""Charts of one revision. Each takes cases, as `Tables.cases` gives them."""

import itertools
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator, PercentFormatter

from gradgauge.accuracy.checks import WORST
from gradgauge.metrics import figures
from gradgauge.reports.style import colour, to_svg

_SIZE = (4.8, 3.0)
_MARKERS = "osD^vP*<>"


def speed_against_error(cases: pd.DataFrame) -> str:
    figure, axes = _start()
    errors = cases.error[(cases.error > 0) & (cases.error < WORST)]
    exact, unbounded = (errors.min() / 30, errors.max() * 30) if len(errors) else (1e-9, 1.0)
    markers = dict(zip(cases.workload.unique(), itertools.cycle(_MARKERS)))
    for case in cases.to_dict("records"):
        error = min(max(case["error"], exact), unbounded)
        style: dict[str, Any] = {
            "color": colour(case["variant"]),
            "mfc": "white" if case["status"] != "ok" else None,
        }
        axes.plot(case["time"], error, markers[case["workload"]], ms=6, **style)
    _log_axis(axes, "x", cases.time, figures.seconds, "time for one call")
    _log_axis(axes, "y", pd.Series([exact, unbounded]), "{:.0e}".format, "relative error")
    ticks = [tick for tick in axes.get_yticks() if 5 * exact < tick < unbounded / 5]
    ends = {exact: "0"} if (cases.error == 0).any() else {}
    ends |= {unbounded: "unbounded"} if (cases.error >= WORST).any() else {}
    axes.set_yticks([*ticks, *ends], [*map("{:.0e}".format, ticks), *ends.values()])
    handles = [Line2D([], [], color="grey", marker=m, ls="", label=w) for w, m in markers.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=3, frameon=False, fontsize=8)
    return to_svg(figure)


def scaling(cases: pd.DataFrame) -> str:
    figure, axes = _start()
    for variant, rows in cases.sort_values("elements").groupby("variant", sort=False):
        sizes, shade = rows.elements.astype(float), colour(str(variant))
        axes.plot(sizes, rows.time, "o-", color=shade, ms=4)
        axes.vlines(sizes, rows.low, rows.high, color=shade)
    _log_axis(axes, "x", cases.elements.astype(float), "{:.0e}".format, "elements of input")
    _log_axis(axes, "y", cases.time, figures.seconds, "time for one call")
    return to_svg(figure)


def bandwidth_shares(cases: pd.DataFrame) -> str:
    workloads, variants = list(cases.workload.unique()), list(cases.variant.unique())
    figure, axes = _start(height=0.9 + len(workloads) * (0.15 + 0.1 * len(variants)))
    width = 0.8 / len(variants)
    for case in cases.to_dict("records"):
        place = (
            workloads.index(case["workload"])
            - 0.4
            + width * (variants.index(case["variant"]) + 0.5)
        )
        axes.barh(place, case["bandwidth_share"], width, color=colour(case["variant"]))
    axes.axvline(1, color="black", lw=1)
    axes.set_yticks(range(len(workloads)), workloads)
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_xlabel("share of streaming bandwidth")
    return to_svg(figure)


def speed_ratios(rows: pd.DataFrame) -> str:
    """Of a device comparison's rows."""
    figure, axes = _start(height=0.8 + 0.19 * len(rows))
    places, shades = range(len(rows)), [colour(variant) for variant in rows.variant_b]
    axes.hlines(places, rows.low_a / rows.high_b, rows.high_a / rows.low_b, colors=shades)
    axes.scatter(rows.speed, places, s=20, c=shades)
    axes.axvline(1, color="black", lw=1)
    names = (f"{row.routine} {row.workload} {row.dtype}"[-40:] for row in rows.itertuples())
    axes.set_yticks(places, list(names), size=7)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    _log_axis(
        axes, "x", pd.Series([1, *rows.speed]), "{:g}x".format, "first's time / second's", base=2
    )
    return to_svg(figure)


def _start(height: float = _SIZE[1]) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_SIZE[0], height), layout="constrained")
    return figure, figure.add_subplot()


def _log_axis(axes: Axes, name: str, values: Any, wording: Any, label: str, base: int = 10) -> None:
    margin = base**0.5
    limits = values.min() / margin, values.max() * margin
    getattr(axes, f"set_{name}scale")("log")
    axes.set(**{f"{name}lim": limits, f"{name}label": label})
    axis = getattr(axes, f"{name}axis")
    narrow = base == 10 and limits[1] < 100 * limits[0]
    axis.set_major_locator(LogLocator(base, subs=(1, 3) if narrow else (1,), numticks=6))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: wording(value)))
