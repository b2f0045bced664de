"""Kernels are imported on first use, because importing Numba is slow."""

from functools import cache
from importlib import import_module
from typing import Any


@cache
def kernels(module: str) -> Any:
    return import_module(f"gradgauge_impl.kernels.{module}")
