"""How every kernel is compiled and cached."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.extending import register_jitable

Compiled = Callable[..., Any]

_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(__file__).parents[1] / "_rows.py"]
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:8]


def compile_cached(function: Compiled, *, parallel: bool = False) -> Compiled:
    # Numba's cache watches only the kernel's own file, and would miss an edit to a helper.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "parallel": parallel}
    options["no_cfunc_wrapper"] = True
    compiled: Compiled
    try:
        compiled = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Numba found no folder that it can write its cache to.
        compiled = numba.njit(**options)(function)
    return compiled


def helper(function: Compiled) -> Compiled:
    """A function that only kernels call."""
    jitable: Compiled = register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function)
    return jitable


def inlined(function: Compiled) -> Compiled:
    """A helper for an inner loop."""
    options = {"error_model": "numpy", "no_cfunc_wrapper": True, "forceinline": True}
    jitable: Compiled = register_jitable(**options)(function)
    return jitable
