"""Running one case of a `BenchmarkRoutine`."""

import time
from collections.abc import Callable

from gradgauge.cases import Setting
from gradgauge.core.call import Call
from gradgauge.core.errors import Unloadable
from gradgauge.declarations.variant import Variant
from gradgauge.devices import open_device
from gradgauge.numerics.checks import Check
from gradgauge.subjects.benchmark.declaring import BenchmarkRoutine, runner
from gradgauge.subjects.benchmark.runner import Benchmark
from gradgauge.subjects.driver import Driver, Prepared


class BenchmarkDriver(Driver[BenchmarkRoutine]):
    """A benchmark has no oracle. It is right if it runs, and if its own assertions hold."""

    compares_bits = False

    def __init__(self, routine: BenchmarkRoutine, setting: Setting, seed: int) -> None:
        self.routine, self.workload, self.seed = routine, routine.workload(setting.workload), seed
        self.call, self.options, self.device = Call(), {}, open_device(setting.device)
        self.device.activate()
        self._benchmark: Benchmark | None = None
        self._work: Prepared | None = None
        self._failure: BaseException | None = None

    def load(self, variant: Variant) -> None:
        entry, suites = self.routine.entry, self.routine.suites
        if reason := entry["broken"].get(suites["version"]):  # Another try may hang.
            raise Unloadable(reason)
        self._benchmark = runner(entry["runner"], suites).load(entry, self.workload.name)
        self.options = {"definition": self._benchmark.definition}
        self.metrics = (*self._benchmark.metrics, "error")

    def around(self, measure: Callable[[], None]) -> None:
        """A failure of the set-up is kept for `prepare` to raise, and a later one for `check`."""
        ours: list[Exception] = []

        def inside(work: Prepared) -> None:
            self._work = work
            try:
                measure()
            except Exception as error:
                ours.append(error)

        try:
            if self._benchmark:
                self._benchmark.run(inside, self.seed, self._clock)
        except (Exception, SystemExit) as error:
            self._failure = error
        if ours:
            raise ours[0]
        if self._work is None:
            measure()
        self._work = None

    def prepare(self, variant: Variant) -> Prepared:
        if (work := self._work) is None:
            assert self._failure is not None
            raise self._failure
        return work

    def _clock(self, run: Callable[[], object]) -> float:
        self.device.synchronize()
        start = time.perf_counter()
        run()
        self.device.synchronize()
        return time.perf_counter() - start

    def consult_oracle(self) -> None:
        pass

    def check(self, variant: Variant) -> list[Check]:
        if self._failure:
            raise self._failure
        assert self._benchmark is not None
        return self._benchmark.check(self.seed)

    def check_thoroughly(self, variant: Variant) -> list[Check]:
        return self.check(variant)
