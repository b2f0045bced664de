"""Recording what flows through the modules: the batch, their inputs and outputs, and gradients.

These points never decide whether two runs differ. They only show where a difference comes in.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradgauge.core.call import named_leaves
from gradgauge.core.snapshots import is_plain
from gradgauge.core.torch_internals import in_a_transform, running_node, version
from gradgauge.results.recordings import DIGEST_MODULUS, Kind, Point
from gradgauge.training.dispatching import has_no_values
from gradgauge.training.recording import sketches
from gradgauge.training.recording.health import Examiner
from gradgauge.training.recording.shadows import is_inexact
from gradgauge.training.recording.twin import Twin

_MOST_CALLS = 8  # A module's further calls in one pass share a point.
_MOST_INPUTS = 32
_OUTPUT = "the output of "


@dataclass
class _Seen:
    """One tensor, which is often the output of one module and the input of the next."""

    version: int
    point: Point
    projections: Tensor
    names: list[str] = field(default_factory=list)


class Activations:
    """`guarded` wraps a function so that it runs outside of the twin, and raises nothing."""

    def __init__(self, twin: Twin, examiner: Examiner, guarded: Callable[..., Any]) -> None:
        self._twin, self._examiner, self._guarded = twin, examiner, guarded
        self._seen: Any = WeakIdKeyDictionary()
        self._calls, self._recording = Counter[str](), False

    def begin_pass(self, path: str, args: Any, kwargs: dict[str, Any], trains: bool) -> None:
        """Take the inputs of an outermost module. A pass without gradients gets no points."""
        self._calls.clear()
        self._recording = trains
        given = named_leaves("args", args) | named_leaves("kwargs", kwargs)
        tensors = {name: x for name, x in given.items() if _is_readable(x)}
        outputs = (name.startswith(_OUTPUT) for _, name in self._twin.step.points)
        computed = sum(is_an_output << n for n, is_an_output in enumerate(outputs))
        for number, (name, x) in enumerate(list(tensors.items())[:_MOST_INPUTS]):
            if x.grad_fn is None and not self._twin.shadows.trail(x).behind & computed:
                if not number:
                    self._twin.draws.begin_pass(x)
                if trains:
                    self._observe("batch", f"{name} of {path}", x)

    def enter(self, path: str, args: Any, kwargs: dict[str, Any]) -> None:
        self._calls[path] += 1
        self._observe_the_first(f"the input of {path}", path, (args, kwargs))

    def leave(self, path: str, output: Any) -> None:
        self._observe_the_first(_OUTPUT + path, path, output)

    def _observe_the_first(self, name: str, path: str, tree: Any) -> None:
        # A checkpoint computes its forward pass again, within the backward pass.
        if self._recording and running_node() is None:
            tensors = filter(_is_readable, named_leaves("", tree).values())
            if (x := next(tensors, None)) is not None:
                call = min(self._calls[path], _MOST_CALLS)
                self._observe("output", name + f", call {call}" * (call > 1), x)

    def _observe(self, kind: Kind, name: str, x: Tensor) -> None:
        if not is_inexact(x):
            digest = sum(sketches.digests_of_samples(self._twin.shadows.exact(x)))
            point = Point(kind, name, rows=len(x), digest=digest % DIGEST_MODULUS)
        else:
            if (seen := self._seen.get(x)) is None or seen.version != version(x):
                point, projections, _ = self._summed(x, by_place=kind == "batch" and x.dim() > 3)
                seen = self._seen[x] = _Seen(version(x), point, projections)
                if x.grad_fn is not None:
                    x.register_hook(self._guarded(lambda grad: self._take_gradient(seen, grad)))
            seen.names.append(name)
            point = replace(seen.point, kind=kind, name=name)
        point = self._twin.described(point, x)
        self._twin.add(replace(point, line=point.line or self._twin.here()), [x])

    def _summed(self, x: Tensor, *, by_place: bool = False) -> tuple[Point, Tensor, Tensor]:
        exact = sketches.rows_of(self._twin.shadows.exact(x))
        size, error = sketches.size_and_error(exact, sketches.rows_of(x))
        projections = sketches.projected(exact)
        if by_place:  # A plain sum over an image's rows would miss another order of its channels.
            projections = sketches.weighted_by_place(projections, len(x))
        values = sketches.totals(projections)
        point = Point("output", "", "", values, len(exact), size=size, error=error)
        return point, projections, exact

    def _take_gradient(self, seen: _Seen, gradient: Tensor | None) -> None:
        if gradient is None or not _is_readable(gradient):
            return
        point, projections, exact = self._summed(gradient)
        point = replace(self._twin.described(point, gradient), kind="flow")
        # Padding gets no gradient, so the sum over the other rows does not depend on its amount.
        reached = projections[0] != 0
        count = int(reached.count_nonzero())
        live = seen.point.values
        if count < len(reached):
            live = sketches.totals(seen.projections.where(reached, 0))
        part = Point("output", "", live=live, live_rows=count)
        for name in reversed(seen.names):
            self._twin.add(replace(point, name=name))
            if ("output", name) in self._twin.step.points:
                self._twin.add(replace(part, name=name))
        self._examiner.of_gradient(seen.names[0], exact, point.work)


def _is_readable(x: Any) -> bool:
    dense = isinstance(x, Tensor) and is_plain(x) and not (has_no_values(x) or in_a_transform())
    return bool(dense and x.dim() and x.numel() and not torch.is_inference(x))
