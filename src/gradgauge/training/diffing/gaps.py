"""How far apart the two twins are at each point, and how much of that rounding explains.

Twins have no rounding of their own, but what they start from has: a constant that one script holds
in float32, or a result that a twin had to take from its real run. How far such an error grows is
shown by each real run's distance from its own twin. That is scaled to the size of the error, so a
run in bfloat16 is compared as sharply as one in float32.

As long as the twins have agreed to far more digits than float32 has, no such error has come in, and
the next point is held to little more than its own rounding. Once one has, later points get the
errors of the real runs as their noise. An update may also be off by a small factor, which moves all
the weights the same way. What is excused there must be excused in the later steps too.
"""

import math
from dataclasses import dataclass

import torch

from gradgauge.core.tensors import ratio
from gradgauge.numerics import policy
from gradgauge.numerics.formats import TYPICAL_SHARE, UNIT_ROUNDOFFS
from gradgauge.numerics.judge import Assessment, norm_limit
from gradgauge.numerics.noise import Noise
from gradgauge.results.recordings import Key, Point, Step

_FLOAT32 = UNIT_ROUNDOFFS["float32"]
# A run that lacks one of these has a zero there. Other points are compared only if both have them.
_ZERO_IF_ABSENT = ("gradient", "applied", "update", "change")
_FREE_OF_THE_WEIGHTS = ("batch", "rate")
Values = tuple[float, ...]


@dataclass(frozen=True)
class Gap:
    """One point in both runs. `distance` and `allowed` are relative to the larger of the two."""

    a: Point
    b: Point
    distance: float
    allowed: float
    used: float  # The share of its limit that the difference takes. They differ above 1.
    exact: bool = True  # Whether the twins were exact up to here.

    @property
    def differs(self) -> bool:
        return self.used > 1

    @property
    def name(self) -> str:
        return self.a.name

    @property
    def gain(self) -> float | None:
        """The factor that turns the first run's values into the second's, if one does."""
        a, b = self.a.values, self.b.values
        if len(a) != len(b) or not 0 < math.hypot(*a) < math.inf:
            return None
        factor = sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) ** 2
        rest = ratio(math.dist([factor * x for x in a], b), math.hypot(*b))
        return factor if rest <= max(self.allowed, self.distance / policy.NEGLIGIBLE) else None


class Measurer:
    """Measures the points in the order of training, since each inherits from those before it."""

    def __init__(self) -> None:
        self.exact = True
        self._excused = self._own = self._moved = 0.0  # Of all updates so far.
        self._drift, self._largest = 0.0, dict[Key, float]()
        self._smallest_fault = math.inf

    def step(self, a: Step, b: Step, scale: float) -> dict[Key, Gap]:
        """Return the gaps of one step. The second run's loss is `scale` times the first's."""
        gaps, self._smallest_fault = {}, math.inf
        carried = max(ratio(self._excused, self._own), 1) if self._own else 1.0
        if self._moved:
            gain = min(self._excused / self._moved, policy.UPDATE_GAIN)
            self._drift = policy.TIMES_THE_BASELINE * gain
        for key in dict.fromkeys([*a.points, *b.points]):
            first, second = a.points.get(key), b.points.get(key)
            if key[0] in _ZERO_IF_ABSENT and (known := first or second):
                zero = Point(*key, values=(0.0,) * len(known.values), facts={"absent": 1})
                first, second = first or zero, second or zero
            if first and second:
                scaled = key[0] in ("loss", "flow", "gradient")
                gaps[key] = gap = self._gap(
                    first, second.times(1 / scale) if scaled else second, carried
                )
                self._learn_from(gap)
        return gaps

    def _learn_from(self, gap: Gap) -> None:
        if gap.differs:
            self._smallest_fault = min(self._smallest_fault, gap.distance)
        elif gap.used * policy.NEGLIGIBLE > 1:
            # It may also be what is left of a real difference before it.
            self.exact &= gap.distance * policy.NEGLIGIBLE > self._smallest_fault
        if gap.a.kind == "update":
            self._excused += gap.distance * max(gap.a.size, gap.b.size)
            self._moved += max(gap.a.size, gap.b.size)
            self._own += max(_error_at(_FLOAT32, each) for each in (gap.a, gap.b))

    def _gap(self, a: Point, b: Point, carried: float) -> Gap:
        if not (a.values and b.values):
            same = a.digest == b.digest and _same_dropout_rate(a, b)
            return Gap(a, b, float(not same), 0.0, 0.0 if same else math.inf)
        if len(a.values) != len(b.values) or (a.kind == "weights" and a.rows != b.rows):
            return Gap(a, b, 1.0, 0.0, math.inf)
        level = max(a.blur, b.blur)
        if a.leaf != b.leaf:
            level = max(level, UNIT_ROUNDOFFS[a.leaf], UNIT_ROUNDOFFS[b.leaf])
        exact, level = self.exact and not level, max(level, _FLOAT32)
        share = max(_relative_noise(a, b, level, exact, carried), self._drift_of(a))
        found = [_judged(x, y, share * size) for x, y, size in _views(a, b)]
        distance, allowed, used = min(found, key=lambda each: each[2])
        return Gap(a, b, distance, allowed, used, exact)

    def _drift_of(self, point: Point) -> float:
        """Return the relative difference that the earlier, excused updates may cause here.

        Updates that are off by a factor put the point's change since the first step off by that
        factor. The change can be as large as the point has ever been, even if it is now small.
        """
        if point.kind in _FREE_OF_THE_WEIGHTS or not 0 < point.size < math.inf:
            return 0.0
        largest = self._largest[point.key] = max(self._largest.get(point.key, 0), point.size)
        return self._drift * largest / point.size


