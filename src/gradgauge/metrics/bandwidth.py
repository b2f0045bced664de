"""The speed at which a device streams memory: the limit for any routine that must move its data."""

import torch

from gradgauge.devices import Device
from gradgauge.drivers.base import Prepared
from gradgauge.metrics.timing import Timer

_ARRAY_BYTES = 128 << 20
STREAMED_BYTES = 3 * _ARRAY_BYTES
# Fewer bytes stay in the cache, where this limit does not apply.
SMALLEST_INPUT = 10_000_000


def stream_timer(device: Device) -> Timer:
    """`a += b`, which reads two arrays and writes one."""
    a, b = torch.ones(2, _ARRAY_BYTES // 4, dtype=torch.float32, device=device.place)
    return Timer(Prepared(lambda: a.add_(b)), device)
