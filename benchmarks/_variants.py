"""The variants that every family has."""

from collections.abc import Callable
from typing import Any

from gradgauge import Variant

EVERY_WIDTH = ("float32", "bfloat16", "float16")
WITH_BFLOAT16 = ("float32", "bfloat16")


def ours_and_published(
    name: str,
    *,
    fused: bool = False,
    through: Callable[..., Any] | None = None,
    published_lacks: tuple[str, ...] = (),
) -> list[Variant]:
    """Our forms of `gradgauge_impl.<name>`, and the published one."""
    subjects = [
        Variant(
            backend,
            f"gradgauge_impl:{name}",
            {"backend": backend},
            role="subject",
            through=through,
            cpu_only=backend == "fused",
        )
        for backend in (("fused", "portable") if fused else ("portable",))
    ]
    return [
        *subjects,
        Variant(
            "published", f"gradgauge_impl.published:{name}", through=through, lacks=published_lacks
        ),
    ]
