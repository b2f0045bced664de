"""Where the Triton kernels can run, and launching one. Importing this does not import Triton."""

import os
import sys
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

MOST_PROGRAMS = 65_535  # In a grid, on Ascend. Each program takes as many turns as it must.
_COMPILERS = {"cuda": "nvidia", "npu": "ascend"}
_PLAIN_NPU_FORMATS = (0, 2, 30)  # NCHW, ND and NCDHW. The others are tiled.


@cache
def kernels(module: str) -> Any:
    return import_module(f"gradgauge_impl.triton_kernels.{module}")


@cache
def _interprets() -> bool:
    """Triton reads this once, as it defines a kernel."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def obstacle(tensor: Tensor) -> str | None:
    if torch.compiler.is_compiling():  # `launch` will ask again.
        return None
    if reason := _why_not_on(tensor.device.type):
        return reason
    if (
        tensor.device.type == "npu"
        and sys.modules["torch_npu"].get_npu_format(tensor) not in _PLAIN_NPU_FORMATS
    ):
        return "a tensor is in one of Ascend's tiled formats"
    return None


@cache
def _why_not_on(kind: str) -> str | None:
    try:
        compilers = import_module("triton.backends").backends
    except Exception as error:
        return (
            f"Triton does not import ({error}). Install gradgauge[triton] for CUDA, or "
            "triton-ascend for Ascend"
        )
    if _interprets():
        return None if kind == "cpu" else f"Triton's interpreter takes CPU tensors, not {kind} ones"
    if kind not in _COMPILERS:
        return (
            f"Triton runs on CUDA and Ascend cards, and a tensor is on {kind}. To try it on the "
            "CPU, slowly, set TRITON_INTERPRET=1 before Python starts"
        )
    if _COMPILERS[kind] not in compilers or (kind == "npu" and "torch_npu" not in sys.modules):
        return f"this Triton has no compiler for {kind}. An Ascend card needs triton-ascend"
    return None


def launch(kernel: Any, device: torch.device, turns: int, *args: Any, **constants: Any) -> None:
    if reason := _why_not_on(device.type):
        raise ValueError(f"backend='triton' cannot apply: {reason}.")
    # The interpreter computes with NumPy, which would warn of what masked lanes hold.
    context = (
        np.errstate(all="ignore")
        if _interprets()
        else torch.get_device_module(device).device(device)
    )
    with context:
        if turns:
            kernel[(min(turns, MOST_PROGRAMS),)](turns, *args, **constants)


def upload(values: Any, device: torch.device) -> Tensor:
    """A copy of an array, for which the host does not wait."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
