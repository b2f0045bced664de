"""The base class of the drivers. A driver runs and checks variants on one workload's inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch
from torch import Tensor

from gradgauge.cases import Setting, is_named
from gradgauge.core.call import ALL_DTYPES, Call, Inputs, in_dtype, on_host
from gradgauge.core.errors import Unavailable
from gradgauge.core.tensors import all_finite, identical
from gradgauge.declarations.routine import Routine
from gradgauge.declarations.variant import Variant
from gradgauge.devices import open_device
from gradgauge.numerics.bounds import relative_to_baseline
from gradgauge.numerics.checks import Check

RoutineT = TypeVar("RoutineT", bound=Routine, covariant=True)
Clock = Callable[[Callable[[], object]], float]  # Gives the seconds that one run takes.
Outputs = dict[str, list[Tensor]]  # By quantity, on the CPU.
CALL_METRICS = ("first_call_time", "peak_memory", "operations", "host_syncs")
SKIPPED = "it was skipped on request"


@dataclass(frozen=True)
class Prepared:
    """A variant with its own copy of the inputs. One unit of its work takes no arguments."""

    run: Callable[[], object]
    # Called outside the clock between batches of runs, to keep the numbers in a normal range.
    refresh: Callable[[], None] = lambda: None
    # Whether every run needs a refresh of its own, and must therefore be timed by itself.
    single_use: bool = False
    # The object whose tensors stay between runs, and those among them that are not its own.
    state: Callable[[], tuple[object, object]] | None = None
    # After how many runs its work repeats.
    period: Callable[[], int] = lambda: 1
    # For each of the coming runs, whether it does work that none before it does.
    novel: Callable[[], list[bool]] = lambda: [True]
    # Makes the first run in a way of its own, and gives its seconds.
    first: Callable[[], float] | None = None
    # Is told the shortest time at the end. It may give samples that are truer than the timer's.
    conclude: Callable[[float], list[float] | None] = lambda seconds: None
    # Makes one run and gives the figure that the run takes of itself. It replaces the clock.
    reading: Callable[[], float] | None = None
    unit: str = ""  # Of that figure.


class Driver(ABC, Generic[RoutineT]):
    compares_bits = True  # Whether its checks need the device's deterministic mode.
    state_per_weight: float | None = None  # In bytes, after an optimizer's last `outputs`.
    metrics: Sequence[str] = ()  # If the subject itself decides what is measured.

    def __init__(self, routine: RoutineT, setting: Setting, seed: int) -> None:
        self.routine, self.workload, self.seed = routine, routine.workload(setting.workload), seed
        self.options = self.workload.options
        self.dtype, self.device = ALL_DTYPES[setting.dtype], open_device(setting.device)
        self.device.activate()
        self.device.require_dtype(self.dtype)
        self._baseline: list[Check] | None = None
        made = self.workload.make(torch.Generator().manual_seed(seed))
        self.keeps_dtypes = isinstance(made, Call)
        self.call = self._in_the_tested_dtype(made)

    def _in_the_tested_dtype(self, made: Inputs | Call) -> Call:
        if isinstance(made, Call):
            return in_dtype(made, self.dtype)
        return Call(kwargs=on_host(dict(made))).to("cpu", self.dtype)

    def load(self, variant: Variant) -> None:
        """Import the variant's code."""
        variant.load()

    def around(self, measure: Callable[[], None]) -> None:
        """Call `measure` once, inside whatever the variants need around their work."""
        measure()

    def prepare(self, variant: Variant) -> Prepared:
        """Return the variant's unit of work, for timing it and measuring its memory."""
        raise Unavailable("this kind of routine is only checked for accuracy")

    def prepare_checked(self, variant: Variant, clock: Clock) -> Prepared:
        """Like `prepare`, when `check` will follow.

        That may then judge the calls that were timed.
        """
        return self.prepare(variant)

    def passes(self, variant: Variant) -> dict[str, Prepared]:
        """Return the parts of a variant's work that can be timed alone, by their metrics' names."""
        return {}

    @abstractmethod
    def consult_oracle(self) -> None:
        """Work out the right answer, once for all variants."""

    @abstractmethod
    def check(self, variant: Variant) -> list[Check]:
        """Run the variant afresh and compare it with the oracle."""

    @abstractmethod
    def check_thoroughly(self, variant: Variant) -> list[Check]:
        """Run `check`, and every further check that applies to the variant on these inputs."""

    def outputs(self, variant: Variant, *, exact: bool = False, chance: int = 0) -> Outputs:
        """All that the variant computes, for comparing it with another version of itself.

        With `exact` it runs in float64 on the CPU. Another `chance` gives other random draws.
        """
        raise Unavailable("this kind of routine is only checked for accuracy")

    def checks(self, variant: Variant, *, thorough: bool) -> list[Check]:
        """Return all the checks of a variant. Those that the user skips are listed as unchecked."""
        if self.skips(self.workload.name, whole=True):
            return [Check.unchecked("all", SKIPPED)]
        checks = self.verdicts(variant, thorough=thorough)
        if not any(self.skips(check.quantity) for check in checks):
            return checks
        kept = [check for check in checks if not self.skips(check.quantity)]
        rest = any(check.error is not None and not check.optional for check in kept)
        skipped = (Check.unchecked(c.quantity, SKIPPED) for c in checks if self.skips(c.quantity))
        return kept + [replace(check, optional=rest) for check in skipped]

    def skips(self, name: str, *, whole: bool = False) -> bool:
        return any(is_named(name, pattern, whole=whole) for pattern in self.routine.skip)

    def verdicts(self, variant: Variant, *, thorough: bool) -> list[Check]:
        """Return the variant's checks, with room for the error of the one in `bound_from`."""
        check = self.check_thoroughly if thorough else self.check
        if (name := self.routine.bound_from) is None:
            return check(variant)
        if self._baseline is None:
            self._baseline = []
            with suppress(Exception):  # It then widens nothing, and has its own row to say why.
                self._baseline = check(self.routine.variant(name))
        baseline, other = {each.quantity: each for each in self._baseline}, variant.name != name
        return [
            relative_to_baseline(each, baseline[each.quantity], name, excuse=other)
            if each.quantity in baseline
            else each
            for each in (check(variant) if other or not baseline else self._baseline)
        ]

    def is_own_oracle(self, variant: Variant) -> bool:
        """Tell whether the inputs are finite and the oracle is the variant's own code.

        A NaN in its result is then a failure, even if the oracle has the same.
        """
        same = self.routine.oracle_is_subject or variant.target is self.routine.oracle
        return same and all_finite(self.call.tensors())

    def may_lie_outside_the_domain(self, variant: Variant) -> bool:
        """Tell whether the inputs were generated, so that the oracle may rightly refuse them."""
        return self.workload.generated

    def exercise(self, variant: Variant) -> None:
        """Run the variant on the whole workload, and compare nothing."""
        self.prepare(variant).run()

    def oracle_call(self) -> Call:
        return self.call.to("cpu", torch.float64)

    def check_inputs_kept(self, used: Call) -> Check:
        given = self.call.inputs
        changed = [name for name, now in used.inputs.items() if not identical(now, given[name])]
        return Check.that("inputs", not changed, f"{' and '.join(changed)} was overwritten")
