"""The variants that every family has."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gradgauge import Scenario, Variant

EVERY_WIDTH = ("float32", "bfloat16", "float16")
WITH_BFLOAT16 = ("float32", "bfloat16")
NEW_GRADIENTS = Scenario(zero_grad="to_none")
# The default back end runs one of the other two, so one workload of each routine shows which.
_FOR_THE_DEFAULT = ("256x1000", "256x1000_k5", "2000x50", "1000x256")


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
        ours("auto", workloads=_FOR_THE_DEFAULT),
        Variant(
            "published",
            f"gradgauge_impl.published:{name}",
            adapter=adapter,
            unsupported_options=unpublished_options,
        ),
    ]
