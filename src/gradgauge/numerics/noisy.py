"""The rounding errors of one noisy run, as in Monte Carlo arithmetic.

A noisy run computes in float64, but gives its inputs or its operations the errors that they would
have in a coarser dtype. How far its results move shows how much rounding can explain.

An operation's result is not simply multiplied by random numbers. It is scaled by one random factor,
really rounded, and scaled back. Equal values then get equal errors, as they do in a real run, and a
factor that a whole row shares moves that whole row. To show such factors, fused operations such as
a layer norm are computed by their textbook formula.

Sums are the exception. Their accumulators are taken to be float32 whatever the dtype, so that a
narrow one stands out. Their error grows with the square root of the number of terms. Only a kernel
that scatters its terms adds them in the result's own dtype, since it has no other place for them.
"""

import math
import random
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradgauge.core.tensors import finite_l2, magnitudes, ratio
from gradgauge.core.torch_internals import decomposition, leaves, map_tensors, written_names
from gradgauge.numerics import policy
from gradgauge.numerics.attention import attention, attention_backward
from gradgauge.numerics.formats import (
    FLOAT8_DTYPES,
    compute_dtype,
    is_narrow,
    typical_rounding,
    unit_roundoff,
)

# These move, choose or make values, and round nothing unless they narrow the dtype.
_EXACT = re.compile(
    r"_?(foreach_)?(clone|copy|to_copy|to|unsafe_view|cat|stack|index|index_select|gather|"
    r"embedding|constant_pad_nd|repeat|flip|roll|where|masked_fill|neg|abs|sign|sgn|new_\w+|zero|"
    r"(zeros|ones|empty|full)(_like)?|empty_strided|fill|(slice|select)_\w+|lift_fresh\w*|a?max|"
    r"a?min|maximum|minimum|clamp\w*|relu|threshold_backward|sort|topk|floor|ceil|round|trunc|"
    r"tri[lu]|max_pool\dd\w*|arange|scalar_tensor|assert\w*|local_scalar_dense)_?"
)
_FUSED = re.compile(
    r"\w*(_norm|softmax|loss|entropy|gelu|silu|mish|elu|glu|softplus|hardswish|logsumexp|"
    r"renorm|_euclidean_dist|"
    r"log_sigmoid_forward|(sigmoid|tanh)(?=_backward))(_backward|_backward_data|_with_logits)?"
)
_OWN_FORMULAS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention_for_cpu": attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": attention_backward,
}
_SCATTERS = re.compile(
    r"_?(unsafe_)?(index_(add|put|put_impl|reduce)|scatter\w*|put|col2im|"
    r"(embedding|unfold|upsample|\w*_pad\dd|\w*_pool\dd)\w*_backward)_?"
)
_SUMS_SQUARES = re.compile(r"(_foreach_|linalg_vector_)?norm|var|std")
_ADDITIONS = re.compile(r"_?(foreach_)?(add|sub)_?")
_FLOAT16 = torch.finfo(torch.float16)
_POOL = 1 << 17
_SAMPLED_TERMS = 4096
# A zero moves by this share of a usual rounding, which only decides the side of a kink.
_NUDGE = 2.0**-20
_ALMOST_INFINITE = 1e100

Source = Literal["inputs", "operations", "nearest", "both"]


def is_exact(operation: Any) -> bool:
    moves = operation.is_view or _EXACT.fullmatch(operation.overloadpacket.__name__)
    return bool(moves) and not scatters(operation)


def scatters(operation: Any) -> bool:
    """Tell whether it may add several terms to one element of its result, one after the other."""
    return bool(_SCATTERS.fullmatch(operation.overloadpacket.__name__))


