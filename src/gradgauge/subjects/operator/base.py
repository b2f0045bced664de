"""What the drivers of recorded calls share."""

from typing import TypeVar

from gradgauge.core.call import Call, Inputs
from gradgauge.declarations.variant import Variant
from gradgauge.numerics.checks import Check
from gradgauge.subjects.driver import Driver
from gradgauge.subjects.operator.declaring import RecordedRoutine

RecordedT = TypeVar("RecordedT", bound=RecordedRoutine, covariant=True)


class RecordedDriver(Driver[RecordedT]):
    compares_bits = False  # The call must run as it did in training.

    def _in_the_tested_dtype(self, made: Inputs | Call) -> Call:
        assert isinstance(made, Call)
        self.target = self.routine.oracle()
        return made

    def check_thoroughly(self, variant: Variant) -> list[Check]:
        return self.check(variant)
