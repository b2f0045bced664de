"""The choice between a routine's portable form and its CPU kernel."""

import os
import platform
from typing import Literal, get_args

import torch
from torch import Tensor

from gradgauge_impl._boundary import PLAIN_TYPES, is_readable
from gradgauge_impl._torch_internals import is_recording, is_transforming

Backend = Literal["auto", "portable", "fused"]
_BACKENDS = get_args(Backend)
# Without the instructions, LLVM calls a library function that Numba does not link.
_CONVERTS_FLOAT16 = platform.machine().lower() in ("aarch64", "arm64") or (
    torch.backends.cpu.get_cpu_capability().startswith("AVX") and "NUMBA_CPU_NAME" not in os.environ
)


def check_backend(backend: str) -> None:
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be 'auto', 'portable' or 'fused', got {backend!r}")


def use_fused(backend: Backend, *tensors: Tensor, obstacle: str | None = None) -> bool:
    """Whether to run the kernel on these. `obstacle` is a reason of the routine's own not to."""
    check_backend(backend)
    if backend == "portable":
        return False
    obstacle = _obstacle(tensors) or obstacle
    if backend == "fused" and obstacle is not None:
        raise ValueError(f"backend='fused' cannot apply: {obstacle}. Use 'auto' or 'portable'.")
    return obstacle is None


def _obstacle(tensors: tuple[Tensor, ...]) -> str | None:
    if is_transforming():
        return "the kernels do not work under torch.func or forward-mode differentiation"
    # The compiler sees a kernel as one operation, which checks its tensors when it runs.
    eager = not torch.compiler.is_compiling()
    for tensor in tensors:
        if not tensor.is_cpu:
            return f"the kernels run on the CPU and a tensor is on {tensor.device}"
        plain = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
        if not plain or (eager and not is_readable(tensor)):
            return (
                f"a tensor is sparse, wraps another or is of a subclass ({type(tensor).__name__})"
            )
        if tensor.dtype == torch.float16 and not _CONVERTS_FLOAT16:
            return "this processor has no float16 conversion instructions"
    return (
        "torch.jit.trace and make_fx cannot record a kernel" if eager and is_recording() else None
    )
