"""Running trusted code in float64 throughout, and finding out which precision it works in."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.torch_internals import (
    CPU_KEYS,
    SLOW_IMPORT,
    TorchDispatchMode,
    leaves,
    map_leaves,
    written_arguments,
)

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)  # The coarsest is last.
_WORK_PER_OPERATION = 2000
# These move values or make constants, and round nothing unless they narrow the dtype.
EXACT = (
    "clone", "copy", "_to_copy", "_unsafe_view", "cat", "stack", "index", "gather", "embedding",
    "constant_pad", "repeat", "flip", "roll", "where", "masked_fill", "neg", "new_", "zero",
    "ones", "empty", "full", "fill", "slice_", "select_", "lift_fresh", "to.",
)  # fmt: skip


class Float64(TorchDispatchMode):
    """Every operation computes in float64, whatever dtype the code asks for."""

    def __init__(self, random_dtypes: Iterable[torch.dtype] = (), noise: float = 0.0) -> None:
        """Random numbers depend on their dtype, so they are drawn in those of another run.

        Each operation's result is off by a share of up to `noise`, as in Monte Carlo arithmetic.
        """
        super().__init__()  # type: ignore[no-untyped-call]
        self._random_dtypes, self.work = iter(random_dtypes), 0
        self._noise, self._generator = noise, torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Inside a custom operation `to` arrives whole, and is declared a view.
        if (
            func.is_view and func.overloadpacket != torch.ops.aten.to
        ) or func.namespace == "profiler":
            result = func(*args, **kwargs)
            constant = func is torch.ops.aten.lift_fresh.default and _is_float(result)
            return result.double() if constant else result
        if func.namespace not in ("aten", "prims"):
            with self:  # The casts inside a custom operation count too.
                return _run_in(torch.float64, func, args, kwargs, redispatch=True)
        dtype = next(self._random_dtypes, torch.float64) if _is_random(func) else torch.float64
        result = _run_in(dtype, func, args, kwargs)
        sizes = (x.numel() for x in leaves(result) if isinstance(x, Tensor))
        self.work += _WORK_PER_OPERATION + sum(sizes)
        if self._noise and not func.__name__.startswith(EXACT):
            for x in (x for x in leaves(result) if _is_float(x) and x.layout == torch.strided):
                shares = torch.empty(x.shape).uniform_(-1, 1, generator=self._generator)
                x.mul_(1 + self._noise * shares)
        return result


def uncompiled() -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager") if SLOW_IMPORT in sys.modules else nullcontext()


@contextmanager
def float64_by_default() -> Iterator[None]:
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with uncompiled():
            yield
    finally:
        torch.set_default_dtype(usual)


@contextmanager
def in_float64(random_dtypes: Iterable[torch.dtype] = (), noise: float = 0.0) -> Iterator[Float64]:
    with float64_by_default(), Float64(random_dtypes, noise) as mode:
        yield mode


class Trace(TorchDispatchMode):
    """Notes the dtypes of a run's random numbers, and the coarsest rounding behind each tensor."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.random_dtypes: list[torch.dtype] = []
        self.upcasts = False  # Whether the code takes care to leave a half type.
        self._coarsest: dict[int, tuple[torch.dtype, Tensor]] = {}  # The tensor pins its address.

    def precision(self, tensor: Tensor) -> torch.dtype:
        return coarsest(tensor.dtype, self._behind(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = list(filter(_is_float, leaves((args, kwargs))))
        made = list(filter(_is_float, leaves(result)))
        if _is_random(func):
            self.random_dtypes.append((given + made or [torch.empty(0)])[0].dtype)
        if func.__name__.startswith("_to_copy") and given and made:
            self.upcasts |= made[0].itemsize > given[0].itemsize
        inherited = coarsest(torch.float64, *map(self._behind, given))
        for tensor in () if func.is_view else made:
            exact = func.__name__.startswith(EXACT) and all(x.dtype == tensor.dtype for x in given)
            dtype = inherited if exact else coarsest(inherited, tensor.dtype)
            if dtype != torch.float64 and tensor.layout == torch.strided:
                self._coarsest[tensor.untyped_storage().data_ptr()] = dtype, tensor
        return result

    def _behind(self, tensor: Tensor) -> torch.dtype:
        address = tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
        return (
            self._coarsest[address][0] if address and address in self._coarsest else torch.float64
        )


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def _run_in(dtype: torch.dtype, func: Any, args: Any, kwargs: Any, redispatch: bool = False) -> Any:
    """Runs the operation in `dtype`, and gives its results in float64."""
    copies: dict[int, Tensor] = {}

    def cast(value: Any) -> Any:
        if _is_float(value) and value.dtype != dtype:
            return copies.setdefault(id(value), value.to(dtype))
        return dtype if isinstance(value, torch.dtype) and value in _FLOATS else value

    cast_args, cast_kwargs = map_leaves(cast, (args, kwargs))
    if dtype != torch.float64 and not any(map(_is_float, leaves(args))) and "rand" in func.__name__:
        cast_kwargs.setdefault("dtype", dtype)
    result = (
        func.redispatch(CPU_KEYS, *cast_args, **cast_kwargs)
        if redispatch
        else func(*cast_args, **cast_kwargs)
    )
    if not copies and dtype == torch.float64:
        return result
    originals = {}
    for tensor in leaves(written_arguments(func, args, kwargs)):
        if id(tensor) in copies:
            originals[id(copies[id(tensor)])] = tensor.copy_(copies[id(tensor)])
    return map_leaves(lambda x: originals.get(id(x), x.double() if _is_float(x) else x), result)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in _FLOATS


def _is_random(func: Any) -> bool:
    # Attention has the tag even without dropout, and random integers depend on no float dtype.
    return torch.Tag.nondeterministic_seeded in func.tags and not re.search(
        "attention|randint|randperm", func.__name__
    )
