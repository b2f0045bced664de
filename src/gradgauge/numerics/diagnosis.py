"""Saying what kind of error a failed result has. Nothing here changes a verdict."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradgauge.core.tensors import l2
from gradgauge.numerics.checks import Cause
from gradgauge.numerics.formats import HALF_DTYPES, is_narrow, last_place, name_of

_FEW = 1 / 3  # A fault in more than this share of the elements is no longer described by its place.
_EXPLAINED = 1 / 4  # A pattern explains an error if it leaves less than this share of it.
_FAR_OFF = 1e6  # So many times an element's size is no longer given as a percentage.
_NUMBERS = "one two three four five six seven eight nine".split()  # noqa: SIM905


class Diagnosis(NamedTuple):
    cause: Cause
    text: str


class Evidence(NamedTuple):
    """A failed result. All tensors have its shape."""

    got: Tensor
    error: Tensor
    exact: Tensor
    signal: Tensor  # What was computed: the result itself, or the update.
    spread: Tensor  # The noise.
    limits: Tensor  # The most that each element may be off.


def diagnose(
    evidence: Evidence, norm_limit: float, fits_a_narrow_accumulator: Callable[[], bool]
) -> Diagnosis:
    """Return the simplest description that accounts for the error."""
    got, error, exact, signal, spread, limits = evidence
    ratios, wrong = error / spread, error.abs() > limits
    allowed = norm_limit * math.sqrt(error.numel())
    local = 0 < int(wrong.sum()) <= _FEW * wrong.numel() and l2(ratios[~wrong]) <= allowed
    found = _underflow(got, exact, wrong) or _narrowed(got, error, exact)
    if not found and local:
        found = _elements(got, error, signal, wrong)
    if found := found or _bias(got.dtype, ratios, exact, signal, spread, allowed):
        return found
    times = f"{_figure(l2(ratios) / math.sqrt(error.numel()))} times the noise"
    if fits_a_narrow_accumulator():
        return Diagnosis("narrow accumulator", f"errors of {times}, as from a narrow accumulator")
    return Diagnosis("scattered", f"errors of {times}, in no pattern")


def _underflow(got: Tensor, exact: Tensor, wrong: Tensor) -> Diagnosis | None:
    info, values = torch.finfo(torch.float16), got.double()[wrong]
    step = info.tiny * info.eps
    if not wrong.any() or float(exact[wrong].abs().max()) > info.tiny:
        return None
    on_the_grid = (values % step == 0) & ((values - exact[wrong]).abs() <= step)
    # Far smaller results would have underflowed on the way in any dtype.
    if got.dtype != torch.float16 and on_the_grid.all() and exact.abs().max() > step * info.eps:
        return Diagnosis("underflow", "a result that underflows float16")
    return None if values.any() else Diagnosis("underflow", "a small result that underflows to 0")


def _narrowed(got: Tensor, error: Tensor, exact: Tensor) -> Diagnosis | None:
    for dtype in () if is_narrow(got.dtype) or got.numel() < 4 else reversed(HALF_DTYPES):
        close = bool((error.abs() <= last_place(exact, dtype)).all())
        if close and torch.equal(got, got.to(dtype).to(got.dtype)):
            return Diagnosis("narrow dtype", f"a result that was rounded to {name_of(dtype)}")
    return None


def _elements(got: Tensor, error: Tensor, signal: Tensor, wrong: Tensor) -> Diagnosis:
    shares = (error / signal).abs().nan_to_num(0, math.inf)
    share = float(shares[wrong].median())
    # Small elements with the same fault may lie within their limits.
    alike = wrong | ((shares > share / 2) & (error.abs() > last_place(signal, got.dtype)))
    wrong = alike if alike.sum() <= 4 * wrong.sum() else wrong
    how = f"{_figure(100 * share)}% off" if share < _FAR_OFF else "should be nearly 0"
    how = how if math.isfinite(share) else "should be 0"
    how = how if got.double()[wrong].any() else "0"
    verb = "" if how.startswith("should") else "is " if wrong.sum() == 1 else "are "
    return Diagnosis("elements", f"{_places(wrong)} {verb}{how}")


def _places(wrong: Tensor) -> str:
    rows = wrong.reshape(-1, wrong.shape[-1])
    in_rows, in_columns = (rows.any(axis).nonzero()[:, 0].tolist() for axis in (1, 0))
    count, (height, width) = int(wrong.sum()), rows.shape
    elements = f"{_NUMBERS[count - 1] if count < 10 else f'{count:,}'} element{'s' * (count > 1)}"
    row = "" if height == 1 else f"row {in_rows[0]}"
    row = "the last row" if height > 1 and in_rows == [height - 1] else row
    at_the_end = width - in_columns[0] <= min(2 * len(in_columns), width // 2)
    if len(in_rows) == 1:
        if at_the_end:
            return f"{elements} at the end{f' of {row}' * bool(row)}"
        return f"{elements}{f' in {row}' * bool(row)}"
    if at_the_end:
        last = width - in_columns[0]
        return f"{elements} in the last {f'{last} columns' if last > 1 else 'column'}"
    if in_rows[0] >= height / 2:
        return f"{elements} in the last {height - in_rows[0]} rows"
    if len(in_columns) == 1:
        return f"{elements} in column {in_columns[0]}"
    return f"{elements} of {wrong.numel():,}"


def _bias(
    dtype: torch.dtype,
    ratios: Tensor,
    exact: Tensor,
    signal: Tensor,
    spread: Tensor,
    allowed: float,
) -> Diagnosis | None:
    """Fit each pattern to the error by least squares, and describe the one that fits best."""
    spacing = last_place(exact, dtype)
    patterns = {"gain": signal, "offset": torch.ones_like(exact)}
    patterns |= {"away": exact.sign() * spacing, "up": spacing} if is_narrow(dtype) else {}
    fits = []
    for name, pattern in patterns.items():
        if (length := l2(scaled := pattern / spread)) > 0:
            amount = float((ratios * (scaled / length)).sum()) / length
            fits.append((l2(ratios - amount * scaled), amount, name))
    rest, amount, name = min(fits, key=lambda fit: fit[0])
    total = l2(ratios)
    if rest > max(_EXPLAINED * total, allowed) or (total > allowed and rest > 0.8 * total):
        return None
    if name == "gain":
        digits = max(1 - math.floor(math.log10(abs(amount) or 1)), 1)
        return Diagnosis("gain", f"a gain of {round(1 + amount, digits):.15g}")
    if name == "offset":
        return Diagnosis("offset", f"an offset of {amount:.2g}")
    ways = ("away from zero", "toward zero") if name == "away" else ("upwards", "downwards")
    like = ", as from truncating in place of rounding" * (name == "away" and -0.6 < amount < -0.4)
    return Diagnosis("drift", f"a drift {ways[amount < 0]} by {abs(amount):.2g} last places{like}")


def _figure(value: float) -> str:
    return f"{float(f'{value:.2g}'):,g}"
