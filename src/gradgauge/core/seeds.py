"""The global random generators of Python, NumPy and torch."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def seed_everything(seed: int, *, cards: bool = False) -> None:
    """Seed all three. The cards are left out by default, since that takes a millisecond."""
    (torch.manual_seed if cards else torch.default_generator.manual_seed)(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Restore the states of Python, of NumPy and of torch on the CPU after the block."""
    numpy = sys.modules.get("numpy")  # A worker in another environment may lack it.
    of_python, of_numpy = random.getstate(), numpy and numpy.random.get_state()
    of_torch = torch.get_rng_state()
    try:
        yield
    finally:
        torch.set_rng_state(of_torch)
        random.setstate(of_python)
        if numpy:
            numpy.random.set_state(of_numpy)
