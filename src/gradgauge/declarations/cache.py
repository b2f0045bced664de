"""Inputs that are slow to make, made once."""

import contextlib
import os
import pickle
from collections.abc import Callable

import torch

from gradgauge.core.call import Inputs
from gradgauge.core.files import cache_folder
from gradgauge.declarations.fingerprint import fingerprint


def cached(make: Callable[[], Inputs]) -> Inputs:
    """Make slow inputs once, and afterwards read them from the user's cache folder.

    They are made again when `make` changes, or a function, class or constant that it uses.
    Modules that it imports inside its own body are not followed.

    Args:
        make: Takes no arguments and returns a dict of tensors.

    Returns:
        What `make()` returns.

    >>> def activations():
    ...     return {"x": torch.arange(3.0)}
    >>> cached(activations)  # doctest: +SKIP
    {'x': tensor([0., 1., 2.])}
    """
    folder = cache_folder()
    path = folder / f"{make.__name__}-{fingerprint(make)}.pt"
    with contextlib.suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        stored: Inputs = torch.load(path, weights_only=True, mmap=True)
        return stored
    inputs = make()
    unfinished = path.with_suffix(f".{os.getpid()}.tmp")
    with contextlib.suppress(OSError, RuntimeError):  # An unwritable cache only costs time.
        folder.mkdir(parents=True, exist_ok=True)
        try:
            unfinished.touch(0o600)  # The inputs may be real data.
            torch.save(inputs, unfinished)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
    return inputs
