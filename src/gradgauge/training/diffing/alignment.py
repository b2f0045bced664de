"""Lining two recordings up: joining the ranks of each, and giving the second the first's names."""

import re
from collections import Counter
from dataclasses import replace
from itertools import takewhile

from gradgauge.results.recordings import Key, Kind, Point, Step, Stored

_OF_THE_BATCH: tuple[Kind, ...] = ("batch", "draw", "output", "loss", "flow")
# A point's name has a path in it, which starts with the class of the outermost module.
_PATH = re.compile(r"(?:^|(?<= of )|(?<= in ))(?:parameter \d+|[^\s,]+)(?=$|, call)")


def joined(ranks: list[Stored]) -> Stored:
    """Return the recording that one process would have made of all the ranks' batches."""
    first, steps = ranks[0], []
    for parts in zip(*(rank.steps for rank in ranks), strict=False):
        flags = {
            n: any(getattr(part, n) for part in parts) for n in ("kinks", "flipped", "skipped")
        }
        step = replace(parts[0], points=dict(parts[0].points), **flags)
        for point in (p for part in parts[1:] for p in part.of(*_OF_THE_BATCH)):
            step.add(replace(point, behind=0, nearest=0))  # Each rank numbers its own points.
        for point in step.of("loss", "flow"):  # DDP takes the mean of the ranks' gradients.
            step.points[point.key] = point.times(1 / len(ranks))
        steps.append(step)
    return replace(first, steps=steps, doubt=next((r.doubt for r in ranks if r.doubt), ""))


def weights_of(run: Stored) -> dict[str, Point]:
    return {point.name: point for step in run.steps for point in step.of("weights")}


def renamed(run: Stored, like: Stored) -> Stored:
    """Return the run with the other's name for each parameter and module that both have."""
    pairs = _paired(weights_of(run), weights_of(like))
    votes = Counter[tuple[str, str]]()
    for own, other in pairs.items():
        left, right = own.split("."), other.split(".")
        for cut in range(1, _shared_end(own, other) + 1):
            votes[".".join(left[:-cut]), ".".join(right[:-cut])] += 1
    paths = dict(reversed([pair for pair, _ in votes.most_common()])) | pairs
    unpaired = weights_of(run).keys() - pairs.keys()
    paths |= {name: f"{name}'" for name in unpaired & set(pairs.values())}

    def translate(match: re.Match[str]) -> str:
        parts = match[0].split(".")
        for length in range(len(parts), 0, -1):
            if (start := ".".join(parts[:length])) in paths:
                return ".".join([paths[start], *parts[length:]])
        return match[0]

    def translated(step: Step) -> Step:
        points: dict[Key, Point] = {}
        for number, point in enumerate(step.points.values()):
            name = _PATH.sub(translate, point.name)
            # `behind` counts the points, so none may be lost.
            name += f" ({number})" * ((point.kind, name) in points)
            points[point.kind, name] = replace(point, name=name)
        return replace(step, points=points)

    return replace(run, steps=list(map(translated, run.steps)))


def _paired(own: dict[str, Point], others: dict[str, Point]) -> dict[str, str]:
    """Pair parameters by name, or else by their values, or else by their size and their order."""
    if own.keys() <= others.keys() or others.keys() <= own.keys():
        return {name: name for name in own if name in others}
    pairs, free = dict[str, str](), dict(others)
    for needed in (True, False):
        for name, point in own.items():
            fitting = [
                other
                for other in free.values()
                if name not in pairs
                and other.rows == point.rows
                and (not needed or other.values == point.values)
            ]
            if fitting:
                best = max(fitting, key=lambda other: _shared_end(name, other.name))
                pairs[name] = free.pop(best.name).name
    return pairs


def _shared_end(first: str, second: str) -> int:
    """Count the parts that two paths share at their ends, short of the outermost class."""
    ends = [path.split(".")[:0:-1] for path in (first, second)]
    return len(list(takewhile(bool, map(str.__eq__, *ends))))
