"""Code to measure, and the code to hold it against."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gradgauge.core.errors import UsageError, explain
from gradgauge.declarations.variant import Variant

Target = Callable[..., Any] | str
TOLERANCE = 1e-5
ROUNDING_ALONE = (
    "The oracle is the subject's own float64 run, so of the arithmetic this checks rounding alone, "
    "and would pass a wrong formula. Name a trusted implementation with --against."
)


@dataclass(frozen=True)
class Targets:
    """The implementation under test, and the trusted one to compare it with."""

    target: Target
    against: Target | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    subject_options: Mapping[str, Any] = field(default_factory=dict)
    against_options: Mapping[str, Any] = field(default_factory=dict)
    tolerance: float = TOLERANCE

    def __post_init__(self) -> None:
        if not 0 < self.tolerance < 1:
            raise UsageError(
                f"the tolerance is a share between 0 and 1, such as 0.01; got {self.tolerance}"
            )

    @property
    def name(self) -> str:
        return re.sub(r"\W", "_", re.split("[:.]", label(self.target))[-1]).strip("_") or "subject"

    def variants(self) -> list[Variant]:
        """The last, in float64, is the oracle."""
        subject = Variant("subject", self.target, self.subject_options, "subject")
        if self.against is None:
            return [subject]
        return [subject, Variant("against", self.against, self.against_options)]

    def declaration(self, variants: list[Variant]) -> dict[str, Any]:
        """What the two kinds of routine declare alike."""
        return {
            "name": self.name,
            "variants": variants,
            "oracle": variants[-1],
            "bound_from": None if self.against is None else "against",
            "note": ROUNDING_ALONE if self.against is None else "",
            "oracle_is_subject": self.against is None,
        }


def label(target: Target) -> str:
    return target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)


def load_or_refuse(variant: Variant) -> Callable[..., Any]:
    try:
        return variant.load()
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {label(variant.target)}: {explain(error)}") from None