def _same_dropout_rate(a: Point, b: Point) -> bool:
    return math.isclose(
        a.facts.get("p", 0), b.facts.get("p", 0), rel_tol=Noise(torch.float32).share()
    )


def _error_at(level: float, point: Point) -> float:
    """Return the error that the real run would have had with this unit roundoff."""
    return point.error * level / UNIT_ROUNDOFFS[point.work]


def _relative_noise(a: Point, b: Point, level: float, exact: bool, carried: float) -> float:
    size = max(a.size, b.size)
    # An error is scaled up as little as can be, since a large one grows less than in proportion.
    least = min(level, max(UNIT_ROUNDOFFS[each.work] for each in (a, b)))
    coarse = [each for each in (a, b) if UNIT_ROUNDOFFS[each.work] >= least]
    own = ratio(max(_error_at(level, each) for each in coarse), size) if size else 0.0
    own = own if math.isfinite(own) else 0.0
    # Float64 has over twice the digits of float32, so it keeps twice as many as a real run does.
    noise = own * min(own, 1)
    if not exact:  # `carried` is in float32's roundings, and `own` has been scaled to the level.
        noise = own * policy.TIMES_THE_BASELINE * max(carried * _FLOAT32 / level, 1)
    noise = max(noise, Noise(torch.float32).share(), TYPICAL_SHARE * level * policy.NORM_LIMIT)
    if a.kind in ("update", "change") and size:
        weights = max(a.facts.get("weights", 0), b.facts.get("weights", 0))
        noise = max(noise, policy.UPDATE_GAIN, TYPICAL_SHARE * _FLOAT32 * weights / size)
    return noise


def _views(a: Point, b: Point) -> list[tuple[Values, Values, float]]:
    """Return the ways in which the points can agree, each with the size that its noise is of."""
    if a.kind == "flow":  # Only the plain sums add up for a tensor that all samples share.
        half = len(a.values) // 2
        size = max(math.hypot(*each.values[half:]) / math.sqrt(each.rows) for each in (a, b))
        return [(a.values[:half], b.values[:half], size)]
    pairs = [(a.values, b.values)]
    if a.kind in ("batch", "output"):
        pairs = [(_mean(a.values, a.rows), _mean(b.values, b.rows))]
        if a.live_rows and b.live_rows:
            pairs.append((_mean(a.live, a.live_rows), _mean(b.live, b.live_rows)))
    return [(x, y, max(math.hypot(*x), math.hypot(*y))) for x, y in pairs]


def _mean(sums: Values, rows: int) -> Values:
    return tuple(each / rows for each in sums)


def _judged(a: Values, b: Values, noise: float) -> tuple[float, float, float]:
    """Return the relative distance, the limit on it, and the share of its limit that it takes."""
    distance, size = math.dist(a, b), max(math.hypot(*a), math.hypot(*b))
    if not math.isfinite(distance):
        return 1.0, 0.0, math.inf
    limit = norm_limit(len(a)) * noise
    if (used := ratio(distance, limit)) * policy.NEGLIGIBLE > 1 and 0 < noise < math.inf:
        got, exact = (torch.tensor(each, dtype=torch.float64) for each in (b, a))
        rounding = Noise(torch.float64, least=noise / math.sqrt(len(a)))
        used = Assessment(got, exact, rounding).used
        if distance <= limit and used > 1:  # Its gain or its worst element has a lower limit.
            limit = distance / used
    return ratio(distance, size), ratio(limit, size) if size else 0.0, used
