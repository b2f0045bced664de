"""The choice between a routine's portable form and its CPU kernel."""

from typing import Literal, get_args

Backend = Literal["auto", "portable", "fused"]


def check_backend(backend: str) -> None:
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be 'auto', 'portable' or 'fused', got {backend!r}")


def use_fused(backend: Backend, obstacle: str | None) -> bool:
    """Whether to run the kernel. `obstacle` says why it cannot run, if it cannot."""
    check_backend(backend)
    if backend == "fused" and obstacle is not None:
        raise ValueError(f"backend='fused' cannot apply: {obstacle}. Use 'auto' or 'portable'.")
    return backend != "portable" and obstacle is None


def require_portable(backend: Backend, routine: str) -> None:
    use_fused(backend, f"{routine} has no fused kernel")
