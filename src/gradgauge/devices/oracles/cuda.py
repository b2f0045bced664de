"""Oracles for CUDA's fused attention. cuDNN's other operators have decompositions in torch."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.devices.oracles.formula import Formula
from gradgauge.devices.oracles.shared import OF_CARDS
from gradgauge.numerics import attention


def _options(query: Tensor, key: Tensor, given: dict[str, Any], flash: bool) -> dict[str, Any]:
    options = {"is_causal": given["is_causal"], "attn_mask": given.get("attn_bias")}
    if flash and given["is_causal"]:  # It aligns the last query with the last key.
        hidden = query.new_full((query.shape[-2], key.shape[-2]), -math.inf)
        options = {"is_causal": False, "attn_mask": hidden.triu(1 + key.shape[-2] - len(hidden))}
    return options | {"scale": given["scale"], "dropout_p": 0.0}


def forward(query: Tensor, key: Tensor, value: Tensor, flash: bool, **given: Any) -> tuple[Tensor]:
    return (attention.attention(query, key, value, **_options(query, key, given, flash)),)


def backward(query: Tensor, key: Tensor, value: Tensor, flash: bool, **given: Any) -> Any:
    upstream, unused = given["grad_out" if "grad_out" in given else "grad_out_"], torch.empty(0)
    options = _options(query, key, given, flash)
    return attention.attention_backward(upstream, query, key, value, unused, unused, **options)


TABLE = OF_CARDS | {
    f"aten._scaled_dot_product_{kind}_attention{suffix}": [
        Formula(partial(compute, flash=kind == "flash"))
    ]
    for kind in ("flash", "efficient", "cudnn")
    for suffix, compute in (("", forward), ("_backward", backward))
}
