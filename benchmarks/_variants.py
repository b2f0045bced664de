"""The variants that every family has."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gradgauge import Variant

EVERY_WIDTH = ("float32", "bfloat16", "float16")
WITH_BFLOAT16 = ("float32", "bfloat16")


def ours_and_published(
    name: str,
    kernels: str,
    *,
    through: Callable[..., Any] | None = None,
    published_lacks: tuple[str, ...] = (),
) -> list[Variant]:
    """Our forms of `gradgauge_impl.<name>`, and the published one."""
    ours = partial(Variant, target=f"gradgauge_impl:{name}", role="subject", through=through)
    return [
        ours(
            "fused",
            options={"backend": "fused"},
            devices=("cpu",),
            needs=f"gradgauge_impl.kernels.{kernels}",
        ),
        ours("portable", options={"backend": "portable"}),
        Variant(
            "published", f"gradgauge_impl.published:{name}", through=through, lacks=published_lacks
        ),
    ]
