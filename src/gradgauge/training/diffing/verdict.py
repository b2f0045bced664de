"""The verdict on two recordings: the same, different, less accurate, or beyond telling."""

import math
from pathlib import Path

from gradgauge.core.errors import some_of
from gradgauge.numerics import policy
from gradgauge.numerics.checks import capped
from gradgauge.results import recordings
from gradgauge.results.diffs import Diff, Parting, Place, Stage
from gradgauge.results.recordings import Step, Stored
from gradgauge.training.diffing import alignment, precision
from gradgauge.training.diffing.describing import Describer
from gradgauge.training.diffing.gaps import Gap, Measurer
from gradgauge.training.diffing.locating import STAGES, Origin, StepPair


def compare(first: Path, second: Path) -> Diff:
    """Read and compare two recordings. It raises UsageError if one cannot be read."""
    a, b = (alignment.joined(recordings.read(path)) for path in (first, second))
    short = first.resolve().name, second.resolve().name
    names = short if short[0] != short[1] else (str(first), str(second))
    return Comparison(names, a, alignment.renamed(b, a)).diff


class Comparison:
    def __init__(self, names: tuple[str, str], a: Stored, b: Stored) -> None:
        self._names, self._runs = names, (a, b)
        self.diff = Diff(names, health=(a.health, b.health), steps=min(len(a.steps), len(b.steps)))
        self.diff.notes += [f"{n}: {note}" for n, run in self._named() for note in run.notes]
        self._marked: Gap | None = None
        self._pairs = self._measured()
        self._decide()
        self.diff.places = [
            self._place(pair, gap) for pair in self._pairs for gap in pair.gaps.values()
        ]

    def _named(self) -> list[tuple[str, Stored]]:
        return list(zip(self._names, self._runs, strict=True))

    def _measured(self) -> list[StepPair]:
        first, second = (set(alignment.weights_of(run)) for run in self._runs)
        updates = [p for run in self._runs for step in run.steps for p in step.of("update")]
        moving, self._alone = {p.name for p in updates if p.size}, first ^ second
        self._lined_up = len(moving - self._alone) > len(moving & self._alone)
        if lonely := sorted(moving & self._alone):
            self.diff.notes.append(f"Only one run has these parameters: {some_of(lonely, 4)}.")
        measurer, pairs = Measurer(), []
        for a, b in zip(*(run.steps for run in self._runs), strict=False):
            gaps = measurer.step(a, b, _loss_scale(a, b))
            shared = {key: gap for key, gap in gaps.items() if key[1] not in self._alone}
            pairs.append(StepPair(a, b, shared, moving or first))
        return pairs

    def _decide(self) -> None:
        for name, run in self._named():
            if run.doubt or not run.steps:
                return self._cannot_tell(f"in {name}, {run.doubt or 'no step was recorded'}")
        if len({len(run.steps) for run in self._runs}) > 1:
            counts = " and ".join(f"{name} has {len(run.steps)}" for name, run in self._named())
            self.diff.notes.append(f"Of the steps, {counts}. Only the first of each were compared.")
        for index, pair in enumerate(self._pairs):
            if reason := self._why_not_comparable(pair):
                return self._cannot_tell(reason)
            if origin := pair.origin():
                return self._part(index, origin)
            if not index and (found := precision.first_unexplained(pair)):
                self._inaccurate(*found)
                return None
        return self._agree()

    def _why_not_comparable(self, pair: StepPair) -> str:
        for name, step in zip(self._names, (pair.a, pair.b), strict=True):
            if step.skipped:
                return (
                    f"GradScaler found an overflow in {name}, and dropped a batch at step "
                    f"{step.number}. Record it with a lower init_scale"
                )
        both = (
            g for g in pair.gaps.values() if not (_is_finite(g.a.values) or _is_finite(g.b.values))
        )
        if gap := next((g for g in both if g.a.kind in ("weights", "loss", "applied")), None):
            return (
                f"both runs have NaN or infinity in {gap.name}. `gradgauge audit` finds its cause"
            )
        return ""

    def _part(self, index: int, origin: Origin) -> None:
        pair, gap = self._pairs[index], origin.gap
        if draw := origin.chance:
            return self._cannot_tell(
                f"they could not be given the same random numbers at {draw.line} ({draw.name}), so "
                "chance may explain their difference. Turn those draws off, or give both runs the "
                "same seed and batching"
            )
        looks = Describer(self._names, self._pairs, index).looks(origin)
        self._mark(pair, origin.stage, gap, (gap.distance, gap.allowed), looks)
        small, late = gap.distance < policy.PLAINLY_WRONG, max(pair.a.number, pair.b.number) > 1
        if small and origin.stage == "initial weights" and late and not index:
            return self._cannot_tell(
                "their weights differ before the recorded steps, which earlier rounding may "
                "explain. Record from step 1, or start both from one checkpoint"
            )
        wrong = pair.differing("applied")
        kinked = origin.stage == "gradient" and (pair.a.kinks or pair.b.kinks) and wrong
        if kinked and not any(g.exact or g.distance > policy.PLAINLY_WRONG for g in wrong):
            return self._cannot_tell(
                "the gradients differ by no more than a ReLU or a maximum can cause that rounding "
                f"has flipped, and the twins have taken over some rounding{self._where_blurred()}"
            )
        self.diff.verdict = "different"
        self.diff.summary = f"{self._names[1]} computes something else than {self._names[0]}."
        return None

    def _inaccurate(self, gap: Gap, side: int, allowed: float) -> None:
        own, other = (gap.b, gap.a) if side else (gap.a, gap.b)
        error, name = precision.relative_error(own), self._names[side]
        looks = f"{own.work} does not explain that error. `gradgauge audit` names the operation."
        if own.work == "float16" and own.kind != "output":
            looks = "Its gradients may underflow float16. A scale on the loss prevents that."
        self._mark(self._pairs[0], STAGES[own.kind], gap, (error, allowed), looks)
        self.diff.verdict = "inaccurate"
        factor = capped(error / max(precision.relative_error(other), policy.ZERO_IN_FLOAT64))
        self.diff.error_ratio = factor if side else 1 / factor
        how = (
            f"{_figure(factor)} times less accurately"
            if error < 1e9
            else "but gets NaN or infinity"
        )
        self.diff.summary = f"{name} computes the same as {self._names[1 - side]}, {how}."

    def _agree(self) -> None:
        applied = [g for pair in self._pairs for g in pair.of("applied") if g.a.size or g.b.size]
        if not applied:
            return self._cannot_tell("they have no parameter with a gradient in common")
        if not any(gap.a.size for pair in self._pairs for gap in pair.of("update")):
            return self._cannot_tell("no parameter moves in the recorded steps. Record more steps")
        if not self._lined_up:
            return self._cannot_tell("most of their parameters could not be paired")
        if 2 * sum(gap.allowed >= policy.PLAINLY_WRONG for gap in applied) > len(applied):
            return self._cannot_tell(
                f"rounding could put most gradients {policy.PLAINLY_WRONG:.0%} apart"
                f"{self._where_blurred()}"
            )
        if where := self._where_blurred():
            self.diff.notes.append(f"The comparison is less sharp than usual{where}.")
        self.diff.verdict = "same"
        self.diff.error_ratio = factor = capped(precision.error_ratio(self._pairs[0]))
        side, factor = int(factor > 1), max(factor, 1 / factor)
        self.diff.summary = f"{self._names[1]} computes the same as {self._names[0]}."
        if factor > policy.TIMES_THE_BASELINE:
            worse, better = self._names[side], self._names[1 - side]
            self.diff.summary = (
                f"{worse} computes the same as {better}, {_figure(factor)} times less accurately."
            )
            if gap := precision.first_coarser(self._pairs[0], side):
                own = (gap.a, gap.b)[side]
                where = f"{gap.name}{f', at {own.line}' * bool(own.line)}"
                self.diff.summary += f" That is the rounding of {own.work}, first seen in {where}."
        return None

    def _where_blurred(self) -> str:
        for name, run in self._named():
            decisive = (p for step in run.steps for p in step.of("applied", "update") if p.blur)
            if point := next(decisive, None):
                return f", since the twin of {name} cannot follow {point.why_blurred}"
        leaves = (g for p in self._pairs for g in p.of("applied") if g.a.leaf != g.b.leaf)
        if gap := next(leaves, None):
            return f", since one run starts from values in {gap.a.leaf} and one in {gap.b.leaf}"
        return ""

    def _cannot_tell(self, reason: str) -> None:
        self.diff.summary = f"The runs cannot be compared: {reason}."

    def _mark(
        self, pair: StepPair, stage: Stage, gap: Gap, sizes: tuple[float, float], looks: str
    ) -> None:
        name = f"the gradient at {gap.name}" if gap.a.kind == "flow" else gap.name
        # A gradient that a run lacks is missed at its optimizer's step.
        lines = [
            own.line or next((p.line for p in step.of("update") if "absent" in own.facts), "")
            for own, step in ((gap.a, pair.a), (gap.b, pair.b))
        ]
        self._marked = gap
        self.diff.first = Parting(
            pair.a.number,
            stage,
            name,
            (lines[0], lines[1]),
            capped(sizes[0]),
            capped(sizes[1]),
            looks,
        )

    def _place(self, pair: StepPair, gap: Gap) -> Place:
        figures = gap.distance, gap.allowed, *map(precision.relative_error, (gap.a, gap.b))
        rounded = [float(f"{capped(each):.3g}") for each in figures]
        where = pair.a.number, gap.a.kind, gap.name, gap.b.line or gap.a.line
        return Place(*where, *rounded, is_first=gap is self._marked)  # type: ignore[misc, arg-type]


def _loss_scale(a: Step, b: Step) -> float:
    """Return the ratio of the loss scales, unless the losses are closer together without it."""
    losses = [[point.values[0] for point in step.of("loss")] for step in (a, b)]
    if not all(losses):
        return 1.0
    return min((1.0, b.scale / a.scale), key=lambda scale: abs(losses[1][0] / scale - losses[0][0]))


def _is_finite(values: tuple[float, ...]) -> bool:
    return all(map(math.isfinite, values))


def _figure(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.0f}" if value >= 10 else f"{value:.2g}"
