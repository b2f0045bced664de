"""The outcome of comparing one quantity with what it should be."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# Stands for a NaN or infinite error. Strict JSON has neither; asv skips NaN and hangs on infinity.
WORST = 1e30


@dataclass(frozen=True)
class Check:
    quantity: str
    # The share of the bound that the error takes. Above 1, the check fails.
    bound_used: float
    # The worst element, its value and the right value.
    detail: str = ""
    # Relative L2 error, or another distance from the oracle's answer.
    error: float | None = None
    # Errors below this are rounding or sampling noise, and do not differ from each other.
    noise_floor: float = 0.0
    largest_error: float | None = None
    ulps: float | None = None
    # The largest relative, mean relative and root mean square error, which msprobe grades.
    msprobe: Sequence[float] | None = None
    # For an optimizer's drift: the error at chosen steps, and the step at which it broke down.
    curve: Sequence[tuple[int, float]] | None = None
    first_not_finite: int | None = None

    def __post_init__(self) -> None:
        for name in ("bound_used", "error", "largest_error", "ulps"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(
                    self, name, WORST if math.isnan(value) else min(float(value), WORST)
                )

        if self.msprobe is not None:
            capped = [WORST if math.isnan(value) else min(value, WORST) for value in self.msprobe]
            object.__setattr__(self, "msprobe", capped)

    @classmethod
    def that(cls, quantity: str, holds: bool, otherwise: str) -> "Check":
        """A check with no degrees: it holds or it does not."""
        return cls(quantity, 0.0) if holds else cls(quantity, WORST, otherwise)

    @property
    def passed(self) -> bool:
        return self.bound_used <= 1

    @property
    def gross(self) -> bool:
        """Not inexact but wrong: far beyond the bound, and if measured, off by half or more."""
        return self.bound_used >= 1e3 and (
            self.error is None or self.error >= 0.5 or self.bound_used == WORST
        )

    def __str__(self) -> str:
        excess = f" ({self.bound_used:.3g}x the bound)" if self.bound_used < WORST else ""
        return f"{self.quantity}: {self.detail}{excess}"


def worst_of_each(checks: Iterable[Check]) -> list[Check]:
    """For each quantity, the check that used most of its bound, or else has the largest error."""
    by_quantity: dict[str, list[Check]] = {}
    for check in checks:
        by_quantity.setdefault(check.quantity, []).append(check)
    return [
        max(group, key=lambda check: (check.bound_used, check.error or 0.0))
        for group in by_quantity.values()
    ]
