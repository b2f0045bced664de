"""Numbers as people read them."""

import math

from gradgauge.grading.checks import WORST

_TIME_UNITS = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
_BYTE_UNITS = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1.0, "B"))


def seconds(value: float) -> str:
    return _scaled(value, _TIME_UNITS)


def size(value: float) -> str:
    return _scaled(value, _BYTE_UNITS)


def error(value: float | None) -> str:
    if value is None or math.isnan(value):
        return ""
    if value >= WORST:
        return "unbounded"
    return f"{value:.1e}" if value else "0"


def count(value: float | None) -> str:
    return f"{value:.3g}" if value is not None and 0.001 <= value < 1000 else error(value)


def times(value: float) -> str:
    return (
        f"{value:.2f}x" if value < 9.995 else f"{value:.1f}x" if value < 99.95 else f"{value:,.0f}x"
    )


def in_unit(value: float, unit: str) -> str:
    wording = {"s": seconds, "bytes": size, "relative": error}.get(unit, "{:.4g}".format)
    return wording(value) if value else "0"


def metric_name(metric: str, unit: str) -> str:
    if metric == "tracked":  # Another project's own figure.
        return unit or "value"
    return "relative error" if metric == "error" else metric.replace("_", " ")


def _scaled(value: float, units: tuple[tuple[float, str], ...]) -> str:
    if not math.isfinite(value):
        return ""
    rounded = float(f"{value:.3g}")
    factor, unit = next((pair for pair in units if rounded >= pair[0]), units[-1])
    return f"{rounded / factor:g} {unit}"
