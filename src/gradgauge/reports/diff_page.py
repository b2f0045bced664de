"""The report on two training runs: how far apart they are along the model and over the steps."""

from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import matplotlib

from gradgauge.core.files import write_atomically
from gradgauge.declarations.project import find_project
from gradgauge.reports.dashboard.plots import Canvas, Plot
from gradgauge.reports.pages import render
from gradgauge.reports.style import chart_style
from gradgauge.results import diffs
from gradgauge.results.diffs import Diff, Place, share
from gradgauge.results.environment import describe_environment
from gradgauge.results.folder import PAGE_NAME, claimed

_FORWARD, _BACKWARD, _STEP = "#0057B8", "#E68A00", "#7B2D8E"
_LIMIT, _FIRST = "#777777", "#C8102E"
_COLOURS = dict.fromkeys(("weights", "change", "batch", "output", "buffer", "loss"), _FORWARD)
_COLOURS |= dict.fromkeys(("flow", "gradient"), _BACKWARD)
_PHASES = {"weights and forward": _FORWARD, "backward": _BACKWARD, "optimizer": _STEP}
_WORDS = {
    "weights": "the initial values of", "change": "the change between steps to", "batch": "",
    "output": "", "buffer": "the buffer", "loss": "", "flow": "the gradient at",
    "gradient": "the gradient of", "clipping": "the clipping of", "draw": "",
    "applied": "the optimizer's gradient of", "rate": "the rate of", "update": "the update of",
}  # fmt: skip
_FLOOR = 1e-17  # Where a distance of 0 is drawn.
_MOST_LISTED = 15


class Picture(NamedTuple):
    title: str
    key: dict[str, str]
    plot: Plot


def write_report(diff: Diff, out: Path) -> None:
    project = find_project()
    diff.environment = describe_environment(replace(project, root=project.root or Path.cwd()), {})
    with claimed(out, (diffs.FILE_NAME, PAGE_NAME), diffs.FORMAT, diffs.FORMAT_VERSION):
        write_atomically(out / diffs.FILE_NAME, diff.to_json())
        write_atomically(out / PAGE_NAME, render("diff_page.html", view=View(diff)))