class Rounding:
    """The errors of one noisy run. Pass its inputs through `perturb`, and it to `in_float64`.

    Args:
        dtype: The precision whose errors it imitates.
        source: What gets errors. "nearest" rounds each operation as the dtype really would, which
            also shows what is lost every time, such as a small term beside a large one.
        seed: Chooses the errors.
        gain: Multiplies the errors. Two runs with opposite gains move opposite ways.
        accumulator: The dtype of the sums. By default, it is the one that kernels compute in.
        untie: Whether infinite inputs become huge numbers that differ from each other.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        source: Source,
        seed: int = 0,
        gain: float = 1.0,
        accumulator: torch.dtype | None = None,
        untie: bool = False,
    ) -> None:
        self.dtype, self.source, self.seed, self.gain = dtype, source, seed, gain
        self.accumulator, self.untie = accumulator or compute_dtype(dtype), untie
        self._random = random.Random(seed)
        self._additions = WeakKeyDictionary[Any, int]()  # How many in a row made each storage.

    def perturb(
        self, x: Tensor, dtype: torch.dtype | None = None, *, keeps_zeros: bool = False
    ) -> Tensor:
        """Give a float64 input the error of one rounding to `dtype`, in place, and return it."""
        if self.source in ("inputs", "both") and _is_dense_float(x):
            values, dtype = x.detach(), dtype or self.dtype
            if self.untie:
                values.clamp_(-_ALMOST_INFINITE, _ALMOST_INFINITE)
            size = values.abs().nan_to_num_(0, 0, 0)
            if not (keeps_zeros or values.all()):
                size = size.where(values != 0, _NUDGE * magnitudes(values))
            values.addcmul_(
                size, self._errors(x), value=self._gain(dtype) * typical_rounding(dtype)
            )
        return x

    def operate(
        self,
        operation: Any,
        args: Any,
        kwargs: dict[str, Any],
        run: Callable[..., Any],
        mode: AbstractContextManager[Any],
        formula: Callable[..., Any] | None = None,
    ) -> Any:
        """Return `run(args, kwargs)` with the errors of this operation. `mode` is the caller.

        `formula` computes a fused operation from simple ones, if torch cannot.
        """
        if self.source == "inputs":
            return run(args, kwargs)
        chain = max((self._additions.get(x.untyped_storage(), 0) for x in _floats(args)), default=0)
        textbook = self._by_formula(operation, formula or _formula(operation), args, kwargs, mode)
        exact = is_exact(operation) or _only_overwrites(operation, args, kwargs)
        sums = not (exact or _is_pointwise(operation))
        given = _copies((args, kwargs)) if sums and written_names(operation) else (args, kwargs)
        result = run(args, kwargs)
        made = _floats(args[0] if result is None else result)  # In-place foreach returns nothing.
        name = operation.overloadpacket.__name__
        if exact:
            target: Any = kwargs.get("dtype")
            for x in made if target in FLOAT8_DTYPES else ():
                self._round(x, target)
        else:
            chain = chain + 1 if _ADDITIONS.fullmatch(name) else 0
            for x, value in zip(made, textbook, strict=False):
                if x.shape == value.shape:
                    x.copy_(value.where(value.isfinite(), x))
            if sums:
                self._add_errors_of_sums(operation, given, run, made, first=len(textbook))
            for x in made[len(textbook) :]:
                self._round(
                    x, self.accumulator if chain > policy.LONGEST_NARROW_SUM else self.dtype
                )
        for x in made:
            self._additions[x.untyped_storage()] = chain
        return result

    def _by_formula(
        self,
        operation: Any,
        formula: Any,
        args: Any,
        kwargs: dict[str, Any],
        mode: AbstractContextManager[Any],
    ) -> list[Tensor]:
        """Return a fused operation's results as a chain of simple, noisy operations gives them."""
        if formula is not None:
            if written_names(operation):  # Running statistics must be updated only once.
                args, kwargs = _copies((args, kwargs))
            with suppress(Exception), mode:  # The operation itself then stands in.
                results = _floats(formula(*args, **kwargs))
                # What a kernel keeps for its backward pass may follow another convention.
                return results if re.search("backward|_grad", operation.__name__) else results[:1]
        return []

    def _round(self, x: Tensor, dtype: torch.dtype) -> None:
        if x.numel() == 1 and float(x.item()).is_integer():  # A counter of steps is exact.
            return
        if self.source == "both":  # Opposite runs must get opposite errors on other values.
            amount = self._gain(dtype) * typical_rounding(dtype)
            x.addcmul_(x.nan_to_num(0, 0, 0), self._errors(x), value=amount)
            return
        scale = 1.0 if self.source == "nearest" else 2 ** self._random.random()
        dropped = 53 + round(math.log2(unit_roundoff(dtype))) or 1
        rounded = x * scale
        rounded.view(torch.int64).add_(1 << (dropped - 1)).bitwise_and_(-1 << dropped)
        error = rounded.div_(scale).sub_(x)
        if dtype == torch.float16:
            error = _error_if_subnormal(x, scale).where(x.abs() < _FLOAT16.tiny, error)
        x.add_(error.nan_to_num_(0, 0, 0), alpha=self._gain(dtype))

    def _add_errors_of_sums(
        self, operation: Any, inputs: Any, run: Callable[..., Any], made: list[Tensor], first: int
    ) -> None:
        """Add the accumulator's errors to the results from `first` on. The others have theirs."""
        given, made = sorted(_floats(inputs), key=Tensor.numel)[-2:], made[first:]
        if not (given and made):
            return
        terms, accumulator = [_terms(given, x) for x in made], self.accumulator
        one_way = terms
        if scatters(operation):  # On inputs of 1 it counts its own terms.
            ones = _floats(run(*_map_floats(torch.ones_like, inputs)))
            terms, accumulator = [max(float(x.max()), 1) for x in ones], self.dtype
            # Terms of mixed signs never build up a sum that swallows the next ones.
            unsigned = _floats(run(*_map_floats(torch.abs, inputs)))
            alike = (
                ratio(finite_l2(x), finite_l2(y)) for x, y in zip(made, unsigned, strict=False)
            )
            one_way = [n * min(share, 1) for n, share in zip(terms, alike, strict=False)]
        walks = [typical_rounding(accumulator) * math.sqrt(n / 2) for n in terms]
        power = 2 if _SUMS_SQUARES.fullmatch(operation.overloadpacket.__name__) else 1
        drifts = [max(_one_way_error(x, power, n, accumulator) for x in given) for n in one_way]
        if max(*walks, *drifts) < typical_rounding(self.dtype):
            return
        if torch.Tag.nondeterministic_seeded not in operation.tags:
            # Where the terms cancel, the error follows their size and not that of the result.
            def moved(x: Tensor) -> Tensor:
                return x.addcmul(x.nan_to_num(0, 0, 0), self._errors(x), value=max(walks))

            with suppress(RuntimeError):  # They may have left its domain.
                values = _floats(run(*_map_floats(moved, inputs)))[first:]
                for x, value, walk in zip(made, values, walks, strict=False):
                    x.add_((value - x).nan_to_num_(0, 0, 0), alpha=self.gain * walk / max(walks))
        for x, walk, drift in zip(made, walks, drifts, strict=False):
            shares = self._errors(x) * walk + self._random.choice((-1, 1)) * drift
            x.addcmul_(x.nan_to_num(0, 0, 0), shares, value=self.gain)

    def _gain(self, dtype: torch.dtype) -> float:
        plain = is_narrow(dtype) or self.source == "nearest"
        return self.gain * (1 if plain else policy.WIDE_OPERATION_ROUNDINGS)

    def _errors(self, like: Tensor) -> Tensor:
        """Return numbers with a root mean square of 1, of which none is near 0."""
        count, start = like.numel(), self._random.randrange(_POOL)
        if count <= _POOL:
            return _pool()[start : start + count].view(like.shape)
        starts = [self._random.randrange(_POOL) for _ in range(count // _POOL + 1)]
        return torch.cat([_pool()[n : n + _POOL] for n in starts])[:count].view(like.shape)


def _error_if_subnormal(x: Tensor, scale: float) -> Tensor:
    """Return what float16's fixed spacing near zero does, short of a loss that is underflow."""
    spacing, most = _FLOAT16.tiny * _FLOAT16.eps * scale, policy.SUBNORMAL_ERROR * x.abs()
    return (x / spacing).round_().mul_(spacing).sub_(x).clamp_(-most, most)


def _only_overwrites(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Tell whether the call only assigns values, as `x[mask] = 0.5` does.

    That rounds nothing, and the code may later compare `x` with the value.
    """
    accumulates = kwargs.get("accumulate", any(x is True for x in args[3:4]))
    return "index_put" in operation.__name__ and not accumulates


def _terms(given: list[Tensor], result: Tensor) -> float:
    """Estimate how many terms go into one element of a reduction, a product or a running sum."""
    second, first = sorted([0, *map(Tensor.numel, given)])[-2:]
    if first == result.numel() and not second:
        return max(result.shape, default=1)
    return max(first / result.numel(), math.sqrt(first * second / result.numel()))


def _one_way_error(x: Tensor, power: int, terms: float, accumulator: torch.dtype) -> float:
    """Return the share of a sum that is lost on equal terms, and on those too small to be felt."""
    sample = x.flatten()[:: max(x.numel() // _SAMPLED_TERMS, 1)].abs() ** power
    sample = sample[(sample > 0) & sample.isfinite()]
    if not sample.numel():
        return 0.0
    running = max(min(terms, policy.LONGEST_RUNNING_SUM), terms / 16)
    equal = (int(sample.float().unique(return_counts=True)[1].max()) - 1) / sample.numel()
    unfelt = sample < unit_roundoff(accumulator) * running * sample.mean()
    lost = float(sample[unfelt].sum() / sample.sum())
    return min(equal * running * unit_roundoff(accumulator) / 4 + lost, 1.0)


@cache
def _is_pointwise(operation: Any) -> bool:
    # The foreach forms and the fused optimizers lack the tag.
    listed = re.match(r"_(foreach_(?!norm)|fused_(adam|sgd|adagrad))", operation.__name__)
    return bool(listed) or torch.Tag.pointwise in operation.tags


@cache
def _formula(operation: Any) -> Callable[..., Any] | None:
    name = operation.overloadpacket.__name__
    return decomposition(operation) if _FUSED.fullmatch(name) else _OWN_FORMULAS.get(name)


@cache
def _pool() -> Tensor:
    """Return a fixed stock of errors. Drawing new ones would take most of a run's time."""
    generator = torch.Generator().manual_seed(0)
    numbers = torch.rand(2 * _POOL, generator=generator, dtype=torch.float64).sub_(0.5)
    numbers.add_(numbers.sign(), alpha=0.5)
    return numbers.mul_(math.sqrt(len(numbers)) / finite_l2(numbers))


def _copies(tree: Any) -> Any:
    return map_tensors(Tensor.clone, tree)


def _map_floats(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return map_tensors(lambda x: change(x) if _is_dense_float(x) else x, tree)


def _floats(tree: Any) -> list[Tensor]:
    return [x for x in leaves(tree) if _is_dense_float(x)]


def _is_dense_float(x: Any) -> bool:
    plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return plain and x.dtype == torch.float64 and x.numel() > 0
