"""NVIDIA cards."""

from typing import Any

import torch

from gradgauge.devices.base import Accelerator, absent
from gradgauge.errors import Unavailable


class Cuda(Accelerator):
    def __init__(self, name: str) -> None:
        if not torch.backends.cuda.is_built():
            raise absent(name, f"torch {torch.__version__} has no CUDA. Install a CUDA build.")
        if not torch.cuda.is_available():
            raise absent(name, "torch finds no card. Check nvidia-smi and $CUDA_VISIBLE_DEVICES.")
        super().__init__(name, torch.cuda)

    def description(self) -> dict[str, Any]:
        matmul, convolution = torch.backends.cuda.matmul, getattr(torch.backends.cudnn, "conv")  # noqa: B009
        return {
            "model": self.backend.get_device_name(self.index),
            "count": self.backend.device_count(),
            "versions": {"cuda": torch.version.cuda},
            "switches": {
                "matmul_tf32": matmul.fp32_precision == "tf32",
                "cudnn_tf32": convolution.fp32_precision == "tf32",
                "fp16_reduced_precision_reduction": matmul.allow_fp16_reduced_precision_reduction,
                "bf16_reduced_precision_reduction": matmul.allow_bf16_reduced_precision_reduction,
            },
        }

    def require_dtype(self, dtype: torch.dtype) -> None:
        if dtype == torch.bfloat16 and not self.backend.is_bf16_supported():
            raise Unavailable(f"{self.backend.get_device_name(self.index)} has no bfloat16")
