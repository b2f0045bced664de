"""Saying what a difference looks like, where that is plain. Nothing here changes a verdict."""

import math
from collections.abc import Callable
from statistics import median

from gradgauge.core.errors import some_of
from gradgauge.numerics import policy
from gradgauge.results.diffs import Stage, share
from gradgauge.results.recordings import REDRAWN
from gradgauge.training.diffing.gaps import Gap
from gradgauge.training.diffing.locating import (
    CLOSE,
    Origin,
    StepPair,
    changed_options,
    common_gain,
)


def times(factor: float) -> str:
    if factor < 0:
        return "of the opposite sign" + f" and {times(-factor)}" * (abs(factor + 1) > CLOSE)
    if not factor:
        return "0"
    larger = max(factor, 1 / factor)
    if larger < 1.5:
        return f"{share(abs(factor - 1))} {'larger' if factor > 1 else 'smaller'}"
    return f"{float(f'{larger:.5g}'):,g} times {'larger' if factor > 1 else 'smaller'}"


class Describer:
    """`pairs` are all the steps, and the difference comes in at the one with this `index`."""

    def __init__(self, names: tuple[str, str], pairs: list[StepPair], index: int) -> None:
        self._a, self._b = self._names = names
        self._pairs, self._index, self._pair = pairs, index, pairs[index]

    def looks(self, origin: Origin) -> str:
        """Return a few sentences."""
        by_stage: dict[Stage, Callable[[Gap], list[str]]] = {
            "initial weights": self._of_weights,
            "weights": self._of_a_change,
            "batch": self._of_a_batch,
            "module output": self._of_an_output,
            "buffer": self._scaled,
            "loss": self._of_the_loss,
            "gradient": self._of_a_gradient,
            "clipping or scaling": self._of_clipping,
            "rate": self._of_the_rate,
            "update": self._of_an_update,
        }
        found = by_stage[origin.stage](origin.gap)
        applied = [gap.distance for gap in self._pair.of("applied") if gap.a.size or gap.b.size]
        if origin.stage in ("batch", "module output", "loss") and self._pair.differing("applied"):
            found.append(
                f"The optimizer's gradients are then about {share(median(applied))} apart."
            )
        return " ".join(found)

    def _scaled(self, gap: Gap, what: str = "it") -> list[str]:
        gain = gap.gain if len(gap.a.values) > 1 and gap.a.kind != "flow" else None
        if gain is None or 2 * abs(gain - 1) < gap.distance:
            return []
        return [f"In {self._b}, {what} is {times(gain)}."]

    def _among(self, gap: Gap, plural: str) -> list[str]:
        """Say how many of the points of this kind differ, and whether by one factor."""
        every = [each for each in self._pair.of(gap.a.kind) if each.a.size or each.b.size]
        wrong = [each.name for each in every if each.differs]
        if (gain := common_gain(every)) is not None:
            return [f"In {self._b}, every {plural[:-1]} is {times(gain)}."]
        counted = f"{len(wrong)} of {len(every)} {plural} differ"
        counted = "It is the only one that differs" if len(wrong) == 1 else counted
        listed = f": {some_of(wrong, 3)}" * (1 < len(wrong) < len(every))
        return [*self._scaled(gap), f"{counted}{listed}."]

    def _of_weights(self, gap: Gap) -> list[str]:
        if gap.a.rows != gap.b.rows:
            return [f"It has {gap.a.rows:,} elements in {self._a} and {gap.b.rows:,} in {self._b}."]
        return self._among(gap, "parameters")

    def _of_a_change(self, gap: Gap) -> list[str]:
        who = self._name_unless_absent(gap)
        return [
            f"Only {who} changes it between two steps." if who else "It is changed in another way."
        ]

    def _of_a_batch(self, gap: Gap) -> list[str]:
        rows = f"{self._a} has {gap.a.rows:,} rows in this step, and {self._b} has {gap.b.rows:,}."
        if gap.a.rows != gap.b.rows:
            return [rows]
        drawn = all(self._pair.draws_behind(gap, side) for side in (0, 1))
        return self._scaled(gap) or ["It is made from other random numbers."] * drawn

    def _of_an_output(self, gap: Gap) -> list[str]:
        draws = [
            [each for each in self._pair.draws_behind(gap, side) if each.facts.get("inside")]
            for side in (0, 1)
        ]
        if all(draws) and (rates := [own[0].facts.get("p") for own in draws])[0] != rates[1]:
            return [f"Dropout has p={rates[0]:.3g} in {self._a} and p={rates[1]:.3g} in {self._b}."]
        if any(draws):
            name, draw = (self._a, draws[0][0]) if draws[0] else (self._b, draws[1][0])
            what = "has dropout" if "p" in draw.facts else "draws random numbers"
            return [f"Only {name} {what} before it, at {draw.line}."]
        agreeing = [g for g in self._pair.of("output") if self._pair.is_behind(g.a, gap, 0)]
        return self._scaled(gap) + [
            f"They still agree at {g.name}." for g in agreeing[-1:] if not g.differs
        ]

    def _of_the_loss(self, gap: Gap) -> list[str]:
        a, b = (each.values[0] / self._pair.a.scale for each in (gap.a, gap.b))
        digits = max(4, 2 - math.floor(math.log10(gap.distance)))
        found = [f"It is {a:.{digits}g} in {self._a} and {b:.{digits}g} in {self._b}."]
        if (gain := common_gain(self._pair.of("gradient"))) is not None:
            found.append(f"In {self._b}, every gradient is {times(gain)}.")
        if gap.a.rows != gap.b.rows:
            parts = f"{gap.a.rows} in {self._a} and {gap.b.rows} in {self._b}"
            found.append(f"The number of its parts is {parts}, so look at the weight of each part.")
        return found

    def _of_a_gradient(self, gap: Gap) -> list[str]:
        pair = self._pair
        if who := self._name_unless_absent(gap):
            other = self._b if who == self._a else self._a
            when = "reaches the optimizer" if gap.a.kind == "applied" else "is computed"
            never = self._never_moves(gap.name, self._names.index(other))
            return [
                f"In {other}, no gradient of it {when}{', so this parameter never moves' * never}."
            ]
        for name, step in zip(self._names, (pair.a, pair.b), strict=True):
            if draw := step.points.get(("draw", REDRAWN)):
                return [
                    f"The backward pass of {name} computes the dropout at {draw.line} again with "
                    "another mask, as a checkpoint does that has lost its random state."
                ]
        if gap.a.kind == "flow":
            flows = pair.of("flow")
            earlier = flows[: flows.index(gap)][-1:]
            return [
                "The forward passes agree.",
                *(f"So do the gradients at {each.name}." for each in earlier if not each.differs),
            ]
        return self._not_cleared(gap) or self._among(gap, "gradients")

    def _not_cleared(self, gap: Gap) -> list[str]:
        before = self._pairs[self._index - 1].gaps.get(("applied", gap.name))
        if not (self._index and before and len(old := before.a.values) == len(gap.b.values)):
            return []
        excess = [y - x for x, y in zip(gap.a.values, gap.b.values, strict=True)]
        return [
            f"In {name}, it still holds the gradient of the step before, as without zero_grad."
            for name, sign in ((self._b, 1), (self._a, -1))
            if math.dist([sign * x for x in excess], old) < CLOSE * math.hypot(*old)
        ]

    def _of_clipping(self, gap: Gap) -> list[str]:
        pair, gain = self._pair, self._pair.arriving_gain()
        clips = [{p.facts["norm"]: p for p in step.of("clipping")} for step in (pair.a, pair.b)]
        if gain is not None and not math.isclose(gain, 1, rel_tol=CLOSE):
            when = " when it is clipped" * all(clips)
            found = [f"In {self._b}, every gradient is {times(gain)}{when}."]
            if math.isclose(gain, pair.b.scale / pair.a.scale, rel_tol=CLOSE):
                name = self._b if gain > 1 else self._a
                return [*found, f"The scale of the loss in {name} has not been divided out."]
            if not any(clips) or all(clips):
                return found
        if not any(clips):
            return ["The gradients agree after the backward pass.", *self._among(gap, "gradients")]
        found = []
        for name, own in zip(self._names, clips, strict=True):
            if len(own) > 1:
                found.append(f"{name} clips {len(own)} groups of parameters, each by its own norm")
            for norm, point in own.items() if len(own) == 1 else ():
                found.append(f"{name} clips a norm of {norm:.4g} at {point.facts['max_norm']:.4g}")
            found += [f"{name} does not call clip_grad_norm_"] * (not own)
        return [f"{found[0]}, and {found[1]}."]

    def _of_the_rate(self, gap: Gap) -> list[str]:
        rates = [own for pair in self._pairs if (own := pair.gaps.get(gap.a.key))]
        a, b = [each.a.values[0] for each in rates], [each.b.values[0] for each in rates]
        found = [
            f"It is {gap.a.values[0]:.6g} in {self._a} and {gap.b.values[0]:.6g} in {self._b}."
        ]
        for words, early, late in (("ahead", b, a), ("behind", a, b)):
            pairs = zip(early[:-1], late[1:], strict=True)
            if len(a) > 1 and all(math.isclose(x, y, rel_tol=policy.UPDATE_GAIN) for x, y in pairs):
                return [*found, f"In {self._b}, the rate is one step {words}."]
        if len(a) > 1 and len(set(b)) == 1 < len(set(a)):
            found.append(f"In {self._b}, the rate never changes.")
        return found

    def _of_an_update(self, gap: Gap) -> list[str]:
        found = ["The gradients and the rates agree."]
        for side, name in enumerate(self._names):
            if self._never_moves(gap.name, side):
                return [*found, f"In {name}, this parameter never moves."]
        rate = self._pair.gaps.get(("rate", gap.name))
        for option, (a, b) in changed_options(rate).items() if rate else ():
            what = "Its count of steps" if option == "step" else f"The option {option}"
            found.append(f"{what} is {a:g} in {self._a} and {b:g} in {self._b}.")
        return found + self._among(gap, "updates")

    def _name_unless_absent(self, gap: Gap) -> str:
        """Return the name of the only run that has this point, if only one does."""
        return self._a if "absent" in gap.b.facts else self._b if "absent" in gap.a.facts else ""

    def _never_moves(self, name: str, side: int) -> bool:
        updates = (pair.gaps.get(("update", name)) for pair in self._pairs)
        return not any((gap.a, gap.b)[side].size for gap in updates if gap)
