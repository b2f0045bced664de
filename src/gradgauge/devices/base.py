"""What the harness asks of a device, as the CPU answers it and as an accelerator does."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch

from gradgauge.errors import UsageError, unknown

_NAME = re.compile(r"cpu|npu-standin|(cuda|npu)(:(0|[1-9][0-9]*))?")


def kind_of(name: str) -> str:
    """The name without its index."""
    if not _NAME.fullmatch(name):
        raise unknown("device", name, ("cpu", "cuda", "cuda:N", "npu", "npu:N", "npu-standin"))
    return name.partition(":")[0]


def absent(name: str, reason: str) -> UsageError:
    return UsageError(f"the device {name!r} is not available: {reason}")


class Device:
    """The CPU."""

    timed: ClassVar[bool] = True
    finds_fallbacks = False

    def __init__(self, name: str) -> None:
        self.name = name
        # What torch calls it.
        self.place = name

    def description(self) -> dict[str, Any]:
        """Its `model`, and the `versions` and `switches` that change its results."""
        return {}

    def require_dtype(self, dtype: torch.dtype) -> None:
        """Raise Unavailable if the device cannot compute in it."""

    def synchronize(self) -> None:
        """Wait until the device is idle."""

    def activate(self) -> None:
        """Make it the one that tensors without an index go to."""

    def seed(self, seed: int) -> None:
        """Seed the global generators. `torch.manual_seed` takes a millisecond for absent cards."""
        (torch.default_generator.manual_seed if self.name == "cpu" else torch.manual_seed)(seed)

    @contextmanager
    def watching_fallbacks(self) -> Iterator[set[str]]:
        """By its end, the set holds the operations in it that ran, or would run, on the CPU."""
        yield set()

    def run_operation(self, operation: Any, run: Callable[[], Any]) -> Any:
        """Each operation of a traced call passes through here."""
        return run()


class Accelerator(Device):
    """A device with a module like `torch.cuda`."""

    def __init__(self, name: str, backend: Any) -> None:
        super().__init__(name)
        self.backend, self.index = backend, int(name.partition(":")[2] or 0)
        self.place = f"{kind_of(name)}:{self.index}"
        if self.index >= (count := backend.device_count()):
            raise absent(name, f"the devices here are numbered 0 to {count - 1}.")

    def synchronize(self) -> None:
        self.backend.synchronize(self.index)

    def activate(self) -> None:
        self.backend.set_device(self.index)

    def allocated(self, run: Callable[[], object]) -> tuple[int, int]:
        """The bytes that a run has added at its peak, and at its end."""
        self.synchronize()
        self.backend.reset_peak_memory_stats(self.index)
        before = self._bytes("current")
        run()
        self.synchronize()
        return self._bytes("peak") - before, self._bytes("current") - before

    def _bytes(self, moment: str) -> int:
        # As requested, so that the allocator's padding does not tell devices apart.
        statistics = self.backend.memory_stats(self.index)
        padded = statistics[f"allocated_bytes.all.{moment}"]
        return int(statistics.get(f"requested_bytes.all.{moment}", padded))
