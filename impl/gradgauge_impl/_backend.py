"""The choice among a routine's portable form, its CPU kernel and its Triton kernel."""

import os
import platform
from collections.abc import Callable
from typing import Literal, get_args

import torch
from torch import Tensor

from gradgauge_impl import _triton
from gradgauge_impl._boundary import PLAIN_TYPES, is_readable
from gradgauge_impl._torch_internals import is_recording, is_transforming

Backend = Literal["auto", "portable", "fused", "triton"]
Form = Literal["portable", "fused", "triton"]
_BACKENDS = get_args(Backend)

_FUSED: dict[Form, Form] = {"fused": "fused"}
_BOTH: dict[Form, Form] = {"fused": "fused", "triton": "triton"}
# For each routine and back end, the form that runs. `auto` takes the first that applies.
FORMS: dict[str, dict[Form, Form]] = {
    **dict.fromkeys(("FusedRMSprop", "GRDA", "entropy", "neglogp"), _BOTH),
    # A distribution has one back end for all of its methods, and must still be able to draw.
    **dict.fromkeys(("mode", "noise_mode", "sample"), _FUSED | {"triton": "portable"}),
    **dict.fromkeys(("log_esp", "smooth_topk_loss"), _FUSED),
    **dict.fromkeys(("fisher_vector_product", "conjugate_gradient", "sever"), _FUSED),
    "hard_topk_loss": {},
}
# The kinds of device on which `verify` has passed on real hardware. Elsewhere `auto` keeps off.
VERIFIED_ON: dict[Form, tuple[str, ...]] = {"fused": ("cpu",), "triton": ()}

# Without the instructions, LLVM calls a library function that Numba does not link.
_CONVERTS_FLOAT16 = platform.machine().lower() in ("aarch64", "arm64") or (
    torch.backends.cpu.get_cpu_capability().startswith("AVX") and "NUMBA_CPU_NAME" not in os.environ
)


def check_backend(backend: str) -> None:
    if backend not in _BACKENDS:
        raise ValueError(
            f"backend must be one of {', '.join(map(repr, _BACKENDS))}, got {backend!r}"
        )


def choose(routine: str, backend: Backend, *tensors: Tensor, obstacle: str | None = None) -> Form:
    """The form to run on these. `obstacle` is a reason of the routine's own against any kernel."""
    check_backend(backend)
    forms = FORMS[routine]
    if backend == "auto":
        for kernel in () if obstacle else forms.values():
            kinds = VERIFIED_ON.get(kernel, ())
            if kinds and _kind(tensors[0]) in kinds and not _obstacle(kernel, tensors):
                return kernel
        return "portable"
    if backend == "portable" or forms.get(backend) == "portable":
        return "portable"
    reason = (
        _obstacle(backend, tensors) or obstacle
        if backend in forms
        else f"{routine} has no such kernel"
    )
    if reason:
        raise ValueError(f"backend={backend!r} cannot apply: {reason}. Use 'auto' or 'portable'.")
    return backend


def _kind(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu else tensor.device.type  # The first is far quicker to ask.


def _cpu_obstacle(tensor: Tensor) -> str | None:
    if not tensor.is_cpu:
        return f"the kernels run on the CPU and a tensor is on {tensor.device}"
    if tensor.dtype == torch.float16 and not _CONVERTS_FLOAT16:
        return "this processor has no float16 conversion instructions"
    return None


_OF_THE_DEVICE: dict[Form, Callable[[Tensor], str | None]] = {
    "fused": _cpu_obstacle,
    "triton": _triton.obstacle,
}


def _obstacle(kernel: Form, tensors: tuple[Tensor, ...]) -> str | None:
    if is_transforming():
        return "the kernels do not work under torch.func or forward-mode differentiation"
    # The compiler sees a kernel as one operation, which checks its tensors when it runs.
    eager = not torch.compiler.is_compiling()
    for tensor in tensors:
        if reason := _OF_THE_DEVICE[kernel](tensor):
            return reason
        plain = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
        if not plain or (eager and not is_readable(tensor, _kind(tensor))):
            return (
                f"a tensor is sparse, wraps another or is of a subclass ({type(tensor).__name__})"
            )
    return (
        "torch.jit.trace and make_fx cannot record a kernel" if eager and is_recording() else None
    )
