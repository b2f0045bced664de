"""Formatting numbers for people to read."""

import math

from gradgauge.numerics.checks import WORST

_TIME_UNITS = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
_BYTE_UNITS = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1.0, "B"))


def seconds(value: float) -> str:
    return _scaled(value, _TIME_UNITS)


def size(value: float) -> str:
    return _scaled(value, _BYTE_UNITS)


def error(value: float) -> str:
    if math.isnan(value):
        return ""
    if value >= WORST:
        return "unbounded"
    return f"{value:.1e}" if value else "0"


def count(value: float) -> str:
    if 999.5 <= value < 1e4:
        return f"{value:,.0f}"
    return f"{value:.3g}" if 0.001 <= value < 1000 else error(value)


def times(value: float) -> str:
    if 0 < value < 0.1:
        return f"{value:.2g}x"
    return (
        f"{value:.2f}x" if value < 9.995 else f"{value:.1f}x" if value < 99.95 else f"{value:,.0f}x"
    )


def _scaled(value: float, units: tuple[tuple[float, str], ...]) -> str:
    if not math.isfinite(value):
        return ""
    rounded = float(f"{value:.3g}")
    for factor, unit in units:  # noqa: B007  The last one takes what is smaller still.
        if rounded >= factor:
            break
    return f"{rounded / factor:g} {unit}"
