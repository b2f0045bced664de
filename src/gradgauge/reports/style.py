"""What all charts share."""

import io
import itertools
import re
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
_COLOURS = {
    "fused": "#0072B2",
    "portable": "#56B4E9",
    "published": "#D55E00",
    "torch": "#E69F00",
    "torch_foreach": "#009E73",
    "torch_compile": "#CC79A7",
    "torch_npu": "#000000",
}
# Paul Tol's muted palette, in the order that other variants turn up.
_OTHER_COLOURS = itertools.cycle(
    ("#332288", "#CC6677", "#117733", "#999933", "#882255", "#44AA99", "#AA4499", "#666666")
)
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")
_SETTINGS: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # A $ in a name is text.
    "svg.fonttype": "none",
    "svg.hashsalt": "gradgauge",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
}


def chart_style() -> Any:
    return matplotlib.rc_context(_SETTINGS)


def colour(variant: str) -> str:
    """The same for a variant on every chart."""
    if variant not in _COLOURS:
        _COLOURS[variant] = next(_OTHER_COLOURS)
    return _COLOURS[variant]


def to_svg(figure: Figure) -> str:
    text = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text.
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    svg = text.getvalue()
    return _NOT_XML.sub(" ", svg[svg.index("<svg") :])
