"""The speed at which a device streams memory: the limit for any routine that must move its data."""

import torch

from gradgauge.devices import Device
from gradgauge.metrics.timing import Timer
from gradgauge.subjects.driver import Prepared


def smallest_input(device: Device) -> int:
    """Return the fewest bytes to which the limit applies. Smaller inputs stay in the cache."""
    return max(10_000_000, device.cache_bytes)


def streamed_bytes(device: Device) -> int:
    return 3 * _array_bytes(device)


def stream_timer(device: Device) -> Timer:
    """Return a timer of `a += b`, which reads two large arrays and writes one."""
    a, b = torch.ones(2, _array_bytes(device) // 4, dtype=torch.float32, device=device.place)
    return Timer(Prepared(lambda: a.add_(b)), device)


def _array_bytes(device: Device) -> int:
    return max(128 << 20, 4 * device.cache_bytes)
