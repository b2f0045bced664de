"""Slow imports that a fork server makes once, for all of its workers."""

import gc
from contextlib import suppress
from importlib import import_module

from gradgauge.core.torch_internals import SLOW_IMPORT

for name in (SLOW_IMPORT, "numba", "scipy.special"):
    with suppress(ImportError):
        import_module(name)
gc.freeze()  # A collection in a worker then has few objects to visit.
