"""How far rounding alone moves an optimizer's path. It is asked only after a miss."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from gradgauge.core.tensors import l2
from gradgauge.numerics import policy
from gradgauge.numerics.arithmetic import uncompiled
from gradgauge.numerics.chance import Noise
from gradgauge.numerics.checks import Check, Limit
from gradgauge.numerics.formats import HALF_DTYPES, unit_roundoff
from gradgauge.subjects.optimizer.stepping import Stepper
from gradgauge.subjects.optimizer.trajectory import Path

_TIMES, _ROUNDINGS = 4, 4
_ORIGIN = f"{_TIMES} times what rounding each operation does to the oracle"
# A flipped sign shows in only some of the noisy runs, so a miss gets more of them while they are
# cheap. Beyond the most operations for one run, the path is given up like one that diverges.
_ROUNDS, _CHEAP_OPERATIONS, _MOST_OPERATIONS = 3, 20_000, 100_000


class Sensitivity:
    def __init__(
        self,
        path: Path,
        oracle: Callable[[int], Stepper],
        dtype: torch.dtype,
        further: Callable[[float], Sequence[Limit]] = lambda travelled: (),
    ) -> None:
        """`oracle` starts one with a seed of its own, so that chance counts like rounding."""
        self._path, self._oracle, self._further = path, oracle, further
        self._amount = unit_roundoff(dtype) * (1 if dtype in HALF_DTYPES else _ROUNDINGS)
        self._rounds: list[dict[int, float]] = []
        self._operations = 0

    def allowed_for(self, grade: Callable[[Path], Check]) -> Check:
        check = grade(self._path)
        for rounds in range(1, _ROUNDS + 1):
            if check.passed or (rounds > 1 and self._operations > _CHEAP_OPERATIONS):
                break
            check = grade(self._widened(rounds))
        return check

    def diverges(self, stop: int) -> bool:
        """Whether so much is allowed there that the path says little."""
        return self._moved(1)[stop] >= policy.PLAINLY_WRONG / 2 * self._path[stop].displacement > 0

    def _widened(self, rounds: int) -> Path:
        moved = self._moved(rounds)
        return {
            stop: replace(at, further_limits=[Limit("sensitivity", moved[stop], _ORIGIN), *more])
            for stop, at in self._path.items()
            for more in [self._further(at.travelled)]
        }

    def _moved(self, rounds: int) -> dict[int, float]:
        while len(self._rounds) < 2 * rounds:
            seed, odd = divmod(len(self._rounds), 2)  # Both signs of the same noise.
            noise = Noise(-self._amount if odd else self._amount, seed)
            self._rounds.append(self._noisy_run(noise, len(self._rounds) + 1))
        return {stop: max(run[stop] for run in self._rounds[: 2 * rounds]) for stop in self._path}

    def _noisy_run(self, noise: Noise, seed: int) -> dict[int, float]:
        moved = dict.fromkeys(self._path, 0.0)
        with suppress(Exception), uncompiled():  # A run that breaks excuses nothing.
            oracle = self._oracle(seed)
            for stop, waypoint in self._path.items():
                with noise:
                    while oracle.taken < stop and noise.operations < _MOST_OPERATIONS:
                        oracle.step()
                self._operations = max(self._operations, noise.operations)
                pairs = zip(oracle.weights, waypoint.weights, strict=True)
                gaps = ((noisy - exact)[exact.isfinite()] for noisy, exact in pairs)
                if not math.isfinite(distance := math.hypot(*map(l2, gaps))):
                    break
                moved[stop] = _TIMES * distance
                if oracle.taken < stop or distance > policy.PLAINLY_WRONG * waypoint.travelled > 0:
                    moved |= {later: math.inf for later in self._path if later >= stop}
                    break
        return moved
