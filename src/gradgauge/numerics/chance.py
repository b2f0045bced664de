"""Putting noise into an optimizer's arithmetic, and taking its own randomness in hand."""

import random
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.torch_internals import TorchDispatchMode
from gradgauge.numerics.formats import HALF_DTYPES
from gradgauge.numerics.noisy import is_exact

# An element of these is a sum, and has the error of its terms however small it is itself.
_PRODUCTS = ("mm", "bmm", "mv", "addmm", "addmv", "baddbmm", "linalg_", "_linalg_", "_fft")
_PLAIN = (Tensor, torch.nn.Parameter)
_POOL = 1 << 17


class Noise(TorchDispatchMode):
    """Each operation's result is off by a share of up to `amount`, as in Monte Carlo arithmetic.

    A result in a half type is off by up to one unit in its last place, if that is more.
    """

    def __init__(self, amount: float, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._scales = {d: max(torch.finfo(d).eps / abs(amount), 1) for d in HALF_DTYPES}
        self._shares, self._places, self.operations = amount * _pool(), random.Random(seed), 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        rounds, summed = _kind(func)
        if rounds:
            self.operations += 1
            made = args[0] if result is None else result  # In-place foreach returns nothing.
            for x in made if isinstance(made, list | tuple) else [made]:
                if type(x) in _PLAIN and x.is_floating_point() and x.layout == torch.strided:
                    self._spoil(x, summed)
        return result

    def _spoil(self, x: Tensor, summed: bool) -> None:
        if (count := x.numel()) == 1 and float(x).is_integer():  # A counter of steps is exact.
            return
        shares = self._shares if count <= _POOL else self._shares.repeat(count // _POOL + 1)
        start = self._places.randrange(_POOL)
        part = shares[start : start + count].view(x.shape)
        size = x.square().mean().sqrt() if summed else x.nan_to_num(0, 0, 0)
        positive = summed and count and float(x.min()) >= 0  # As singular values must stay.
        x.addcmul_(part, size, value=self._scales.get(x.dtype, 1))
        if positive:
            x.abs_()


class GlobalGenerator(TorchDispatchMode):
    """Code with a generator of its own draws from the global one instead."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.draws = self.used = False  # Whether it drew at all, and from such a generator.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.draws |= torch.Tag.nondeterministic_seeded in func.tags
        if kwargs and kwargs.get("generator") is not None:
            self.used, kwargs = True, kwargs | {"generator": None}
        return func(*args, **(kwargs or {}))


@cache
def _pool() -> Tensor:
    """Drawing new numbers for each operation would take most of the time."""
    generator = torch.Generator().manual_seed(0)
    return torch.empty(2 * _POOL, dtype=torch.float64).uniform_(-1, 1, generator=generator)


@cache
def _kind(func: Any) -> tuple[bool, bool]:
    name = func.__name__
    return func.namespace == "aten" and not is_exact(func), name.startswith(_PRODUCTS)
