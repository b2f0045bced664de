"""The timer behind the command line, asv and pytest-benchmark."""

import gc
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from gradgauge.devices import Device
from gradgauge.devices.base import Accelerator
from gradgauge.subjects.driver import Prepared

# Short calls are batched to about this long, so that the clock and the device's queue vanish.
_SAMPLE_SECONDS = 0.005
# An optimizer's gradient is steady within a batch, which must end before that shows.
_MOST_CALLS_PER_SAMPLE = 100
# A call longer than this evicts the caches itself, and gains nothing from a warm-up.
_WARM_UP_BELOW_SECONDS = 0.02
# A call longer than this is too dear to make only for a rough time, so that counts as a sample.
_SLOW_SECONDS = 0.1
_FEWEST_FOR_A_MEAN = 10
# An interval whose ends are further apart than this gives no single figure.
WIDEST = 2.0
# A smaller budget is stretched to this while a ratio is too noisy to show.
_PATIENT_SECONDS = 1.0

# Surrounds a run of the named variant, and records its exception.
Guard = Callable[[str], AbstractContextManager[object]]
# Decides when each variant's timer takes a sample. A `Budget` is one.
Schedule = Callable[[Mapping[str, "Timer"], Guard], None]


@dataclass(frozen=True)
class Budget:
    """How long to sample each variant. Seven samples are the fewest with a useful interval."""

    seconds: float
    fewest: int = 7
    most: int = 60

    def __call__(self, timers: Mapping[str, "Timer"], guard: Guard = nullcontext) -> None:
        """Sample in shuffled rounds, so that the machine's drift hits all variants alike."""
        order, shuffler, spent = list(timers), random.Random(0), 0.0
        for done in range(self.most):
            if done >= self.fewest and spent >= self.seconds * len(timers):
                rounds = [each.samples for each in timers.values() if len(each.samples) >= done]
                noisy = any(itertools.starmap(_too_noisy, itertools.combinations(rounds, 2)))
                if not noisy or spent >= _PATIENT_SECONDS * len(timers):
                    break
            shuffler.shuffle(order)
            for name in order:
                timer = timers[name]
                if len(timer.samples) == done:  # Not one that has raised, or is a sample ahead.
                    with guard(name):
                        spent += timer.sample() * timer.calls


QUICK, FULL, PAIRED = Budget(0.1), Budget(1.0), Budget(0.4, fewest=9, most=100)


@dataclass
class Timer:
    """Samples the seconds that one run of a call takes. The call must have run before."""

    call: Prepared
    device: Device
    samples: list[float] = field(default_factory=list)
    anew: Callable[[], Prepared] | None = None  # Gives the call as it was before its first run.
    runs_operators: bool = True  # Until a profile has shown that it does not use torch.

    def __post_init__(self) -> None:
        seconds = cost = math.inf
        for _ in range(3):
            start = time.perf_counter()
            self.call.refresh()
            seconds = min(seconds, time_once(self.call, self.device))
            cost = min(cost, time.perf_counter() - start) if self.runs_alone else seconds
            if cost > _WARM_UP_BELOW_SECONDS:
                break
        if seconds > _SLOW_SECONDS:
            self.samples.append(seconds)
        self.calls = min(math.ceil(_SAMPLE_SECONDS / max(seconds, 1e-9)), _MOST_CALLS_PER_SAMPLE)
        if self.runs_alone:
            self.calls = 1
        self.rough_seconds = max(seconds, 1e-9)
        self.cost = max(cost, 1e-9)  # The seconds for one run, with all that it needs around it.

    @property
    def runs_alone(self) -> bool:
        """Whether each run is timed by itself."""
        return bool(self.call.single_use or self.call.reading)

    def settle(self) -> None:
        """Do what must come before each sample, outside the clock."""
        self.call.refresh()
        if self.cost < _WARM_UP_BELOW_SECONDS and not self.call.reading:
            self.call.run()
            if self.call.single_use:
                self.call.refresh()
        self.device.synchronize()

    def sample(self) -> float:
        self.settle()
        self.samples.append(time_once(self.call, self.device, self.calls))
        return self.samples[-1]

    def mean(self) -> float:
        """Return the mean time.

        If some runs do more than others, it is taken over whole periods.
        """
        if (period := self.call.period()) == 1:
            return statistics.fmean(self.samples)
        seconds: list[float] = []
        while len(seconds) < _FEWEST_FOR_A_MEAN or len(seconds) % period:
            self.call.refresh()
            seconds.append(time_once(self.call, self.device))
        return statistics.fmean(seconds)

    def cold_samples(self) -> list[float]:
        """Time single runs by the card's own clock, emptying its cache before each."""
        assert isinstance(self.device, Accelerator)
        clock, seconds = self.device.cold_clock(), []
        for _ in range(max(len(self.samples), Budget.fewest)):
            self.call.refresh()
            seconds.append(clock(self.call.run))
        return seconds

    def conclude(self) -> None:
        if truer := self.call.conclude(min(self.samples, default=self.rough_seconds)):
            self.samples, self.calls = truer, 1


def time_once(call: Prepared, device: Device, calls: int = 1) -> float:
    """Return the seconds that one of `calls` runs takes, with the device idle before and after."""
    if call.reading:
        return call.reading()
    run, collecting = call.run, gc.isenabled()
    gc.disable()
    try:
        device.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        device.synchronize()
        return (time.perf_counter() - start) / calls
    finally:
        if collecting:
            gc.enable()


def median_interval(samples: list[float]) -> tuple[float, float, float]:
    """Return the median, and the two samples that enclose it with 95% confidence."""
    ordered = sorted(samples)
    ways = itertools.accumulate(math.comb(len(ordered), n) for n in range(len(ordered)))
    outside = max(sum(each / 2 ** len(ordered) < 0.025 for each in ways) - 1, 0)
    return statistics.median(ordered), ordered[outside], ordered[-1 - outside]


def ratios_by_round(first: Iterable[float], second: Iterable[float]) -> list[float]:
    """Divide the samples of two variants that took turns, in each round that has both."""
    return [a / b for a, b in zip(first, second, strict=False) if a > 0 and b > 0]


def _too_noisy(first: list[float], second: list[float]) -> bool:
    """Tell whether the rounds give neither a ratio nor the faster of the two."""
    _, low, high = median_interval(ratios_by_round(first, second) or [1.0])
    return low <= 1 <= high and high > WIDEST * low


def paired_ratios(samples: list[float], baseline: list[float]) -> list[float]:
    """Return the ratios of the quietest third of the rounds. Other processes only ever add time."""
    rounds = sorted(zip(samples, baseline, strict=False), key=math.prod)
    return [mine / theirs for mine, theirs in rounds[: max(len(rounds) // 3, Budget.fewest)]]
