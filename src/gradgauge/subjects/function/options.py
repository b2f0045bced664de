"""Other values for a function's options and plain numbers, found from its signature and its code.

These are only candidates. Which of them make sense is for the trusted code to say.
"""

import enum
import inspect
import re
import types
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

Place = Literal["argument", "constructor", "mode"]
NONSENSE = "no such choice"  # Shows what a function does with a word that it does not know.
_MOST_WORDS = 24
_AXIS = re.compile(r"(^|_)(dim|axis)\d?$")
# A negative value of most other numbers is meaningless, or switches them off.
_SIGNED = re.compile("scale|slope|factor|coef|shift|offset|bias|exponent|power|value|^weight$")
_REAL = re.compile("scal|cap$|eps|temperature|clip|clamp|margin|smoothing|threshold|^(min|max)$")
_WHOLE = re.compile("window|top_?k|ignore_index")
_USUAL_WORDS = {"reduction": ("none", "mean", "sum", "batchmean"), "approximate": ("none", "tanh")}


class Option(NamedTuple):
    """One argument that both implementations take, with its present value."""

    place: Place
    name: str
    value: Any
    annotation: Any = inspect.Parameter.empty
    default: Any = inspect.Parameter.empty

    @property
    def is_an_axis(self) -> bool:
        return bool(_AXIS.search(self.name)) and (type(self.value) is int or self.value is None)

    def stored(self, value: Any) -> Any:
        """Return a value as plain data, which can pass between processes."""
        return {"member": value.name} if isinstance(value, enum.Enum) else value

    def restored(self, stored: Any) -> Any:
        if isinstance(stored, dict):
            return next(x for x in self._members() if x.name == stored["member"])
        return stored

    def safe_values(self) -> list[Any]:
        """Return the other values that its type declares, or that any count can take."""
        kinds, value = _kinds(self.annotation), self.value
        literals = (typing.get_args(x) for x in kinds if typing.get_origin(x) is Literal)
        found = [each for choices in literals for each in choices] + self._members()
        if type(value) is bool or (value is None and bool in kinds):
            found += [True, False]
        if type(value) is int and value > 1 and not found and not self.is_an_axis:
            found += [value // 2, 2 * value]
        return self._others(found)

    def guesses(self, words: list[str], most_axes: int) -> list[Any]:
        """Return values that are worth a case only if they change the trusted code's result."""
        kinds, value, found = _kinds(self.annotation), self.value, list[Any]()
        untyped = value is None and self.annotation is inspect.Parameter.empty
        if self.safe_values() and type(value) is not int:
            pass
        elif type(value) is str:
            found += [*_USUAL_WORDS.get(self.name, ()), *words][:_MOST_WORDS]
        elif self.is_an_axis:
            found += [-1, *range(most_axes), -2]
        elif type(value) is float or (type(value) is int and float in kinds):
            found += _other_numbers(self.name, value)
        elif type(value) is int:
            found += [0, 1, value + 1] if value >= 0 else [0, 2, -1]
        elif value is None and (float in kinds or (untyped and _REAL.search(self.name))):
            found += [0.5, 0.0]
        elif value is None and (int in kinds or (untyped and _WHOLE.search(self.name))):
            found += [3, 0]
        if type(None) in kinds or self.default is None:
            found.append(None)
        return [each for each in self._others(found) if each not in self.safe_values()]

    def _members(self) -> list[Any]:
        kinds = (type(self.value), *_kinds(self.annotation))
        return [x for k in kinds if isinstance(k, type) and issubclass(k, enum.Enum) for x in k]

    def _others(self, values: list[Any]) -> list[Any]:
        plain = (x for x in values if isinstance(x, enum.Enum | bool | int | float | str | None))
        return [
            x for x in dict.fromkeys(plain) if isinstance(self.value, Tensor) or x != self.value
        ]


def parameters_of(target: Any) -> dict[str, inspect.Parameter] | None:
    """Return the named parameters, with annotations evaluated, or None if they are unknown."""
    try:
        signature = inspect.signature(target.forward if isinstance(target, nn.Module) else target)
    except (ValueError, TypeError):
        return None
    with suppress(Exception):  # A name may be imported only for type checkers.
        function = target.forward if isinstance(target, nn.Module) else target
        signature = inspect.signature(function, eval_str=True)
    every = list(signature.parameters.values())
    if [each.kind for each in every[:1]] == [inspect.Parameter.VAR_POSITIONAL]:
        return None
    return {p.name: p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def options_of(
    place: Place, sides: list[Any], positional: Mapping[str, Any], named: Mapping[str, Any]
) -> tuple[list[Option], list[str]]:
    """Return the options of all the sides, and the names of those that some side lacks.

    Args:
        place: Where the sides take them.
        sides: The functions, modules or classes, with the subject first.
        positional: The arguments that go by position, under their names in reports.
        named: The arguments that go by name.
    """
    known = [each for each in map(parameters_of, sides) if each is not None]
    declared = {name: [each[name] for each in known if name in each] for name in named}
    for index, name in enumerate(positional):
        in_order = (list(each.values())[index : index + 1] for each in known)
        by_name = [each[name] for each in known if name in each]
        declared[name] = by_name or [parameter for each in in_order for parameter in each]
    values, lacking = {**positional, **named}, []
    taken = {name for each in known for name in list(each)[: len(positional)]}
    for name, parameter in (parameters_of(sides[0]) or {}).items():
        if name not in {*values, *taken} and parameter.default is not parameter.empty:
            if all(name in each for each in known):
                declared[name], values[name] = [each[name] for each in known], parameter.default
            else:
                lacking.append(name)
    return [_option(place, name, values[name], declared[name]) for name in values], lacking


def words_in(target: Any) -> list[str]:
    """Return the words that a function or module names in its code or quotes in its docstring."""
    target = getattr(target, "func", target)
    owner = type(target) if isinstance(target, nn.Module) else target
    members = vars(owner).values() if isinstance(owner, type) else [inspect.unwrap(owner)]
    codes = [each.__code__ for each in members if hasattr(each, "__code__")]
    found = [word for code in codes for word in _constants(code.co_consts)]
    found += re.findall(r"""['"`](\w+)['"`]""", getattr(owner, "__doc__", None) or "")
    return [word for word in dict.fromkeys(found) if re.fullmatch(r"[A-Za-z][\w-]{0,19}", word)]


def _option(place: Place, name: str, value: Any, declared: list[inspect.Parameter]) -> Option:
    annotations = (each.annotation for each in declared if each.annotation is not each.empty)
    annotation = next(annotations, inspect.Parameter.empty)
    optional = declared and all(each.default is None for each in declared)
    return Option(place, name, value, annotation, None if optional else inspect.Parameter.empty)


def _kinds(annotation: Any) -> list[Any]:
    if isinstance(annotation, str):
        builtins = {"bool": bool, "int": int, "float": float, "None": type(None)}
        return [builtins.get(word, object) for word in re.split(r"\W+", annotation)]
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return list(typing.get_args(annotation)) if is_union else [annotation]


def _other_numbers(name: str, value: float) -> list[float]:
    if name.startswith("eps") and abs(value) < 1e-4:
        return [1e-3, 0.0]  # The first is large enough to matter beside ordinary values.
    found = [0.7 * value, 0.0, *[2.5 * value] * (value >= 1)] if value else [0.1]
    if _SIGNED.search(name):  # It is no fraction, so it may be negative or above 1.
        found += [-found[0], *[2.5] * (value < 1)]
    return [float(f"{each:.3g}") for each in found if abs(each) < 1e30]


def _constants(values: Any) -> Iterator[str]:
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, tuple | frozenset):
            yield from sorted(_constants(value))
