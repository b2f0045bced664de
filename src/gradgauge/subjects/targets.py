"""Code to measure, and the code to hold it against."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from gradgauge.core.errors import UsageError, explain
from gradgauge.core.torch_internals import leaves
from gradgauge.declarations.variant import Variant

Target = Callable[..., Any] | str
ROUNDING_ALONE = (
    "The oracle is the subject's own float64 run, so of the arithmetic this checks rounding alone, "
    "and would pass a wrong formula. Name a trusted implementation with --against."
)
_LAST_ONE = "Without --against, the oracle is the last implementation's float64 run."


@dataclass(frozen=True)
class Targets:
    """The implementation under test, any `others` beside it, and the trusted one."""

    target: Target
    against: Target | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    subject_options: Mapping[str, Any] = field(default_factory=dict)
    against_options: Mapping[str, Any] = field(default_factory=dict)
    tolerance: float | None = None
    others: Sequence[Target] = ()

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 < self.tolerance < 1:
            raise UsageError(
                f"the tolerance is a share between 0 and 1, such as 0.01; got {self.tolerance}"
            )

    @property
    def name(self) -> str:
        return _name(self.against if self.others and self.against else self.target)

    def variants(self) -> list[Variant]:
        """Return the subjects, and then the trusted code if any. The last one gives the oracle."""
        targets = [self.target, *self.others]
        names = list(map(_name, targets)) if self.others else ["subject"]
        if len({*names, "against"}) <= len(names):
            names = [f"{name}_{number}" for number, name in enumerate(names, 1)]
        subjects = [
            Variant(name, target, self.subject_options, "subject")
            for name, target in zip(names, targets, strict=True)
        ]
        trusted = [] if self.against is None else [self.against]
        return subjects + [Variant("against", each, self.against_options) for each in trusted]

    def declaration(self, variants: list[Variant]) -> dict[str, Any]:
        """Return the arguments that a function's routine and an optimizer's have in common."""
        return {
            "name": self.name,
            "variants": variants,
            "oracle": variants[-1],
            "bound_from": None if self.against is None else "against",
            "note": (_LAST_ONE if self.others else ROUNDING_ALONE) * (self.against is None),
            "oracle_is_subject": self.against is None,
            "hint": self.differing_defaults,
        }

    def differing_defaults(self, named: Collection[str] = (), positional: int = 0) -> str:
        """Say which settings the two sides take differently, apart from the given arguments."""
        given = {*named, *self.options}
        mine, theirs = (
            _settings(each.resolved(), positional) | dict(each.options)
            for each in (self.variants()[0], self.variants()[-1])
        )
        differing = [
            f"{name} is {value!r} in the subject and {theirs[name]!r} in the trusted code"
            for name, value in mine.items()
            if name not in given and theirs.get(name, value) != value
        ]
        return f"The defaults differ: {'; '.join(differing)}." if differing else ""


def _settings(target: Any, positional: int) -> dict[str, Any]:
    """Return the plain defaults of a signature, and the plain attributes of a module."""
    found = dict(vars(target)) if isinstance(target, nn.Module) else {}
    with suppress(TypeError, ValueError):  # Built-in functions have no signature.
        signature = inspect.signature(target.forward if isinstance(target, nn.Module) else target)
        found |= {each.name: each.default for each in [*signature.parameters.values()][positional:]}
    return {
        name: x
        for name, x in found.items()
        if name[0] != "_" and all(map(_is_plain, leaves(x) or [{}]))
    }


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def _name(target: Target) -> str:
    name = re.split("[:.]", label(target))[-1]
    return re.sub(r"\W", "_", name).strip("_") or "subject"


def label(target: Target) -> str:
    return target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)


def load_or_refuse(variant: Variant) -> Callable[..., Any]:
    try:
        return variant.load()
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {label(variant.target)}: {explain(error)}") from None


def resolved_or_refuse(target: Target) -> Any:
    load_or_refuse(variant := Variant("target", target))
    return variant.resolved()
