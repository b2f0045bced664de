"""What all charts share."""

import html
import io
import itertools
import re
import warnings
from collections.abc import Iterable
from typing import Any

import matplotlib
from matplotlib.figure import Figure

# They differ in lightness as well as in hue. The bundled variants keep theirs on every page.
_COLOURS = {
    "fused": "#0057B8",
    "portable": "#E68A00",
    "torch": "#1B8A3A",
    "published": "#C8102E",
    "auto": "#7B2D8E",
    "triton": "#00B5C9",
    "torch_foreach": "#6B4219",
    "torch_compile": "#F27EC2",
    "torch_npu": "#000000",
}
_SPARE = ("#9A9A00", "#777777")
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


def colours(variants: Iterable[str]) -> dict[str, str]:
    """Assign a colour to each variant of one routine."""
    names = list(dict.fromkeys(variants))
    free = [shade for name, shade in _COLOURS.items() if name not in names] + list(_SPARE)
    others = itertools.cycle(free)
    return {name: _COLOURS.get(name) or next(others) for name in names}


def to_svg(figure: Figure) -> str:
    text = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text.
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    svg = text.getvalue()
    return _NOT_XML.sub(" ", svg[svg.index("<svg") :])


class Tags:
    """Marks the artists of a chart, so that a page's filters can hide them."""

    def __init__(self) -> None:
        self._attributes: list[str] = []

    def of(self, **values: str) -> dict[str, Any]:
        """Return the style for an artist that belongs to this variant or routine."""
        self._attributes.append(" ".join(f'data-{k}="{html.escape(x)}"' for k, x in values.items()))
        return {"gid": f"tag-{len(self._attributes) - 1}"}

    def applied(self, svg: str) -> str:
        return re.sub(r'(?<=<g )id="tag-(\d+)"', lambda tag: self._attributes[int(tag[1])], svg)
