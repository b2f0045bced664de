"""How every kernel is compiled and cached."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

Kernel = Callable[..., Any]

_SOURCES = sorted(Path(__file__).parent.glob("*.py"))
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:8]


def kernel(function: Kernel, *, parallel: bool = False) -> Kernel:
    # Numba's cache watches only the kernel's own file, and would miss an edit to a helper.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "parallel": parallel}
    compiled: Kernel
    try:
        compiled = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Numba found no folder that it can write its cache to.
        compiled = numba.njit(**options)(function)
    return compiled


def threaded_kernel(function: Kernel) -> Kernel:
    return kernel(function, parallel=True)
