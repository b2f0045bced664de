"""Inputs that are slow to make, made once."""

import contextlib
import os
import pickle
from collections.abc import Callable
from pathlib import Path

import platformdirs
import torch

from gradgauge.declarations.fingerprint import fingerprint
from gradgauge.declarations.workload import Inputs


def cached(make: Callable[[], Inputs]) -> Inputs:
    """What `make()` returns, from the user's cache unless its code has changed."""
    folder = Path(os.environ.get("GRADGAUGE_CACHE") or platformdirs.user_cache_dir("gradgauge"))
    path = folder / f"{make.__name__}-{fingerprint(make)}.pt"
    with contextlib.suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        stored: Inputs = torch.load(path, weights_only=True, mmap=True)
        return stored
    inputs = make()
    unfinished = path.with_suffix(f".{os.getpid()}.tmp")
    with contextlib.suppress(
        OSError, RuntimeError
    ):  # A cache that cannot be written only costs time.
        folder.mkdir(parents=True, exist_ok=True)
        try:
            torch.save(inputs, unfinished)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
    return inputs
