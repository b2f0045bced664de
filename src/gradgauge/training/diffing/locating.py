"""Deciding whether one step differs, and tracing the difference back to where it came in.

Only what training goes on from decides: the weights, the gradients that the optimizer gets, the
factor of the clipping, the buffers and the updates. Batches, activations and losses may differ
without harm, as they do with another amount of padding. So they are searched only after the
gradients have turned out to differ, and one of them counts only if its difference lives on in all
that is computed from it. From there the difference is followed back, since a normalisation may have
hidden it in one branch while a residual connection carried it on.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from statistics import median

from gradgauge.numerics import policy
from gradgauge.results.diffs import Stage
from gradgauge.results.recordings import Key, Kind, Point, Step
from gradgauge.training.diffing.gaps import Gap

CLOSE = 1 / policy.NEGLIGIBLE
_NO_PART_OF_THE_FORMULA = ("lr", "initial_lr", "foreach", "fused", "capturable", "differentiable")
STAGES: dict[str, Stage] = {
    "weights": "initial weights", "batch": "batch", "output": "module output", "loss": "loss",
    "flow": "gradient", "gradient": "gradient", "update": "update",
}  # fmt: skip


@dataclass(frozen=True)
class Origin:
    """Where a step's difference comes in. `chance` has the random draws that may explain it."""

    stage: Stage
    gap: Gap
    chance: Point | None = None


