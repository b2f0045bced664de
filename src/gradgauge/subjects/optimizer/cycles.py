"""Work that an optimizer does only now and then, found on a miniature of the workload."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from gradgauge.core.call import Call
from gradgauge.core.torch_internals import TorchDispatchMode
from gradgauge.numerics.arithmetic import uncompiled
from gradgauge.subjects.optimizer.stepping import Setup, Stepper

_MOST_STEPS, _FEWEST_STEPS, _ENOUGH_SECONDS = 512, 32, 2.0
_LONGEST_AXIS = 64
_MOST_KINDS = 12
# A step that does the same operations stands out if it takes this much longer.
_SLOW_SECONDS = 0.01


@dataclass(frozen=True)
class Cycle:
    kinds: Sequence[object] = ()  # Steps of one kind do the same work.
    period: int = 1

    def novel(self, taken: int) -> list[bool]:
        """For the coming steps, whether each is the first of its kind. It ends with such a one."""
        seen: dict[object, int] = {}
        for place, kind in enumerate(self.kinds[taken:]):
            seen.setdefault(kind, place)
        places = list(seen.values())[:_MOST_KINDS] or [0]
        return [place in places for place in range(places[-1] + 1)]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations.append(func)
        return func(*args, **(kwargs or {}))


def survey(setup: Setup) -> Cycle:
    kinds: list[object] = []
    seconds: list[float] = []
    try:
        with uncompiled():
            stepper = Stepper(replace(setup, call=_miniature(setup.call)))
            while len(kinds) < _MOST_STEPS:
                start = time.perf_counter()
                with _Recorder() as recorder:
                    stepper.step()
                seconds.append(time.perf_counter() - start)
                kinds.append(hash(tuple(recorder.operations)))
                if len(kinds) % _FEWEST_STEPS == 0 and sum(seconds[2:]) > _ENOUGH_SECONDS:
                    break
    except Exception:  # The workload itself will show whether that matters.
        return Cycle()
    if (period := _period(kinds)) == 1:
        limit = max(statistics.median(seconds) + _SLOW_SECONDS, sorted(seconds[2:])[-2] / 2)
        slow = [each > limit for each in seconds]
        if (period := _period(slow) or 1) > 1:
            kinds = list(zip(kinds, slow, strict=True))
    return Cycle(kinds, period or _FEWEST_STEPS)


def _period(kinds: Sequence[object]) -> int | None:
    """Of the second half, since the first steps often differ."""
    half = len(kinds) // 2
    return next((n for n in range(1, half + 1) if kinds[half:] == kinds[half - n : -n]), None)


def _miniature(call: Call) -> Call:
    """A corner of one weight of each rank."""
    inputs = call.inputs
    grads = inputs.get("grads") or [each[0] for each in inputs["history"]]
    pairs = {
        w.dim(): (w, g.reshape(w.shape)) for w, g in zip(inputs["weights"], grads, strict=True)
    }
    weights, grads = (
        [x[(slice(_LONGEST_AXIS),) * x.dim()].contiguous() for x in each]
        for each in zip(*pairs.values(), strict=True)
    )
    return Call(kwargs={"weights": weights, "grads": grads})
