"""How every kernel is compiled and cached."""

import hashlib
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.extending import register_jitable

Compiled = Callable[..., Any]

_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(__file__).parents[1] / "_rows.py"]
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:16]


def compile_cached(function: Compiled, *, parallel: bool = False) -> Compiled:
    # Numba's cache watches only the kernel's own file, and would miss an edit to a helper.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    with suppress(OSError):  # It is then cached beside the package.
        code = function.__code__
        function.__code__ = code.replace(co_filename=_shared_copy(code.co_filename))
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "parallel": parallel}
    options["no_cfunc_wrapper"] = True
    compiled: Compiled
    try:
        compiled = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Numba found no folder that it can write its cache to.
        compiled = numba.njit(**options)(function)
    return compiled


@cache
def _shared_copy(file: str) -> str:
    """Return a copy of a source file that every install with the same kernels shares.

    Numba caches a function beside its file. So a new install, or the gate's copy of a commit, has
    nothing to compile unless a kernel has changed.
    """
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    copy = Path(home, "gradgauge", f"kernels-{_SOURCE_DIGEST}", Path(file).name).absolute()
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        Path(shutil.copyfile(file, copy.with_suffix(f".{os.getpid()}"))).replace(copy)
    return str(copy)


def helper(function: Compiled) -> Compiled:
    """A function that only kernels call."""
    jitable: Compiled = register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function)
    return jitable


def inlined(function: Compiled) -> Compiled:
    """A helper for an inner loop."""
    options = {"error_model": "numpy", "no_cfunc_wrapper": True, "forceinline": True}
    jitable: Compiled = register_jitable(**options)(function)
    return jitable
