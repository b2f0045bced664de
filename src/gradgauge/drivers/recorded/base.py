"""What the drivers of recorded calls share."""

from typing import TypeVar

from gradgauge.accuracy.checks import Check
from gradgauge.declarations.recorded import RecordedRoutine
from gradgauge.declarations.variant import Variant
from gradgauge.drivers.base import Driver
from gradgauge.inputs.call import Call, Inputs

RecordedT = TypeVar("RecordedT", bound=RecordedRoutine, covariant=True)


class RecordedDriver(Driver[RecordedT]):
    compares_bits = False  # The call must run as it did in training.

    def _in_the_tested_dtype(self, made: Inputs | Call) -> Call:
        assert isinstance(made, Call)
        self.target = self.routine.oracle()
        return made

    def check_thoroughly(self, variant: Variant) -> list[Check]:
        return self.check(variant)
