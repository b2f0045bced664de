"""Choosing which calls an audit replays, among those of one operation at one shape.

Small calls are all replayed. Of larger ones the first is, and the others take turns: with three
watched steps, each step replays every third. So each layer's call is replayed once, and a fault
that needs a late layer's values is found. Where even that costs too much, the gaps widen along the
step.
"""

from collections import Counter
from collections.abc import Hashable

_FOR_EACH_CALL = 1 << 15  # What any replay costs, in elements.
_FREE, _FREE_FOR_EACH_STEP = 1 << 21, 1 << 24  # For the first calls, in one step and over steps.
_BEFORE_THE_GAPS_WIDEN = 1 << 26


class Sampler:
    def __init__(self, steps: int) -> None:
        self._steps, self._turn = steps, 0
        self._first, self._later = Counter[Hashable](), Counter[Hashable]()  # The elements spent.
        self._calls = Counter[Hashable]()

    def next_step(self) -> None:
        self._turn += 1
        self._first -= Counter(dict.fromkeys(self._first, _FREE_FOR_EACH_STEP))
        self._calls.clear()
        self._later.clear()

    def wants(self, signature: Hashable, elements: int) -> bool:
        """Decide whether to replay this call, or to let the others stand for it."""
        number, cost = self._calls[signature], elements + _FOR_EACH_CALL
        self._calls[signature] += 1
        if self._first[signature] < _FREE:
            self._first[signature] += cost
            return True
        gap = self._steps << self._later[signature] // _BEFORE_THE_GAPS_WIDEN
        if wanted := number % gap == self._turn % self._steps:
            self._later[signature] += min(cost, _BEFORE_THE_GAPS_WIDEN)
        return wanted
