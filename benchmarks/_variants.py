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
    adapter: Callable[..., Any] | None = None,
    unpublished_options: tuple[str, ...] = (),
) -> list[Variant]:
    """Our forms of `gradgauge_impl.<name>`, and the published one."""
    ours = partial(Variant, target=f"gradgauge_impl:{name}", role="subject", adapter=adapter)
    return [
        ours(
            "fused",
            options={"backend": "fused"},
            devices=("cpu",),
            needs=f"gradgauge_impl.kernels.{kernels}",
        ),
        ours("portable", options={"backend": "portable"}),
        Variant(
            "published",
            f"gradgauge_impl.published:{name}",
            adapter=adapter,
            unsupported_options=unpublished_options,
        ),
    ]
