"""What all charts share."""

import io
import zlib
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
_OTHER_COLOURS = ("#332288", "#882255", "#117733", "#999933", "#666666", "#AA4499")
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
    other = _OTHER_COLOURS[zlib.crc32(variant.encode()) % len(_OTHER_COLOURS)]
    return _COLOURS.get(variant, other)


def to_svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    return text.getvalue()[text.getvalue().index("<svg") :]
