"""The outcome of comparing one quantity with what it should be."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

from gradgauge.numerics import policy

# Stands for a NaN or infinite error. Strict JSON has neither; asv skips NaN and hangs on infinity.
WORST = 1e30
TOO_WIDE = f"the tolerance is so wide that a result {policy.PLAINLY_WRONG:.0%} off would pass"

# The kinds of error that a failed result can have. Reports group the cases that share one.
Cause = Literal[
    "gain", "offset", "drift", "elements", "underflow", "narrow dtype", "narrow accumulator",
    "scattered", "not finite", "shape",
]  # fmt: skip


@dataclass(frozen=True)
class Limit:
    """The error that a check allows. A failure is reported as "limit: VALUE, which is ORIGIN".

    >>> recall = Limit("element", 0.02, "the shortfall allowed against the exact filter")
    """

    kind: Literal["element", "norm", "baseline", "sensitivity", "statistical", "noise"]
    value: float
    origin: str


@dataclass(frozen=True)
class Check:
    """The outcome of comparing one quantity with what it should be.

    `grade` makes one from two tensors. A judge or an invariant can also make its own.

    Args:
        quantity: What was compared, such as "value" or "gradient of x".
        bound_used: The error as a share of its limit. The check fails above 1.
        detail: The worst element, its value and the right value.
        error: The relative L2 error, or another distance from the oracle's answer.
        noise_floor: Errors below this are rounding or chance, and do not differ from each other.
        largest_error: The largest absolute error.
        ulps: The largest error in units in the last place.
        msprobe: The four figures that msprobe's grade is made from.
        curve: An optimizer's error at chosen steps, or its losses in training.
        first_not_finite: The step at which an optimizer first gave NaN or infinity.
        limit: The limit that was applied.
        wrong_answer_used: The share of the limit that a plainly wrong answer would take.
        skipped: The reason, if nothing was compared.
        remark: What else the reader should know, such as how many values are NaN.
        optional: Whether a case can be `ok` although this check is unchecked.
        independent: Whether a failure has a cause of its own, and is reported beside the first.
        figures: Further numbers, under names of your choice. They are stored with the check.
            `update_lost` and `update_bias` also become the case's metrics of those names.
        msprobe_grade: In an audit, the level that msprobe would give the result.
        cause: The kind of error that a failed result has.
        diagnosis: The same in words, with its size, such as "a gain of 1.005".
        place: The index of the worst element.
        smallest_gain: After a pass, the smallest relative gain that would have failed.
        smallest_element: The same, for the relative error of one element of typical size.

    >>> Check("recall", 2.0, "is 0.90, should be 0.94").status
    'failed'
    >>> Check.that("order", holds=True, otherwise="is not ascending").status
    'ok'
    """

    quantity: str
    bound_used: float
    detail: str = ""
    error: float | None = None
    noise_floor: float = 0.0
    largest_error: float | None = None
    ulps: float | None = None
    msprobe: Sequence[float] | None = None
    curve: Sequence[tuple[int, float]] | None = None
    first_not_finite: int | None = None
    _: KW_ONLY
    limit: Limit | None = None
    wrong_answer_used: float | None = None
    skipped: str | None = None
    remark: str | None = None
    optional: bool = False
    independent: bool = False
    figures: Mapping[str, float] | None = None
    msprobe_grade: str | None = None
    cause: Cause | None = None
    diagnosis: str | None = None
    place: Sequence[int] | None = None
    smallest_gain: float | None = None
    smallest_element: float | None = None

    def __post_init__(self) -> None:
        numbers = ("bound_used", "error", "largest_error", "ulps", "wrong_answer_used")
        for name in (*numbers, "smallest_gain", "smallest_element"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, capped(value))
        if self.msprobe is not None:
            object.__setattr__(self, "msprobe", list(map(capped, self.msprobe)))
        if self.figures is not None:
            figures = {name: max(capped(x), -WORST) for name, x in self.figures.items()}
            object.__setattr__(self, "figures", figures)

    @classmethod
    def that(cls, quantity: str, holds: bool, otherwise: str) -> "Check":
        """Make a check that either holds or does not. `otherwise` says what is wrong if not."""
        return cls(quantity, 0.0) if holds else cls(quantity, WORST, otherwise)

    @classmethod
    def unchecked(cls, quantity: str, reason: str) -> "Check":
        """Make a check which records that the quantity could not be compared, and why."""
        return cls(quantity, 0.0, skipped=reason)

    def without_errors(self) -> "Check":
        """Return a copy without its figures, which then do not count in the case's `error`."""
        return replace(self, error=None, noise_floor=0, largest_error=None, ulps=None, msprobe=None)

    @property
    def status(self) -> Literal["ok", "failed", "unchecked"]:
        """The verdict.

        It is `unchecked` if nothing was compared, or a wrong answer would pass too.
        """
        return "failed" if not self.passed else "unchecked" if self.why_unchecked else "ok"

    @property
    def why_unchecked(self) -> str:
        """The reason why the check cannot tell right from wrong, or an empty string if it can."""
        wide = self.wrong_answer_used is not None and self.wrong_answer_used <= 1
        return self.skipped or TOO_WIDE * wide

    @property
    def passed(self) -> bool:
        """Whether it found no fault. `status` also tells whether it could have found one."""
        return self.bound_used <= 1

    @property
    def gross(self) -> bool:
        """Whether the result is wrong outright: far beyond its limit, and off by half or more."""
        return self.bound_used >= 1e3 and (
            self.error is None or self.error >= 0.5 or self.bound_used == WORST
        )

    def __str__(self) -> str:
        if self.status == "unchecked":
            return f"{self.quantity}: {self.why_unchecked}"
        excess = f" ({self.bound_used:.3g}x the bound)" if self.bound_used < WORST else ""
        found = f"{self.diagnosis}; {self.detail}" if self.diagnosis else self.detail
        return f"{self.quantity}: {found}{excess}"


def capped(value: float) -> float:
    return WORST if math.isnan(value) else min(float(value), WORST)


def worst(checks: Iterable[Check]) -> Check:
    """Return the check that stands for several checks of one quantity.

    A failure comes first, then a pass, then an unchecked one. Among equals it is the nearest to its
    limit.
    """
    ranks = {"unchecked": 0, "ok": 1, "failed": 2}
    return max(checks, key=lambda check: (ranks[check.status], check.bound_used, check.error or 0))


def worst_of_each(checks: Iterable[Check]) -> list[Check]:
    by_quantity: dict[str, list[Check]] = {}
    for check in checks:
        by_quantity.setdefault(check.quantity, []).append(check)
    return [worst(group) for group in by_quantity.values()]
