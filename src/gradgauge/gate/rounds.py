"""Choosing the cases that each new pair of workers times, until the budget is spent."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, groupby

from gradgauge.cases import Group
from gradgauge.gate import sequential
from gradgauge.gate.changes import Change
from gradgauge.gate.pairs import Observation, SideLost, fresh_pair
from gradgauge.gate.patience import Patience
from gradgauge.gate.sides import Side

# The first so many rounds take every case, whatever the budget.
_ROUNDS_FOR_ALL = sequential.LOOKS[0]


@dataclass(eq=False)
class _Series:
    change: Change
    cases: int
    cost: float = 0.0  # The seconds that its last pair took.
    # How much worse the mean looked than the median, in each pair that measured it.
    excesses: list[float] = field(default_factory=list)

    @property
    def _threshold(self) -> float:
        return self.change.thresholds.time

    @property
    def is_open(self) -> bool:
        ratios = self.change.log_ratios
        return not sequential.is_settled(ratios, self._threshold, self.cases)

    @property
    def pairs_to_a_look(self) -> int:
        pairs = len(self.change.log_ratios)
        return min((look - pairs for look in sequential.LOOKS if look > pairs), default=1)

    @property
    def stalls(self) -> bool:
        """Whether the mean looks slower in most pairs. A hiccup of the machine shows in one."""
        limit, seen = math.log1p(self._threshold), (self.excesses, self.change.mean_log_ratios)
        return bool(self.excesses) and all(statistics.median_high(x) > limit for x in seen if x)

    @property
    def needs_a_mean(self) -> bool:
        ratios, cases = self.change.mean_log_ratios, sequential.cases_for_means(self.cases)
        return self.stalls and not sequential.is_settled(ratios, self._threshold, cases)

    @property
    def is_suspect(self) -> bool:
        ratios = self.change.log_ratios
        slower = bool(ratios) and statistics.fmean(ratios) > math.log1p(self._threshold)
        return (slower and self.is_open) or self.needs_a_mean

    @property
    def must_be_decided(self) -> bool:
        """Whether it goes on without a budget. A benchmark's own value is no matter of time."""
        early = len(self.change.log_ratios) < _ROUNDS_FOR_ALL
        return bool(self.change.tracked) and (early or self.is_suspect)

    def add(self, seen: Observation) -> None:
        change = self.change
        if self.is_open:
            change.log_ratios.append(seen.log_ratio)
            change.base_seconds.append(seen.base_seconds)
        if seen.mean and seen.mean.log_ratio is not None:
            if not change.mean_log_ratios:
                self.excesses.clear()  # It holds that of the head alone.
            change.mean_log_ratios.append(seen.mean.log_ratio)
        if seen.mean:
            self.excesses.append(seen.mean.excess)

    def conclude(self) -> None:
        change, cases = self.change, sequential.cases_for_means(self.cases)
        if change.log_ratios:
            change.time = sequential.estimate(change.log_ratios, self._threshold, self.cases)
        if self.stalls and change.mean_log_ratios:
            change.mean_time = sequential.estimate(change.mean_log_ratios, self._threshold, cases)


@dataclass(frozen=True)
class Rounds:
    base: Side
    head: Side
    cases: int  # Those that share the false-alarm rate.
    deadline: float | None  # Without one there is a single round, which gives no verdict.
    patience: Patience
    say: Callable[[str], None]

    def time(self, changes: list[Change]) -> None:
        """Time both sides of these cases, and store the observations and verdicts in them."""
        unclear, rounds = [_Series(change, self.cases) for change in changes], 0
        while chosen := self._next_round(unclear, rounds):
            if rounds in (0, *sequential.LOOKS):
                self.say(
                    f"Timing {len(chosen)} case{'s' * (len(chosen) > 1)}, from round {rounds + 1}"
                )
            for _, alike in groupby(chosen, self._workers):
                left = list(alike)
                while left:  # A lost worker ends a pair, and the other cases get a new one.
                    left = self._observe(left)
            rounds += 1
            unclear = [s for s in unclear if s.change.comparable and (s.is_open or s.needs_a_mean)]
            for series in (s for s in chosen if s.change.comparable and s not in unclear):
                series.conclude()
                self.patience.notice([series.change])
        for series in unclear:
            series.conclude()

    def _next_round(self, unclear: list[_Series], rounds: int) -> list[_Series]:
        """The cases that look slower come first, and may outlast the budget until one fails."""
        if self.deadline is None:
            return [series for series in unclear if not rounds or series.must_be_decided]
        suspects = [series for series in unclear if series.is_suspect]
        if rounds < _ROUNDS_FOR_ALL:
            return unclear
        if self.patience.has_run_out and time.monotonic() > self.deadline:
            return []
        # Of the others, the cheapest first, and as many as could still reach their next look.
        left = self.deadline - time.monotonic() - sum(series.cost for series in suspects)
        others = [
            s for s in unclear if not s.is_suspect and self.patience.lasts_for(s.change.subject)
        ]
        others.sort(key=lambda series: series.cost)
        costs = accumulate(series.cost * series.pairs_to_a_look for series in others)
        fitting = [series for series, cost in zip(others, costs, strict=True) if cost < left]
        return [series for series in unclear if series in suspects or series in fitting]

    def _workers(self, series: _Series) -> object:
        case = series.change.case
        own = [side.uses_its_own_suite(case) for side in (self.base, self.head)]
        return case[0].device, self.head.is_a_benchmark(case), own

    def _observe(self, chosen: list[_Series]) -> list[_Series]:
        """Time these cases with one pair of workers. Return those that it did not get to."""
        case, left = chosen[0].change.case, list(chosen)
        base, head = self.base.environment(case), self.head.environment(case)
        with fresh_pair(base, head, len(chosen)) as pair:
            for setting, alike in groupby(chosen, lambda series: series.change.head.setting):
                start, by_name = time.monotonic(), {s.change.head.variant: s for s in alike}
                # Most subjects never stall, and the head alone can show that in half the time.
                means = {
                    name: bool(series.excesses)
                    for name, series in by_name.items()
                    if self.deadline and (series.needs_a_mean or not series.excesses)
                }
                try:
                    seen = pair.time(Group(setting, tuple(by_name)), means)
                except SideLost as loss:
                    change = by_name[loss.variant].change
                    (change.base, change.head)[loss.side].abandon(f"while being timed: {loss}")
                    change.doubt = "" if loss.side else f"the base broke while being timed: {loss}"
                    return [series for series in left if series.change is not change]
                for name, series in by_name.items():
                    left.remove(series)
                    series.add(seen[name])
                    if not (means and series.cost):
                        series.cost = (time.monotonic() - start) / len(seen)
        return []
