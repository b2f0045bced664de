"""Filling in the templates of pages. All text is escaped."""

from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup


@cache
def templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("gradgauge.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render(template: str, **values: Any) -> Markup:
    return Markup(templates().get_template(template).render(values))
