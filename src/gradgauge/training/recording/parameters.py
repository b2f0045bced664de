"""Recording the parameters: their first values, their gradients and their updates."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.core.call import named_leaves
from gradgauge.core.snapshots import is_plain
from gradgauge.core.tensors import l2, ratio
from gradgauge.numerics import policy
from gradgauge.results.recordings import Kind, Point
from gradgauge.training.dispatching import has_no_values
from gradgauge.training.recording import sketches
from gradgauge.training.recording.health import Examiner
from gradgauge.training.recording.shadows import UNSEEN, Trail, format_of
from gradgauge.training.recording.twin import Twin
from gradgauge.training.sites import joined, weights_of

SHARDED = "its parameters are sharded or quantised, and a recording needs them whole on each rank"


@dataclass
class _Values:
    """A tensor's sketches and samples at one moment. The twin's come first in each pair."""

    sketches: Tensor
    samples: Tensor
    trail: Trail


class Parameters:
    """Its methods must run outside of dispatch modes."""

    def __init__(self, twin: Twin, examiner: Examiner) -> None:
        self.named: dict[str, Tensor] = {}  # With a master copy in the place of its original.
        self.has_sharded = False
        self._twin, self._examiner = twin, examiner
        self._names: dict[int, str] = {}
        self._originals: dict[str, Tensor] = {}
        self._roots: dict[str, nn.Module] = {}
        self._latest: dict[str, _Values] = {}
        self._buffers: dict[str, tuple[Tensor, Trail]] = {}

    def meet(self, path: str, root: nn.Module) -> None:
        """Note the parameters and buffers of an outermost module."""
        if path not in self._roots:
            self._roots[path] = root
            for name, x in root.state_dict(keep_vars=True).items():
                if isinstance(x, Tensor) and not isinstance(x, nn.Parameter) and is_plain(x):
                    self._buffers[joined(path, name)] = x, self._twin.shadows.trail(x)
            self._meet_new()

    def begin_step(self) -> None:
        """Record what has been done to the weights since the optimizer's step."""
        self._buffers.clear()
        for name, x in self.named.items():
            if self._twin.shadows.trail(x).without_points() != self._latest[name].trail:
                self._add_change("change", name, x)

    def before_backward(self) -> None:
        self._meet_new()  # A lazy module has its parameters only now.
        for name, (x, trail) in self._buffers.items():
            if x.is_floating_point() and self._twin.shadows.trail(x).line != trail.line:
                self._put("buffer", name, x, self._values(x).sketches)

    def after_backward(self, line: str) -> None:
        gradients = {n: x.grad for n, x in reversed(self._originals.items()) if x.grad is not None}
        followed = [x for x in gradients.values() if self._twin.shadows.has(x)]
        exact = [self._twin.shadows.exact(x) for x in followed if x.is_floating_point()]
        largest = max((float(sketches.sample(x).abs().mean()) for x in exact), default=0.0)
        # A gradient that is truly 0, like that of attention's key bias, must be 0 in the twin.
        # Otherwise an optimizer that follows signs would move by the twin's own rounding.
        for x in exact if largest < torch.inf else ():
            torch.ops.aten.hardshrink.out(x, policy.ZERO_IN_FLOAT64 * largest, out=x)
        for name, gradient in gradients.items():
            values = self._values(gradient)
            point = self._put("gradient", name, gradient, values.sketches, line)
            self._examiner.of_gradient(name, values.samples[0], point.work)
            if values.sketches[0].any():
                self._examiner.with_gradient.add(name)

    def clipping(self, parameters: list[Tensor], max_norm: float, total_norm: Tensor) -> None:
        norms = self._twin.shadows.exact(total_norm), total_norm
        factors = torch.tensor([[min(ratio(max_norm, float(x)), 1)] for x in norms], dtype=float)  # type: ignore[arg-type]
        facts = {"norm": float(norms[0]), "max_norm": float(max_norm)}
        for x in parameters:
            if id(x) in self._names and x.grad is not None:
                name, line = self._names[id(x)], self._twin.here()
                self._put("clipping", name, total_norm, factors, line, facts)

    def before_step(self, optimizer: Any) -> None:
        self._meet_new()
        self._meet_masters(weights_of(optimizer))
        line, scale = self._twin.here(), getattr(optimizer, "grad_scale", None)
        for group in optimizer.param_groups:
            options = _numbers({name: x for name, x in group.items() if name != "params"})
            for x in (x for x in group["params"] if x.grad is not None and id(x) in self._names):
                name, values = self._names[id(x)], self._values(x.grad)
                exact, real = values.samples
                # GradScaler leaves it to a fused optimizer to divide the scale out.
                found = values.sketches / (1.0 if scale is None else float(scale))
                unsettled = (real - exact).abs() > policy.PLAINLY_WRONG * exact.abs()
                facts = {"unsettled": float(unsettled.double().mean().nan_to_num())}
                self._put("applied", name, x.grad, found, facts=facts)
                state = optimizer.state.get(x)
                steps = _numbers({"step": state.get("step", 0) if isinstance(state, dict) else 0})
                rate = (options["lr"],) if "lr" in options else ()
                self._twin.add(Point("rate", name, line, rate, facts=options | steps))
                if found[0].any():
                    self._examiner.with_gradient.add(name)

    def after_step(self, optimizer: Any) -> None:
        for x in (x for x in weights_of(optimizer) if id(x) in self._names):
            if x.requires_grad or x.grad is not None:
                self._add_change("update", self._names[id(x)], x, self._twin.here())

    def _meet_new(self) -> None:
        for path, root in self._roots.items():
            for name, x in root.named_parameters():
                if id(x) not in self._names and not nn.parameter.is_lazy(x):
                    self._meet(joined(path, name), x)

    def _meet(self, name: str, x: Tensor) -> None:
        if not is_plain(x):
            self.has_sharded |= x.requires_grad
        elif not has_no_values(x) and name not in self.named:
            self._names[id(x)], self.named[name], self._originals[name] = name, x, x
            self._latest[name] = values = self._values(x)
            self._put("weights", name, x, values.sketches)

    def _meet_masters(self, weights: list[Tensor]) -> None:
        """Name the optimizer's own tensors. A float32 copy of a parameter takes that one's name."""
        held = set(map(id, weights))
        free = [name for name, x in self.named.items() if id(x) not in held]
        for x in (x for x in weights if id(x) not in self._names):
            values = self._values(x) if is_plain(x) else None
            for name in free if values else ():
                assert values is not None
                if self._latest[name].sketches[0].equal(values.sketches[0]):
                    self._names[id(x)], self.named[name], self._latest[name] = name, x, values
                    free.remove(name)
                    break
            else:
                self._meet(f"parameter {len(self.named) + 1}", x)

    def _add_change(self, kind: Kind, name: str, x: Tensor, line: str = "") -> None:
        before, now = self._latest[name], self._values(x)
        moved = not before.sketches[1].equal(now.sketches[1])
        if moved and now.trail == before.trail and not self._twin.shadows.has(x):
            self._twin.shadows.lose(x, UNSEEN)
            now = self._values(x)
        self._latest[name] = now
        facts = {"weights": l2(now.sketches[0])}
        self._put(kind, name, x, now.sketches - before.sketches, line, facts)
        self._examiner.of_update(x.numel(), *(now.samples - before.samples))
        if moved:
            self._examiner.moved.add(name)

    def _values(self, x: Tensor) -> _Values:
        shadows = self._twin.shadows
        forms = [shadows.exact(x), x] if shadows.has(x) else [x]
        found = [
            [summary(each) for each in forms] for summary in (sketches.sketch, sketches.sample)
        ]
        pairs = (torch.stack([each[0], each[-1]]) for each in found)
        return _Values(*pairs, shadows.trail(x).without_points())  # type: ignore[call-arg, arg-type]

    def _put(
        self,
        kind: Kind,
        name: str,
        x: Tensor,
        pair: Tensor,
        line: str = "",
        facts: dict[str, float] | None = None,
    ) -> Point:
        """Record the twin's sketch and the real one, in the place of any earlier in this step."""
        exact, real = pair
        point = Point(kind, name, line, tuple(exact.tolist()), x.numel(), facts=facts or {})
        point = self._twin.described(replace(point, size=l2(exact), error=l2(real - exact)), x)
        point = replace(point, work=format_of(x)) if kind == "weights" else point
        self._twin.put(point)
        return point


def _numbers(options: dict[str, Any]) -> dict[str, float]:
    """Return the options that are numbers. Text is left out, since it may hold anything."""
    given = (pair for name, x in options.items() for pair in named_leaves(str(name), x).items())
    return {
        name: float(x)
        for name, x in given
        if isinstance(x, Real) or (isinstance(x, Tensor) and x.numel() == 1)
    }