class View:
    """All that a page shows of one diff."""

    def __init__(self, diff: Diff, salt: str = "") -> None:
        self.diff, drawn = diff, [each for each in diff.places if each.kind != "draw"]
        self.step = diff.first.step if diff.first else drawn[0].step if drawn else 0
        own = [each for each in drawn if each.step == self.step]
        first = next((n for n, each in enumerate(own) if each.is_first), len(own))
        beyond = [each for each in own[first:] if each.is_first or each.distance > each.allowed]
        self.beyond, self.more = beyond[:_MOST_LISTED], len(beyond[_MOST_LISTED:])
        self.pictures = []
        with chart_style():
            for draw in (self._along_the_step, self._errors, self._over_the_steps) if own else ():
                matplotlib.rcParams["svg.hashsalt"] = salt + draw.__name__
                self.pictures.append(draw(Canvas(), own if draw != self._over_the_steps else drawn))

    share = staticmethod(share)

    @staticmethod
    def words(place: Place) -> str:
        return f"{_WORDS.get(place.kind, place.kind)} {place.name}".strip()

    def _along_the_step(self, canvas: Canvas, places: list[Place]) -> Picture:
        axes = canvas.start("places, in the order of the step", "relative difference")
        limits = [(n, each.allowed) for n, each in enumerate(places) if each.allowed]
        axes.plot(*zip(*limits, strict=True), color=_LIMIT, lw=0.8, drawstyle="steps-mid")
        heights = [_height(each.distance) for each in places]
        colours = [_COLOURS.get(each.kind, _STEP) for each in places]
        axes.scatter(range(len(places)), heights, s=6, c=colours, linewidths=0, zorder=3)
        canvas.explain(range(len(places)), heights, list(map(self._text, places)), "")
        key = _PHASES | {"what rounding explains": _LIMIT}
        if self.diff.verdict != "inaccurate":
            key |= _mark(canvas, [(n, heights[n]) for n, x in enumerate(places) if x.is_first])
        _scale(canvas, [0, len(places)], [*heights, *(limit for _, limit in limits)])
        return Picture(f"The difference along step {self.step}", key, canvas.finish())

    def _errors(self, canvas: Canvas, places: list[Place]) -> Picture:
        axes = canvas.start("places, in the order of the step", "relative error")
        key, every, marked = dict[str, str](), [], []
        for side, (name, colour) in enumerate(
            zip(self.diff.names, ("#1B8A3A", "#6B4219"), strict=True)
        ):
            errors = {
                n: x for n, each in enumerate(places) if (x := (each.error_a, each.error_b)[side])
            }
            heights = list(map(_height, errors.values()))
            axes.scatter(list(errors), heights, s=6, c=colour, linewidths=0, alpha=0.8)
            texts = [f"{name}, {self.words(places[n])}: {share(x)}" for n, x in errors.items()]
            canvas.explain(list(errors), heights, texts, "")
            key[name + " " * side] = colour  # The two may have one name.
            every += heights
        if self.diff.verdict == "inaccurate":
            marked = [
                (n, _height(max(x.error_a, x.error_b))) for n, x in enumerate(places) if x.is_first
            ]
        key |= _mark(canvas, marked)
        _scale(canvas, [0, len(places)], every)
        return Picture(f"Each run's own error along step {self.step}", key, canvas.finish())

    def _over_the_steps(self, canvas: Canvas, places: list[Place]) -> Picture:
        axes, every = canvas.start("step", "median relative difference"), []
        steps = list(dict.fromkeys(each.step for each in places))
        key, marked = {"gradients": _BACKWARD, "updates": _STEP}, []
        for kind, (label, colour) in zip(("applied", "update"), key.items(), strict=True):
            groups = {
                n: own
                for n in steps
                if (own := [x for x in places if (x.step, x.kind) == (n, kind)])
            }
            distances = [median(x.distance for x in own) for own in groups.values()]
            limits = [median(x.allowed for x in own) for own in groups.values()]
            heights = list(map(_height, distances))
            axes.plot(list(groups), heights, "o-", color=colour, ms=4)
            axes.plot(
                list(groups), list(map(_height, limits)), "_--", color=colour, lw=0.8, alpha=0.6
            )
            texts = [
                f"{label}, step {n}: {share(distance)}, where rounding explains {share(limit)}"
                for n, distance, limit in zip(groups, distances, limits, strict=True)
            ]
            canvas.explain(list(groups), heights, texts, "")
            every += [*heights, *map(_height, limits)]
            marked += [(n, y) for n, y in zip(groups, heights, strict=True) if n == self.step]
        key |= _mark(
            canvas, [max(marked, key=lambda each: each[1])] if marked and self.diff.first else []
        )
        _scale(canvas, [steps[0] - 0.5, steps[-1] + 0.5], every)
        axes.set_xticks(ticks := steps[:: len(steps) // 6 + 1], map(str, ticks))
        return Picture(
            "Over the steps, with dashes for what rounding explains", key, canvas.finish()
        )

    def _text(self, place: Place) -> str:
        where = f", at {place.line}" * bool(place.line)
        limit = f", where rounding explains {share(place.allowed)}" * bool(place.allowed)
        return f"{self.words(place)}{where}: {share(place.distance)}{limit}"


def _height(value: float) -> float:
    return min(max(value, _FLOOR), 100.0)


def _mark(canvas: Canvas, places: list[tuple[int, float]]) -> dict[str, str]:
    for x, y in places:
        canvas.axes.plot(x, y, "X", color=_FIRST, ms=10, mec="white", zorder=4)
    return {"the first parting": _FIRST} if places else {}


def _scale(canvas: Canvas, ends: list[float], heights: list[float]) -> None:
    low, high = min([*heights, 1e-7]), max([*heights, 1e-5])
    canvas.scale("y", [low, high], "{:.0e}".format)
    canvas.scale("x", ends, "{:,.0f}".format)
    canvas.axes.set_xlim(ends[0] - (ends[1] - ends[0]) / 50, ends[1])
