"""Charts of a verification: error by regime and dtype, and an optimizer's drift."""

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from gradgauge.declarations.names import DTYPES
from gradgauge.grading.checks import WORST
from gradgauge.reports.style import chart_style, colour, to_svg
from gradgauge.results.records import CaseResult

_ERROR_RANGE = (1e-16, 1.0)
_FEWEST_STEPS_FOR_A_CURVE = 1000


def regime_chart(results: list[CaseResult]) -> str | None:
    """One routine's error: a row for each regime, a panel for each variant."""
    results = [result for result in results if result.status != "unavailable"]
    if not results:
        return None
    regimes = list(dict.fromkeys(result.setting.workload for result in results))
    variants = list(dict.fromkeys(result.variant for result in results))
    dtypes = [dtype for dtype in DTYPES if any(r.setting.dtype == dtype for r in results)]
    errors = np.full((len(variants), len(regimes), len(dtypes)), np.nan)
    with chart_style():
        figure = Figure(figsize=(11, 1.6 + 0.2 * len(regimes)), layout="constrained")
        panels = figure.subplots(1, len(variants), sharey=True, squeeze=False)[0]
        for result in results:
            panel, row = variants.index(result.variant), regimes.index(result.setting.workload)
            column = dtypes.index(result.setting.dtype)
            error = result.metrics["error"].value if "error" in result.metrics else WORST
            errors[panel, row, column] = np.fmax(errors[panel, row, column], error)
            if result.status != "ok":
                mark = "raises" if result.status == "error" else "✗"
                panels[panel].text(
                    column,
                    row,
                    mark,
                    ha="center",
                    va="center",
                    size=8,
                    color="white" if error > 1e-6 else "black",
                )
        for axes, variant, grid in zip(panels, variants, errors, strict=True):
            shades = colormaps["YlGnBu"].with_extremes(bad="white")
            image = axes.pcolormesh(
                np.arange(len(dtypes)), np.arange(len(regimes)), grid.clip(*_ERROR_RANGE),
                cmap=shades, norm=LogNorm(*_ERROR_RANGE), edgecolors="white", linewidth=0.5,
            )  # fmt: skip
            axes.set(title=variant, xlim=(-0.5, len(dtypes) - 0.5), ylim=(len(regimes) - 0.5, -0.5))
            axes.set_xticks(range(len(dtypes)), dtypes, rotation=30, ha="right")
            axes.set_yticks(range(len(regimes)), regimes)
            axes.grid(False)
        label = "relative error; ✗ outside its bound; blank: not run"
        figure.colorbar(image, ax=panels, label=label, format="%.0e", aspect=40)
        return to_svg(figure)


def drift_chart(results: list[CaseResult], dtype: str = "float32") -> str | None:
    """One optimizer's long runs: a panel for each regime."""
    runs = [
        (result, check)
        for result in results
        for check in result.checks
        if check.curve is not None and result.setting.dtype == dtype
    ]
    regimes = list(
        dict.fromkeys(
            result.setting.workload
            for result, check in runs
            if check.curve and check.curve[-1][0] >= _FEWEST_STEPS_FOR_A_CURVE
        )
    )
    if not regimes:
        return None
    with chart_style():
        columns = min(len(regimes), 3)
        rows = -(-len(regimes) // columns)
        figure = Figure(figsize=(11, 0.6 + 2.5 * rows), layout="constrained")
        panels = {
            name: figure.add_subplot(rows, columns, place, xscale="log", yscale="log")
            for place, name in enumerate(regimes, 1)
        }
        handles = {}
        for result, check in runs:
            if (axes := panels.get(result.setting.workload)) is None:
                continue
            shade, points = colour(result.variant), [p for p in check.curve or () if p[1] > 0]
            (handles[result.variant],) = axes.plot(
                *np.reshape(points, (-1, 2)).T, ".-", color=shade, alpha=0.8
            )
            if check.first_not_finite is not None:
                handles["first step not finite"] = axes.axvline(
                    check.first_not_finite, color=shade, ls=":"
                )
        for name, axes in panels.items():
            axes.set(title=name, xlabel="step")
            # Whole decades, because only they get a label.
            low, high = np.log10(axes.get_ylim())
            axes.set_ylim(10 ** np.floor(low), 10 ** np.ceil(high))
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.yaxis.set_major_formatter("{x:.0e}")
            axes.minorticks_off()
        figure.supylabel(f"drift in {dtype} / distance travelled", size=9)
        figure.legend(
            handles.values(), handles, loc="outside upper center", ncols=len(handles), frameon=False
        )
        return to_svg(figure)
