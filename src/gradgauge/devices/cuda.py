"""NVIDIA cards."""

import os
from contextlib import AbstractContextManager
from typing import Any

import torch

from gradgauge.devices.base import Accelerator, absent
from gradgauge.devices.oracles import cuda

_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")


class Cuda(Accelerator):
    remedy = "Check nvidia-smi and $CUDA_VISIBLE_DEVICES."
    oracles = cuda.TABLE

    def __init__(self, name: str) -> None:
        if not torch.backends.cuda.is_built():
            raise absent(name, f"torch {torch.__version__} has no CUDA. Install a CUDA build.")
        super().__init__(name)

    def versions(self) -> dict[str, Any]:
        return {"cuda": torch.version.cuda}

    def switches(self) -> dict[str, Any]:
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        return {
            "matmul_tf32": _uses_tf32(matmul),
            "cudnn_tf32": _uses_tf32(getattr(cudnn, "conv", cudnn)),
            "fp16_reduced_precision_reduction": matmul.allow_fp16_reduced_precision_reduction,
            "bf16_reduced_precision_reduction": matmul.allow_bf16_reduced_precision_reduction,
            "fp16_accumulation": getattr(matmul, "allow_fp16_accumulation", False),
            **{variable: os.environ.get(variable) for variable in _VARIABLES},
        }

    def reduced_precision(self, kind: str) -> str:
        return "TF32" * bool(self.switches()["cudnn_tf32" if kind == "conv" else "matmul_tf32"])

    def in_use(self, *, deterministic: bool) -> AbstractContextManager[None]:  # type: ignore[override]
        if deterministic:  # cuBLAS reads this when it first runs.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        return super().in_use(deterministic=deterministic)


def _uses_tf32(settings: Any) -> bool:
    """Tell whether TF32 is on. Once torch 2.9's `fp32_precision` is set, `allow_tf32` raises."""
    precision = getattr(settings, "fp32_precision", None)
    return bool(settings.allow_tf32 if precision is None else precision == "tf32")
