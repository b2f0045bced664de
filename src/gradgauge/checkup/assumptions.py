"""What the harness takes for granted of a device: `python -m` this module with the device's name.

It prints a line of JSON for each assumption as soon as it is known, since the next may crash.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from gradgauge.core.errors import Unavailable, describe
from gradgauge.core.tensors import identical
from gradgauge.devices import Device, open_device
from gradgauge.devices.base import Accelerator

_MEGABYTE = 1 << 20


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def _as_a_card(device: Device) -> Accelerator:
    if not isinstance(device, Accelerator):
        raise Unavailable("this device has no events and no count of its memory")
    return device


def copies_keep_their_bits(device: Device) -> None:
    x = torch.randn(33, 65).mT[1:, ::2]
    _require(identical(x.to(device.place), x), "a strided tensor comes back changed")


def infinities_are_kept(device: Device) -> None:
    masked = torch.tensor([0.0, -torch.inf], device=device.place)
    _require(masked.softmax(0).tolist() == [1, 0], "a mask of -inf does not give a weight of 0")
    _require(bool((masked[:1] + 3e38).mul(2).isinf()), "an overflow saturates")


def the_random_state_can_be_restored(device: Device) -> None:
    state = device.random_state()
    first = torch.rand(64, device=device.place)
    _require(not identical(state, device.random_state()), "a draw leaves the state as it was")
    device.set_random_state(state)
    _require(identical(first, torch.rand(64, device=device.place)), "it then draws other numbers")


def deterministic_mode_repeats_its_bits(device: Device) -> None:
    x = torch.randn(512, 4096).to(device.place)
    with device.in_use(deterministic=True):
        first, *others = ([x.sum(), x.cumsum(1), x @ x.T] for _ in range(4))
    _require(
        all(identical(first, each) for each in others), "sums or products differ between calls"
    )


def a_backward_pass_works(device: Device) -> None:
    x = torch.full((4,), 3.0, device=device.place, requires_grad=True)
    with device.in_use(deterministic=False):
        (gradient,) = torch.autograd.grad(x.square().sum(), x)
    _require(gradient.tolist() == [6] * 4, f"the gradient of 3² is {gradient[0]}")


def events_agree_with_the_clock(device: Device) -> None:
    clock, x = _as_a_card(device).cold_clock(), torch.zeros(2048, 2048, device=device.place)

    def work(calls: int) -> Callable[[], object]:
        return lambda: [(x @ x).shape for _ in range(calls)]

    clock(work(1))
    few = min(clock(work(4)) for _ in range(3))
    start = time.perf_counter()
    many = clock(work(32))
    wall = time.perf_counter() - start
    found = f"4 products take {few:.3g} s, and 32 take {many:.3g} s, or {wall:.3g} s by the clock"
    _require(4 * few < many < 1.1 * wall < 10 * many + 0.1, found)


def memory_is_counted_in_requested_bytes(device: Device) -> None:
    kept = []

    def allocate() -> None:
        kept.append(torch.empty(_MEGABYTE + 4, dtype=torch.uint8, device=device.place))
        torch.empty(2 * _MEGABYTE, dtype=torch.uint8, device=device.place)

    found, expected = _as_a_card(device).allocated(allocate), (3 * _MEGABYTE + 4, _MEGABYTE + 4)
    _require(found == expected, f"the peak and the rest are {found} bytes, and not {expected}")


def a_healthy_device_is_taken_for_one(device: Device) -> None:
    _require(not device.fault(), device.fault())


ASSUMPTIONS = (
    deterministic_mode_repeats_its_bits,  # Ascend heeds only a thread's first setting.
    copies_keep_their_bits,
    infinities_are_kept,
    the_random_state_can_be_restored,
    a_backward_pass_works,
    events_agree_with_the_clock,
    memory_is_counted_in_requested_bytes,
    a_healthy_device_is_taken_for_one,
)


def title(assumption: Any) -> str:
    return str(assumption.__name__).replace("_", " ")


def main() -> None:
    device = open_device(sys.argv[1])
    device.activate()
    for assumption in ASSUMPTIONS:
        try:
            assumption(device)
            status, detail = "held", ""
        except Unavailable as error:
            status, detail = "skipped", str(error)
        except Exception as error:
            status, detail = "failed", describe(error).removeprefix("AssertionError: ")
        print("\n" + json.dumps([title(assumption), status, detail]), flush=True)


if __name__ == "__main__":
    main()
