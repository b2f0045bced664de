"""Bounds that a routine's author declares. Where there is one, it replaces the measured noise."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradgauge.numerics import policy
from gradgauge.numerics.checks import WORST, Check, Limit
from gradgauge.numerics.formats import precision, unit_roundoff


@dataclass(frozen=True)
class Bound:
    """The error that a routine allows, stated for float32.

    It shrinks with float64's precision, and half types may add one rounding of the result. It
    limits either each element or the norm. With every limit at 0 the result must be exact.

    Args:
        absolute: Each element may be off by this much, times `scale`.
        relative: Each element may be off by this share of its right value, if that is more.
        norm: The L2 norm of the error may be this share of the right answer's.
        scale: A function that is called like the oracle, and whose result multiplies `absolute`.
        unit_roundoffs: With `norm`, the share is at least this many unit roundoffs of the
            result's own dtype.

    >>> Bound(absolute=1e-6, relative=1e-6).norm
    0.0
    """

    absolute: float = 0.0
    relative: float = 0.0
    norm: float = 0.0
    scale: Callable[..., Tensor] | None = None
    unit_roundoffs: float = 0.0

    def __post_init__(self) -> None:
        if not all(0 <= limit < WORST for limit in (self.absolute, self.relative, self.norm)):
            raise ValueError(f"a bound's limits must be finite and not negative, got {self}")
        if self.norm and (self.absolute or self.relative):
            raise ValueError("a bound limits either the norm or each element, not both")

    def share(self, dtype: torch.dtype) -> float:
        """Return the share of the norm that the error may have in this dtype."""
        return max(self.norm * precision(dtype), self.unit_roundoffs * unit_roundoff(dtype))


def by_norm(share: float, size: float, of: str = "the right answer's L2 norm") -> Limit:
    return Limit("norm", share * size, f"{share:.3g} of {of}")


def largest(checks: Iterable[Check]) -> Check:
    """Choose among checks of one error under several limits.

    The widest limit decides, unless it is too wide to tell anything and a tighter one is met too.
    """
    ranked = sorted(checks, key=lambda check: check.bound_used)
    return next((check for check in ranked if check.status == "ok"), ranked[0])


@dataclass(frozen=True, kw_only=True)
class NotFinite(Check):
    """A failure on NaN or infinity.

    It is excused if the baseline is not finite at the same places.
    """

    finite_part: Check
    places: Mapping[object, Tensor]  # Masks of the elements at fault.

    def is_within(self, other: "NotFinite") -> bool:
        return all(
            key in other.places and bool((mask <= other.places[key]).all())
            for key, mask in self.places.items()
        )


def relative_to_baseline(check: Check, baseline: Check, name: str, *, excuse: bool) -> Check:
    """Widen the check's limit to a few times the error of the variant `name`.

    With `excuse`, the check may also be NaN or infinite wherever that variant is.
    """
    if isinstance(baseline, NotFinite):
        if excuse and isinstance(check, NotFinite) and check.is_within(baseline):
            remark = f"{check.remark}, and the variant {name!r} is not finite there either"
            check = replace(check.finite_part, remark=remark, optional=check.optional)
        baseline = baseline.finite_part
    if check.limit and check.limit.kind == "noise":  # The noise includes the trusted code's error.
        return check
    room = policy.TIMES_THE_BASELINE * baseline.bound_used
    mine, theirs = check.limit, baseline.limit
    if mine and theirs and mine.kind != "element" and mine.value:  # They may differ in kind.
        room *= theirs.value / mine.value
    if room <= 1 or WORST in (check.bound_used, baseline.bound_used):
        return check
    origin, wrong = (
        f"{policy.TIMES_THE_BASELINE} times the error of {name!r}",
        check.wrong_answer_used,
    )
    widened = replace(
        check,
        bound_used=check.bound_used / room,
        wrong_answer_used=wrong and wrong / room,
        limit=check.limit and Limit("baseline", check.limit.value * room, origin),
    )
    return largest([widened, check])
