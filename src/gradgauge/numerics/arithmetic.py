"""The three ways to run a computation: as written, in float64, and in float64 with noise.

`in_float64` makes every operation compute in float64, whatever dtype the code asks for. That gives
the exact answer even for code that casts to float32 inside. With a `Rounding` it gives a noisy run.
`Trace` watches a run as written, and finds out which precision the code works in.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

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
from gradgauge.numerics.formats import FLOAT8_DTYPES, HALF_DTYPES, coarsest
from gradgauge.numerics.noisy import Rounding, is_exact
from gradgauge.numerics.products import kind_of_product
from gradgauge.numerics.scaled_products import SCALED_PRODUCTS

_FLOATS = (torch.float64, torch.float32, *HALF_DTYPES, *FLOAT8_DTYPES)
_WORK_PER_OPERATION = 2000


class Float64(TorchDispatchMode):
    """Every operation computes in float64, whatever dtype the code asks for.

    Args:
        random_dtypes: The dtype of each random draw in a run as written. Random numbers depend on
            their dtype, so they are drawn in these.
        rounding: The errors of a noisy run.
    """

    def __init__(
        self, random_dtypes: Iterable[torch.dtype] = (), rounding: Rounding | None = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._random_dtypes, self._rounding, self.work = iter(random_dtypes), rounding, 0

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
        if product := SCALED_PRODUCTS.get(func.__name__):
            with self:
                return product(*args, **kwargs)
        dtype = next(self._random_dtypes, torch.float64) if _is_random(func) else torch.float64
        run = partial(_run_in, dtype, func)
        if self._rounding is None:
            result = run(args, kwargs)
        else:
            result = self._rounding.operate(func, args, kwargs, run, self)
        self.work += _work(func, args, result)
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
def in_float64(
    random_dtypes: Iterable[torch.dtype] = (), rounding: Rounding | None = None
) -> Iterator[Float64]:
    """Run the block in float64. `Float64` describes the arguments."""
    with float64_by_default(), Float64(random_dtypes, rounding) as mode:
        yield mode


class Jitter(TorchDispatchMode):
    """Moves each operation's result by a rounding, for code that cannot run in float64."""

    def __init__(self, rounding: Rounding) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # An error of less than half a last place would be rounded away again.
        gain = rounding.gain * (2 if rounding.dtype in HALF_DTYPES else 1)
        self._rounding = Rounding(rounding.dtype, "inputs", rounding.seed, gain)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = args[0] if result is None else result  # In-place foreach returns nothing.
        for x in () if is_exact(func) or func.namespace != "aten" else leaves(made):
            is_a_count = _is_float(x) and x.numel() == 1 and float(x.item()).is_integer()
            if _is_float(x) and x.layout == torch.strided and not is_a_count:
                x.copy_(self._rounding.perturb(x.cpu().double(), x.dtype).to(x.dtype))
        return result


class Trace(TorchDispatchMode):
    """Notes the dtypes of a run's random numbers, and the coarsest rounding behind each tensor."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.random_dtypes: list[torch.dtype] = []
        self.upcasts = False  # Whether the code takes care to leave a half type.
        self.products: set[str] = set()  # The kinds that it has, as `kind_of_product` names them.
        self.work = 0
        self._coarsest = WeakKeyDictionary[Any, torch.dtype]()  # For each storage.

    def precision(self, tensor: Tensor) -> torch.dtype:
        """Return the coarsest dtype that was computed in on the way to this tensor."""
        return coarsest(_worked_in(tensor.dtype), self._behind(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.work += 0 if func.is_view else _work(func, args, result)
        self.products |= {kind_of_product(func)} - {""}
        given = list(filter(_is_float, leaves((args, kwargs))))
        made = list(filter(_is_float, leaves(result)))
        if _is_random(func):
            self.random_dtypes.append((given + made or [torch.empty(0)])[0].dtype)
        if func.__name__.startswith("_to_copy") and given and made:
            self.upcasts |= made[0].itemsize > given[0].itemsize > 1
        inherited = coarsest(torch.float64, *map(self._behind, given))
        for tensor in () if func.is_view else made:
            exact = is_exact(func) and all(x.dtype == tensor.dtype for x in given)
            dtype = inherited if exact else coarsest(inherited, _worked_in(tensor.dtype))
            if dtype != torch.float64 and tensor.layout == torch.strided:
                self._coarsest[tensor.untyped_storage()] = dtype
        return result

    def _behind(self, tensor: Tensor) -> torch.dtype:
        if tensor.layout != torch.strided:
            return torch.float64
        return self._coarsest.get(tensor.untyped_storage(), torch.float64)


def _work(func: Any, args: Any, result: Any) -> int:
    """Return a rough cost of an operation, which is mostly the number of elements that it makes."""
    work = _WORK_PER_OPERATION + sum(x.numel() for x in leaves(result) if isinstance(x, Tensor))
    if func.__name__.startswith("_scaled_dot_product") and "backward" not in func.__name__:
        work += args[0].shape[:-1].numel() * args[1].shape[-2]  # Its hidden scores.
    return work


def _worked_in(dtype: torch.dtype) -> torch.dtype:
    """Values are only stored in float8. Noisy runs round at each cast to it."""
    return torch.float32 if dtype in FLOAT8_DTYPES else dtype


def _run_in(dtype: torch.dtype, func: Any, args: Any, kwargs: Any, redispatch: bool = False) -> Any:
    """Run the operation in `dtype`, and return its results in float64."""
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
