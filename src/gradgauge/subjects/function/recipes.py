"""Inputs that a function of the user's makes, at the sizes that it is given.

Such a function knows rules that no example shows, so its results are never changed afterwards. To
get hard values all the same, a regime is applied to the normal draws that the function starts from.
Whatever it builds from them, such as `a @ a.T`, then obeys its rules as before.
"""

import inspect
import math
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Call, Inputs
from gradgauge.core.errors import UsageError, explain
from gradgauge.core.seeds import random_state_kept, seed_everything
from gradgauge.core.tensor_files import as_inputs
from gradgauge.core.torch_internals import TorchDispatchMode
from gradgauge.subjects.function.example import Axes, Example, Sizes

MOST_ELEMENTS = 1 << 28  # In all of one call's inputs. The oracle needs 8 bytes for each, and more.
_SHRUNK_ELEMENTS = 1 << 22
_FIRST_SIZES = (16, 24, 20, 12, 28, 36)  # For sizes without a default. No two are alike.
_NORMAL = re.compile("randn|normal")
Change = Callable[[Tensor], Tensor]


class TooLarge(UsageError):
    def __init__(self, what: str, elements: int) -> None:
        super().__init__(
            f"{what} would make {elements:,} elements, and the limit is {MOST_ELEMENTS:,}. "
            "Choose smaller sizes"
        )


@dataclass(frozen=True)
class Recipe:
    """A function that takes sizes by name and returns the inputs."""

    function: Callable[..., Any]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "the function of sizes")

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Its parameters that have a whole number or nothing as their default."""
        found = {}
        for index, each in enumerate(inspect.signature(self.function).parameters.values()):
            if each.default is each.empty and each.kind not in (
                each.VAR_KEYWORD,
                each.VAR_POSITIONAL,
            ):
                found[each.name] = _FIRST_SIZES[index % len(_FIRST_SIZES)]
            elif type(each.default) is int and each.name != "seed":
                found[each.name] = each.default
        return found

    def inputs(
        self, sizes: Mapping[str, int], seed: int = 0, change: Change | None = None
    ) -> Inputs:
        sizes = {**self.sizes, **sizes}
        what = f"{self.name}({', '.join(f'{name}={size}' for name, size in sizes.items())})"
        with random_state_kept():
            seed_everything(seed)
            try:
                with _Watched(what, change):
                    made = self.function(**sizes)
            except TooLarge:
                raise
            except Exception as error:
                raise UsageError(f"{what} raises {explain(error)}") from None
        return as_inputs(made, f"the result of {what}")

    def constructor_arguments(self) -> Sequence[Any]:
        """Return the arguments of the module's class, if this is KernelBench's `get_inputs`."""
        if self.name != "get_inputs" or not (get := self._globals.get("get_init_inputs")):
            return ()
        with random_state_kept():
            seed_everything(0)
            return list(get())

    def within_the_limit(self) -> tuple["Recipe", dict[str, int]]:
        """Return a KernelBench problem that is small enough, and the globals that were changed.

        Many of them take gigabytes. The sizes that only `get_inputs` reads are then halved.
        """
        if self.name != "get_inputs" or self.sizes or self._fits(MOST_ELEMENTS):
            return self, {}
        code, names = self.function.__code__, self._globals
        needed = getattr(names.get("get_init_inputs"), "__code__", code.replace(co_names=()))
        free = {n: names[n] for n in code.co_names if type(names.get(n)) is int}
        free = {name: size for name, size in free.items() if name not in needed.co_names}
        while max(free.values(), default=0) > 1:
            free[max(free, key=free.__getitem__)] //= 2
            smaller = Recipe(types.FunctionType(code, names | free, self.name))
            if smaller._fits(_SHRUNK_ELEMENTS if max(free.values()) > 1 else MOST_ELEMENTS):
                return smaller, {name: size for name, size in free.items() if size != names[name]}
        return self, {}

    @property
    def _globals(self) -> dict[str, Any]:
        return getattr(self.function, "__globals__", {})

    def _fits(self, most: int) -> bool:
        try:
            with torch.device("meta"):
                made = self.function()
        except Exception:  # It needs values, so it will be run as it is.
            return True
        return Call({"made": made}).elements <= most


class _Watched(TorchDispatchMode):
    """Refuses a new tensor that is too large before it is made, and changes the normal draws."""

    def __init__(self, what: str, change: Change | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._what, self._change = what, change

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_a_factory = "device" in kwargs and not any(isinstance(x, Tensor) for x in args)
        if is_a_factory and (elements := _planned(func, args)) > MOST_ELEMENTS:
            raise TooLarge(self._what, elements)
        result = func(*args, **kwargs)
        if self._change and _NORMAL.match(func.__name__) and result.numel():
            values = result.cpu().double().reshape(result.shape or (1,))
            result.copy_(self._change(values).reshape(result.shape))
        return result


def _planned(func: Any, args: Any) -> int:
    """Return the number of elements that one of torch's factories is about to make."""
    if shapes := [each for each in args if isinstance(each, list)]:
        return math.prod(shapes[0])
    numbers = [each for each in args if isinstance(each, int)]
    if func.__name__.startswith("eye"):
        return int(numbers[0] * numbers[-1])
    return int(numbers[0]) if len(args) == len(numbers) == 1 else 0


@dataclass(frozen=True)
class SizedExample(Example):
    """An example that a `Recipe` has made. Each of its `Axes` holds the name of one size."""

    recipe: Recipe = field(kw_only=True)

    @cached_property
    def rules(self) -> dict[str, Any]:
        """Those that the example shows only say in which directions a gradient counts."""
        return {p: rule for p, rule in super().rules.items() if p in self.floats and rule.along}

    def assumptions(self) -> Iterator[str]:
        yield f"the inputs are as {self.recipe.name} makes them"

    def never_varied(self, axes: Sequence[Axes]) -> Iterator[str]:
        yield "the range of any value that does not come from a normal draw"
        yield from (name for name in self.recipe.sizes if name not in map(self.name, axes))

    def axes_by_size(self) -> list[list[tuple[str, int]]]:
        return [[(name, 0)] for name in self.recipe.sizes]

    def name(self, axes: Axes) -> str:
        return str(axes[0][0])

    def size(self, axes: Axes) -> int:
        return self.recipe.sizes[self.name(axes)]

    def elements(self, sizes: Sizes) -> int:
        total = 0.0
        for path, x in self.inputs.items():
            factors = (
                (size / max(self.size(axes), 1)) ** self._powers[self.name(axes)].get(path, 1)
                for axes, size in sizes
            )
            total += x.numel() * math.prod(factors)
        return round(total)

    def made(self, sizes: Sizes, generator: torch.Generator, change: Change | None) -> Inputs:
        seed = int(torch.randint(2**31, (), generator=generator))
        return self.recipe.inputs({self.name(axes): size for axes, size in sizes}, seed, change)

    def broken_rule(self, call: Call) -> str:
        return ""

    @cached_property
    def _powers(self) -> dict[str, dict[str, int]]:
        """For each size, the power of it with which each input grows."""
        found: dict[str, dict[str, int]] = {}
        for name, size in self.recipe.sizes.items():
            try:
                doubled = Call(self.recipe.inputs({name: 2 * size})).tensors()
            except UsageError:
                doubled = {}
            pairs = ((path, x, self.inputs.get(path, x)) for path, x in doubled.items())
            found[name] = {
                path: round(math.log2((x.numel() or 1) / (first.numel() or 1)))
                for path, x, first in pairs
            }
        return found
