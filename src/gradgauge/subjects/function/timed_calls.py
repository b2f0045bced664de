"""Checking the very calls that are timed, so that a cached answer cannot look fast."""

from collections.abc import Callable
from contextlib import suppress

from gradgauge.core.call import Call
from gradgauge.core.tensors import identical
from gradgauge.core.torch_internals import map_tensors
from gradgauge.numerics.checks import Check
from gradgauge.subjects.driver import Clock
from gradgauge.subjects.function.autodiff import Differentiator, Outcome, other_values

_QUANTITY = "timed calls"
# A call that takes longer than this has not just looked its answer up.
_QUICK_SECONDS = 0.02
_PAIRS = 7
# How much slower every call on new values must be than a repeated one, to show a cache.
_FACTOR, _SECONDS = 3, 1e-4


class TimedCalls:
    """The calls of one function that are timed.

    The first call gets other values in the same tensors, and the last one is checked.
    """

    def __init__(
        self, bound: Differentiator, call: Call, seed: Callable[[], None], clock: Clock
    ) -> None:
        self._bound, self._call, self._seed, self._clock = bound, call, seed, clock
        self.run = bound.run
        self.outcome: Outcome | None = None
        self.checks: list[Check] = []
        self._on_other_values: Outcome | None = None

    def first_call(self) -> float:
        with suppress(Exception):  # The other values need not lie in the function's domain.
            seconds, self._on_other_values = self._on(other_values(self._call))
            self._bound.refill(self._call)
            return seconds
        return self._on(self._call)[0]

    def conclude(self, seconds: float) -> list[float] | None:
        """Return the times of calls on new values, if repeated calls come from a cache."""
        _, self.outcome = self._on(self._call)
        samples = None
        if seconds < _QUICK_SECONDS and self._on_other_values is not None:
            samples = self._check_for_a_cache(self.outcome, self._on_other_values)
        del self._bound, self.run, self._on_other_values  # The oracle needs their memory.
        return samples

    def _check_for_a_cache(self, usual: Outcome, first: Outcome) -> list[float] | None:
        other, fresh, repeated = other_values(self._call), [], []
        earlier, now = first.quantities(), self._on(other)[1].quantities()
        stale = [
            name
            for name, x in usual.quantities().items()
            if identical(x, now.get(name)) and not identical(x, earlier.get(name))
        ]
        found = f"give the same {' and '.join(stale)} after their inputs have changed"
        self.checks = [Check.that(_QUANTITY, not stale, found)]
        for pair in range(_PAIRS):
            self._bound.refill(other if pair % 2 else self._call)
            fresh.append(self._clock(self.run))
            repeated.append(self._clock(self.run))
        if stale or min(fresh) < max(_FACTOR * min(repeated), min(repeated) + _SECONDS):
            return None
        remark = "a repeated call looks its answer up, so the time is that of calls on new values"
        self.checks = [Check(_QUANTITY, 0.0, remark=remark)]
        return fresh

    def _on(self, values: Call) -> tuple[float, Outcome]:
        outcomes: list[Outcome] = []
        self._bound.refill(values)
        self._seed()
        seconds = self._clock(lambda: outcomes.append(self.run()))
        # Copied at once, so that work left to another thread is not finished in time.
        return seconds, map_tensors(lambda x: x.detach().clone(), outcomes[0])
