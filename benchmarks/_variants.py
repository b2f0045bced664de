"""The variants that every family has."""

from collections.abc import Callable
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from gradgauge import Scenario, Variant
from gradgauge.devices.base import interprets_triton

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
    triton: bool = False,
) -> list[Variant]:
    """Our forms of `gradgauge_impl.<name>`, and the published one."""
    ours = partial(Variant, target=f"gradgauge_impl:{name}", role="subject", adapter=adapter)
    on_cards = ours(
        "triton",
        options={"backend": "triton"},
        needs="gradgauge_impl.triton_kernels",
        obstacle=_without_triton,
    )
    return [
        ours(
            "fused",
            options={"backend": "fused"},
            devices=("cpu",),
            needs=f"gradgauge_impl.kernels.{kernels}",
        ),
        ours("portable", options={"backend": "portable"}),
        ours("auto", workloads=_FOR_THE_DEFAULT),
        *[on_cards] * triton,
        Variant(
            "published",
            f"gradgauge_impl.published:{name}",
            adapter=adapter,
            unsupported_options=unpublished_options,
        ),
    ]


def _without_triton(kind: str) -> str:
    if not find_spec("triton"):
        return "it needs gradgauge[triton] for CUDA, or triton-ascend for Ascend"
    if interprets_triton():
        return "" if kind == "cpu" else "Triton's interpreter runs on the CPU"
    if kind == "cuda" or (kind == "npu" and any(metadata.distributions(name="triton-ascend"))):
        return ""
    return "it needs a CUDA card, an Ascend card with triton-ascend, or TRITON_INTERPRET=1"