class StepPair:
    """One step of both runs, with the gaps between them."""

    def __init__(self, a: Step, b: Step, gaps: dict[Key, Gap], moving: set[str]) -> None:
        """`moving` are the parameters that either run ever changes."""
        self.a, self.b, self.gaps, self._moving = a, b, gaps, moving
        self._bits = [{key: 1 << n for n, key in enumerate(each.points)} for each in (a, b)]
        self.in_float64 = [{p.work for p in each.of("weights")} == {"float64"} for each in (a, b)]

    def of(self, *kinds: Kind) -> list[Gap]:
        return [gap for (kind, _), gap in self.gaps.items() if kind in kinds]

    def differing(self, *kinds: Kind) -> list[Gap]:
        return [gap for gap in self.of(*kinds) if gap.differs]

    def origin(self) -> Origin | None:
        """Return the first place at which the step differs, or None if it does not."""
        for kind, stage in (("weights", "initial weights"), ("change", "weights")):
            if found := self.differing(kind):  # type: ignore[arg-type]
                return Origin(stage, found[0])  # type: ignore[arg-type]
        updates = self._differing_updates()
        applied = [gap for gap in self.differing("applied") if gap.name in self._moving]
        # An optimizer may divide a scale out itself, or not depend on it.
        gain = common_gain(self.of("applied")) or 1
        if not (updates or math.isclose(gain, 1, rel_tol=CLOSE)) and self._has_moved():
            applied = []
        clipping = self.differing("clipping")
        if applied or clipping:
            return self._forward() or self._backward(applied, clipping)
        if buffers := self.differing("buffer"):
            return self._forward() or Origin("buffer", buffers[0])
        rates = [self.gaps.get(("rate", gap.name)) for gap in updates or self._following_the_rate()]
        if rate := next((gap for gap in rates if gap and gap.differs), None):
            return Origin("rate", rate)
        return self._by_chance("update", updates[0]) if updates else None

    def _following_the_rate(self) -> list[Gap]:
        """Return the updates that differ as much as their rates, which are judged more sharply."""
        return [
            gap
            for gap in self.of("update")
            if (rate := self.gaps.get(("rate", gap.name)))
            and math.isclose(gap.distance, rate.distance, rel_tol=policy.PLAINLY_WRONG)
        ]

    def _has_moved(self) -> bool:
        return any(gap.a.size for gap in self.of("update"))

    def _differing_updates(self) -> list[Gap]:
        """Return them, except for those that an error in the twins may have turned around.

        Adam's first steps follow the gradient's sign. So once the twins are inexact, the error of
        a single update is a matter of luck, and only most of them together have a known size.
        """
        updates = [gap for gap in self.of("update") if gap.a.size or gap.b.size]
        if not updates or median(gap.used for gap in updates) > 1:
            return [gap for gap in updates if gap.differs]
        return [gap for gap in updates if gap.differs and (gap.exact or self._is_plain(gap))]

    def _is_plain(self, update: Gap) -> bool:
        rate, applied = (self.gaps.get((kind, update.name)) for kind in ("rate", "applied"))
        if not (rate and applied) or rate.differs or changed_options(rate):
            return True
        unsettled = max(each.facts.get("unsettled", 0) for each in (applied.a, applied.b))
        return update.distance > policy.PLAINLY_WRONG + 2 * math.sqrt(unsettled)

    def _forward(self) -> Origin | None:
        lasting = (gap for gap in self.differing("output", "loss") if self._lasts(gap))
        if (first := next(lasting, None)) is None:
            return None
        if first.a.kind == "loss" and common_gain(self.of("gradient")):
            return None  # The loss has only another scale, which may yet be divided out.
        for batch in self.differing("batch"):
            if self.is_behind(batch.a, first, 0) and self._lasts(batch):
                return self._by_chance("batch", batch)
        first = self._traced_back(first)
        return self._by_chance(STAGES[first.a.kind], first)

    def _traced_back(self, gap: Gap) -> Gap:
        """Return the start of the unbroken chain of differences that leads to this one."""
        earlier = takewhile(lambda each: each is not gap, self.differing("batch", "output", "loss"))
        for source in reversed(list(earlier)):
            a, b = source.a, source.b
            free_of_padding = a.rows == b.rows or (a.live_rows and b.live_rows)
            if free_of_padding and self._feeds(a, gap, 0):
                gap = source
        return gap

    def _backward(self, applied: list[Gap], clipping: list[Gap]) -> Origin:
        gradients = self.of("gradient")
        if (gain := common_gain(gradients)) is not None and not math.isclose(gain, 1):
            loss = next(iter(self.differing("loss")), None)
            if loss and math.isclose(gain, self.arriving_gain() or 0, rel_tol=CLOSE):
                return Origin("loss", loss)
        if not (gain and self.differing("loss")) and (wrong := self.differing("gradient")):
            flows = [gap for gap in self.differing("flow") if gain is None]
            return self._by_chance("gradient", (flows or wrong)[0])
        if missing := [gap for gap in applied if "absent" in gap.a.facts | gap.b.facts]:
            return Origin("gradient", missing[0])
        return self._by_chance("clipping or scaling", (clipping or applied)[0])

    def arriving_gain(self) -> float | None:
        """Return the factor between all gradients, when they are clipped or else applied."""
        norms = [(gap.a.facts["norm"], gap.b.facts["norm"]) for gap in self.of("clipping")]
        if norms and len(set(norms)) == 1 and norms[0][0]:
            return norms[0][1] / norms[0][0]
        return common_gain(self.of("applied"))

    def draws_behind(self, gap: Gap, side: int) -> list[Point]:
        """Return the draws that went into a point, and that are not known to be the same."""
        found = []
        for draw in (self.a, self.b)[side].of("draw"):
            own = self.gaps.get(draw.key)
            if self.is_behind(draw, gap, side) and not (own and not own.differs):
                # Its hash also differs with the padding, so the values that it goes into decide.
                outputs = self.of("batch", "output")
                later = [g for g in outputs if g.a.size and self.is_behind(draw, g, side)]
                fed = [g for g in later if self._feeds(draw, g, side)]
                found += [draw] * (any(g.differs for g in fed) or all(g.differs for g in later))
        return found

    def _by_chance(self, stage: Stage, gap: Gap) -> Origin:
        """Note the draws that would explain the difference even if the formulas were the same."""
        first, second = (self.draws_behind(gap, side) for side in (0, 1))
        inside = [[each for each in own if each.facts.get("inside")] for own in (first, second)]
        if all(inside) and [x.digest for x in inside[0]] != [x.digest for x in inside[1]]:
            return Origin(stage, gap, inside[0][0])
        for draw in first:  # The same amount in other portions reaches other samples.
            other = self.b.points.get(draw.key)
            if other and draw.rows == other.rows and draw.portions != other.portions:
                return Origin(stage, gap, draw)
        return Origin(stage, gap)

    def is_behind(self, point: Point, gap: Gap, side: int) -> bool:
        return bool((gap.a, gap.b)[side].behind & self._bits[side][point.key])

    def _feeds(self, point: Point, gap: Gap, side: int) -> bool:
        return bool((gap.a, gap.b)[side].nearest & self._bits[side][point.key])

    def _lasts(self, gap: Gap) -> bool:
        """Tell whether all that is computed from it differs too, if only by less than rounding."""
        agreeing = (each for each in self.of("output", "loss") if each.a.size and not each.differs)
        return not any(
            later.used * policy.NEGLIGIBLE <= 1 or (later.a.kind == "output" and not later.exact)
            for later in agreeing
            if self.is_behind(gap.a, later, 0)
        )


def common_gain(gaps: Iterable[Gap]) -> float | None:
    """Return the one factor by which all of these differ, if there is one."""
    gains = [
        gap.gain
        for gap in gaps
        if (gap.a.size or gap.b.size) and gap.allowed < policy.PLAINLY_WRONG
    ]
    if not gains or None in gains:
        return None
    middle = median(gain for gain in gains if gain is not None)
    alike = all(math.isclose(gain or 0, middle, rel_tol=CLOSE) for gain in gains)
    return middle if alike else None


def changed_options(rate: Gap) -> dict[str, tuple[float, float]]:
    """Return the numeric options, other than the rate, in which the optimizers differ."""
    a, b = rate.a.facts, rate.b.facts
    return {
        name: (a[name], b[name])
        for name in a
        if name in b and name not in _NO_PART_OF_THE_FORMULA
        if not math.isclose(a[name], b[name], rel_tol=policy.UPDATE_GAIN)
    }
