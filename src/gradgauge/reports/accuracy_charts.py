"""Charts of a verification: error by regime and dtype, and an optimizer's drift and losses."""

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from gradgauge.accuracy.checks import WORST
from gradgauge.drivers.optimizers import training
from gradgauge.inputs.call import DTYPES
from gradgauge.reports.style import chart_style, colour, to_svg
from gradgauge.results.tables import Tables

_ERROR_RANGE = (1e-16, 1.0)
_FEWEST_STEPS_FOR_A_CURVE = 1000
_MARKS = {"error": "raises", "failed": "✗", "unchecked": "?"}


def regime_chart(cases: pd.DataFrame) -> str | None:
    """One routine's error: a row for each regime, a panel for each variant."""
    if not len(cases := cases[cases.status != "unavailable"]):
        return None
    regimes, variants = list(cases.workload.unique()), list(cases.variant.unique())
    dtypes = [dtype for dtype in DTYPES if (cases.dtype == dtype).any()]
    errors = np.full((len(variants), len(regimes), len(dtypes)), np.nan)
    with chart_style():
        figure = Figure(figsize=(11, max(1.6 + 0.2 * len(regimes), 2.4)), layout="constrained")
        panels = figure.subplots(1, len(variants), sharey=True, squeeze=False)[0]
        ranks = cases.status.map({"error": 0, "failed": 1, "unchecked": 2, "ok": 3})
        cases = cases.assign(error=cases.error.mask(cases.status == "error", WORST), rank=ranks)
        cells = cases.sort_values("rank").groupby(["variant", "workload", "dtype"], as_index=False)
        for cell in cells.agg({"error": "max", "status": "first"}).to_dict("records"):
            panel, row = variants.index(cell["variant"]), regimes.index(cell["workload"])
            errors[panel, row, column := dtypes.index(cell["dtype"])] = cell["error"]
            if mark := _MARKS.get(cell["status"]):
                shade = "white" if cell["error"] > 1e-6 else "black"
                panels[panel].text(
                    column, row, mark, ha="center", va="center", size=8, c=shade, in_layout=False
                )
        for axes, variant, grid in zip(panels, variants, errors, strict=True):
            shades = colormaps["YlGnBu"].with_extremes(bad="white")
            image = axes.pcolormesh(
                np.arange(len(dtypes) + 1) - 0.5, np.arange(len(regimes) + 1) - 0.5,
                grid.clip(*_ERROR_RANGE),
                cmap=shades, norm=LogNorm(*_ERROR_RANGE), edgecolors="white", linewidth=0.5,
            )  # fmt: skip
            axes.set(title=variant, xlim=(-0.5, len(dtypes) - 0.5), ylim=(len(regimes) - 0.5, -0.5))
            axes.set_xticks(range(len(dtypes)), dtypes, rotation=30, ha="right")
            axes.set_yticks(range(len(regimes)), regimes)
            axes.grid(False)
        label = "relative error\n✗ outside its bound; ? unchecked; blank: not run"
        figure.colorbar(image, ax=panels, label=label, format="%.0e", aspect=40)
        return to_svg(figure)


def drift_curves(tables: Tables, dtype: str) -> pd.DataFrame:
    cases = tables.cases[tables.cases.dtype == dtype][["case_id", "workload", "variant", "seed"]]
    curves = tables.checks[tables.checks.curve.notna()][["case_id", "curve", "first_not_finite"]]
    return cases.merge(curves, on="case_id")


def drift_chart(tables: Tables, dtype: str = "float32") -> str | None:
    """One optimizer's long runs: a panel for each regime."""
    runs = drift_curves(tables, dtype).to_dict("records")
    long = (run for run in runs if any(n >= _FEWEST_STEPS_FOR_A_CURVE for n, _ in run["curve"]))
    regimes = list(dict.fromkeys(run["workload"] for run in long))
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
        for run in runs:
            if (axes := panels.get(run["workload"])) is None:
                continue
            shade, points = colour(run["variant"]), [p for p in run["curve"] if p[1] > 0]
            (handles[run["variant"]],) = axes.plot(
                *np.reshape(points, (-1, 2)).T, ".-", color=shade, alpha=0.8
            )
            if run["first_not_finite"] > 0:
                handles["first step not finite"] = axes.axvline(
                    run["first_not_finite"], color=shade, ls=":"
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


def training_chart(tables: Tables) -> str | None:
    """The loss on the training task: a panel for each dtype, and a line for each seed."""
    checks = tables.checks[tables.checks.quantity == training.QUANTITY][["case_id", "curve"]]
    if not len(runs := tables.cases.merge(checks.dropna(), on="case_id")):
        return None
    with chart_style():
        figure, handles = Figure(figsize=(11, 3.4), layout="constrained"), {}
        panels = figure.subplots(1, runs.dtype.nunique(), sharey=True, squeeze=False)[0]
        for axes, (dtype, alike) in zip(panels, runs.groupby("dtype", sort=False), strict=True):
            for run in alike.to_dict("records"):
                points = np.array(run["curve"])
                points[points[:, 1] >= WORST, 1] = np.nan
                style = "-" if run["role"] == "subject" else "--"
                for seed in np.split(points, np.flatnonzero(points[:, 0] == 0)[1:]):
                    (handles[run["variant"]],) = axes.plot(
                        *seed.T, style, color=colour(run["variant"]), alpha=0.7, lw=1
                    )
            axes.set(title=f"training loss in {dtype}, for each seed", xlabel="step", ylim=0)
        figure.legend(handles.values(), handles, loc="outside upper center", ncols=2, frameon=False)
        return to_svg(figure)
