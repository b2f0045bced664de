"""Charts of one revision. Each takes cases, as `Tables.cases` gives them."""

import itertools
from typing import Any

import numpy as np
import pandas as pd

from gradgauge.metrics import figures
from gradgauge.numerics.checks import WORST
from gradgauge.reports import findings
from gradgauge.reports.dashboard.plots import Canvas, Plot
from gradgauge.reports.dashboard.scales import share
from gradgauge.reports.ratios import spread

Colours = dict[str, str]
PHASES = {"forward": "#0057B8", "backward": "#E68A00", "optimizer": "#7B2D8E"}
_ERROR = "{:.0e}".format
_MARKERS = dict(zip("osD^vP*<>", "●■◆▲▼✚★◀▶", strict=True))


def speed_against_error(canvas: Canvas, cases: pd.DataFrame, colours: Colours) -> Plot:
    axes = canvas.start("time for one call", "relative error")
    errors = _error_axis(canvas, cases.error)
    markers = dict(zip(cases.workload.unique(), itertools.cycle(_MARKERS)))
    for case, error in zip(cases.to_dict("records"), errors, strict=True):
        variant, fill = case["variant"], "white" if case["status"] != "ok" else None
        style = {"color": colours[variant], "mfc": fill, **canvas.tags.of(variant=variant)}
        axes.plot(case["time"], error, markers[case["workload"]], ms=6, **style)
        canvas.explain(
            [case["time"]],
            [error],
            [f"{_timed(case)}, error {worded_error(case)}"],
            variant,
            case["revision"],
        )
    canvas.scale("x", cases.time, figures.seconds, least=0.1)
    return canvas.finish(_key(markers))


def scaling(canvas: Canvas, cases: pd.DataFrame, colours: Colours) -> Plot:
    """The line takes the first workload of each size. Any others have marks of their own."""
    axes = canvas.start("elements of input", "time for one call")
    joined = cases.workload.isin(cases.drop_duplicates("elements").workload)
    markers = dict(zip(cases.workload[~joined].unique(), itertools.cycle([*_MARKERS][1:])))
    for name, rows in cases.sort_values("elements").groupby("variant", sort=False):
        variant, sizes = str(name), rows.elements.astype(float)
        for marker, own in rows.groupby(rows.workload.map(markers).fillna("o-")):
            style = {"color": colours[variant], "ms": 4, **canvas.tags.of(variant=variant)}
            axes.plot(own.elements.astype(float), own.time, marker, **style)
        axes.vlines(
            sizes, rows.low, rows.high, colors=colours[variant], **canvas.tags.of(variant=variant)
        )
        texts = [
            f"{_timed(case)}, {case['elements']:,} elements" for case in rows.to_dict("records")
        ]
        canvas.explain(sizes, rows.time, texts, variant, rows.revision.to_numpy())
    canvas.scale("x", cases.elements.astype(float), "{:.2g}".format)
    canvas.scale("y", cases.time, figures.seconds, least=0.1)
    on_the_line = cases[joined].sort_values("elements").workload.unique()
    return canvas.finish({"●": ", ".join(on_the_line)} | _key(markers))


def curves(canvas: Canvas, runs: pd.DataFrame, colours: Colours, label: str) -> Plot:
    """Draw an optimizer's drift or its losses. Each seed's curve starts again at step 0."""
    axes, drawn = canvas.start("step", label), []
    for run in runs.to_dict("records"):
        variant, points = run["variant"], np.array(run["curve"], float).reshape(-1, 2)
        points[(points[:, 1] >= WORST) | (points[:, 1] <= 0), 1] = np.nan
        style: dict[str, Any] = {"color": colours[variant], "alpha": 0.8, "lw": 1}
        for part in np.split(points, np.flatnonzero(points[:, 0] == 0)[1:]):
            axes.plot(*part.T, ".-", ms=3, **style, **canvas.tags.of(variant=variant))
        if run["first_not_finite"] > 0:
            axes.axvline(
                run["first_not_finite"], ls=":", **style, **canvas.tags.of(variant=variant)
            )
        texts = [f"{variant}, step {step:,.0f}: {value:.3g}" for step, value in points]
        canvas.explain(points[:, 0], points[:, 1], texts, variant)
        drawn.append(points)
    steps, values = np.concatenate(drawn).T
    canvas.scale("x", steps, "{:,.0f}".format)
    canvas.scale("y", values, "{:.2g}".format)
    return canvas.finish()


def along_the_step(canvas: Canvas, cases: pd.DataFrame) -> Plot:
    """Draw an audit's cases, each at the place in the training step of its worst call."""
    axes = canvas.start("operations, in the order of the step", "relative error")
    cases = cases.assign(
        height=_error_axis(canvas, cases.error), place=cases.position.astype(float)
    )
    # A failure that has no error must not vanish, so it goes on the upper edge.
    cases.loc[cases.error.isna() & (cases.status == "failed"), "height"] = axes.get_ylim()[1]
    groups = cases.groupby(["routine", "phase", cases.status == "failed"])
    for (routine, phase, failed), rows in groups:
        style: dict[str, Any] = (
            {"marker": "X", "ms": 9, "mec": "black", "zorder": 3, "clip_on": False}
            if failed
            else {"marker": "o", "ms": 2.5}
        )
        style |= canvas.tags.of(routine=str(routine))
        axes.plot(rows.place, rows.height, ls="", color=PHASES[str(phase)], **style)
        texts = [
            f"{case.routine}, {phase}, {findings.site(case)}: {worded_error(dict(case))}"
            for _, case in rows.iterrows()
        ]
        canvas.explain(rows.place, rows.height, texts, str(routine))
    canvas.scale("x", [0, max(cases.place.max(), 4)], "{:,.0f}".format)
    return canvas.finish({"✖": "a failure"})


def worded_error(case: dict[Any, Any]) -> str:
    """Format a case's error with the share of its bound. An error from asv is only a ceiling."""
    text, used = figures.error(case["error"]), share(case["bound_used"])
    if case["source"] == "asv" and 0 < case["error"] < WORST:
        return f"≤ {text}"
    used = used and f"{used}{' of' * used.endswith('%')} its bound"
    return f"{text} ({used})" if text and used else text or used


def _key(markers: dict[str, str]) -> dict[str, str]:
    """Return for each kind of mark the workloads that have it."""
    shared = {x: [name for name in markers if markers[name] == x] for x in markers.values()}
    return {_MARKERS[marker]: ", ".join(names) for marker, names in shared.items()}


def _timed(case: dict[Any, Any]) -> str:
    time = f"{figures.seconds(case['time'])} {spread(case['time'], case['low'], case['high'])}"
    return f"{case['variant']}, {case['workload']}: {time.strip()}"


def _error_axis(canvas: Canvas, errors: "pd.Series[float]") -> "pd.Series[float]":
    """Set up a log axis, and return the errors' places. Zero and unbounded ones go at its ends."""
    usual = errors[(errors > 0) & (errors < WORST)]
    exact, unbounded = (usual.min() / 30, usual.max() * 30) if len(usual) else (1e-9, 1.0)
    canvas.scale("y", [exact, unbounded], _ERROR)
    ticks = [tick for tick in canvas.axes.get_yticks() if 3 * exact < tick < unbounded / 3]
    ticks = ticks if len(ticks) > 1 else [exact * 6, unbounded / 6]
    ends = {exact: "0"} if (errors == 0).any() else {}
    ends |= {unbounded: "∞"} if (errors >= WORST).any() else {}
    canvas.axes.set_yticks([*ticks, *ends], [*map(_ERROR, ticks), *ends.values()])
    return errors.clip(exact, unbounded)
