"""Slow imports that a fork server makes once, for all of its workers."""

from importlib import import_module

from gradgauge.torch_internals import SLOW_IMPORT

for name in (SLOW_IMPORT, "numba"):
    import_module(name)
