"""Matrix products, convolutions and attention: what they cost, and how a card may shorten them."""

import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.torch_internals import TorchDispatchMode, leaves, map_tensors
from gradgauge.numerics.formats import unit_roundoff

# For each mode that lets a product round its float32 inputs, a dtype with as many digits.
REDUCED = {"TF32": torch.float16, "HF32": torch.float16, "bfloat16": torch.bfloat16}
_MATMUL = re.compile(r"(mm|mv|dot|matmul\w*|linear(_backward)?|_ffn)$|attention")


@cache
def kind_of_product(operation: Any) -> str:
    """Return "conv" or "matmul", by the switch that governs it, or "" for any other operation."""
    name = getattr(operation, "overloadpacket", operation).__name__
    if re.search(r"conv(olution|\dd|_)|_rnn(_layer)?(_backward)?$", name):
        return "conv"
    return "matmul" if _MATMUL.search(name) and not name.startswith("upsample") else ""


def flops(operation: Any, given: dict[str, Any], results: list[Tensor]) -> float:
    """Estimate a product's floating-point operations from its named arguments and its results."""
    name = operation.overloadpacket.__name__
    tensors = [x for x in leaves(given) if isinstance(x, Tensor) and x.is_floating_point()]
    if not (kind_of_product(operation) and results and len(tensors) > 1):
        return 0.0
    if "query" in given and "key" in given:
        layout = (
            str(given.get("input_layout", "")).upper().replace("T", "S")
            or "BNSD"[-given["key"].dim() :]
        )
        keys = given["key"].shape[layout.index("S")]
        return float(
            4 * given["query"].numel() * keys * (2.5 if re.search("backward|grad", name) else 1)
        )
    if "conv" in name and isinstance(weight := given.get("weight"), Tensor):
        narrow = given["input"] if given.get("transposed") else given.get("grad_output", results[0])
        passes = sum(given.get("output_mask", [True])[:2])
        return float(2 * passes * narrow.numel() * weight[0].numel())
    if "rnn" in name:
        weights = sum(x.numel() for x in tensors if x.dim() == 2)
        return float(2 * tensors[0].shape[:-1].numel() * weights * (1 + ("backward" in name)))
    if name == "matmul_backward":
        return float(2 * sum(given["mask"]) * given["grad"].numel() * given["self"].shape[-1])
    if re.fullmatch(r"(add|badd)?b?(mm|mv)|v?dot|matmul", name):
        return float(2 * results[0].numel() * tensors[-2].shape[-1])
    # For plain matrices this is exact, since each of the three sizes occurs in two of them.
    return 2 * math.sqrt(math.prod(sorted(map(Tensor.numel, tensors))[-2:]) * results[0].numel())


def cut_short(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Drop the digits of float32 values that `dtype` lacks, which is worse than rounding them."""
    dropped = round(unit_roundoff(dtype) / unit_roundoff(torch.float32))
    return (x.view(torch.int32) & -dropped).view(x.dtype) if x.dtype == torch.float32 else x


class Shortened(TorchDispatchMode):
    """Cuts the float64 inputs of products short, as `mode_of` says for their kind."""

    def __init__(self, mode_of: Callable[[str], str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mode_of = mode_of

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = kind_of_product(func)
        if kind and (dtype := REDUCED.get(self._mode_of(kind))):

            def cut(x: Tensor) -> Tensor:
                return cut_short(x.float(), dtype).double() if x.dtype == torch.float64 else x

            args = map_tensors(cut, args)
        return func(*args, **(kwargs or {}))
