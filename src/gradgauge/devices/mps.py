"""Apple's GPUs."""

from gradgauge.devices.base import Accelerator


class Mps(Accelerator):
    counts_memory = False  # Its allocator keeps no peak.
    lacks_float64 = True

    def model(self) -> str:
        return "Apple GPU"
