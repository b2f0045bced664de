"""The interface of a device, with its implementations for the CPU and for an accelerator."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradgauge.core.errors import Unavailable, UsageError, describe, unknown
from gradgauge.devices.oracles import shared
from gradgauge.devices.oracles.formula import Formula

_NAME = re.compile(r"cpu|mps|npu-standin|(cuda|npu|xpu)(:(0|[1-9][0-9]*))?")
_CHOICES = ("cpu", "cuda", "cuda:N", "npu", "npu:N", "npu-standin", "xpu", "xpu:N", "mps")
# In a worker: the card that a name without an index stands for.
CARD_VARIABLE = "GRADGAUGE_CARD"
_USUAL_CACHE_BYTES = 192 << 20  # Where a card does not tell. It is an Ascend A2's.
_FEWEST_BYTES_TO_EVICT = 256 << 20


def kind_of(name: str) -> str:
    """Return a device's name without its index."""
    if not _NAME.fullmatch(name):
        raise unknown("device", name, _CHOICES)
    return name.partition(":")[0]


def interprets_triton() -> bool:
    """Tell whether Triton's kernels run in NumPy, at a speed that says nothing of any device."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def absent(name: str, reason: str) -> UsageError:
    return UsageError(f"the device {name!r} is not available: {reason}")


class Device:
    """The CPU, and the base class of every other device."""

    timed: ClassVar[bool] = True
    counts_memory: ClassVar[bool] = True
    oracles: ClassVar[dict[str, list[Formula]]] = shared.TABLE
    finds_fallbacks = False
    cache_bytes = 0  # Of a card's last-level cache.

    def __init__(self, name: str) -> None:
        self.name = name
        # What torch calls it.
        self.place = name

    def description(self) -> dict[str, Any]:
        """Return its `model`, and the `versions` and `switches` that change its results."""
        return {}

    def switches(self) -> dict[str, Any]:
        """Return the settings that change its results, as they are in this process now."""
        return {}

    def reduced_precision(self, kind: str) -> str:
        """Name the format, such as "TF32", to which "matmul" or "conv" may now round float32."""
        settings = getattr(torch.backends.mkldnn, kind, None)
        return "bfloat16" * (getattr(settings, "fp32_precision", "") == "bf16")

    def fault(self) -> str:
        """Say why the device no longer works in this process, or return an empty string."""
        return ""

    def random_state(self) -> list[Tensor]:
        """Return the states of the global generators that a call on this device may draw from."""
        return [torch.get_rng_state()]

    def set_random_state(self, state: list[Tensor]) -> None:
        torch.set_rng_state(state[0])

    @contextmanager
    def in_use(self, *, deterministic: bool) -> Iterator[None]:
        """Set the device up for a group of cases. With `deterministic`, a call repeats its bits."""
        yield

    def require_dtype(self, dtype: torch.dtype) -> None:
        """Raise Unavailable if the device cannot compute in it."""

    def free_bytes(self) -> int:
        import psutil  # A worker in another environment may lack it.

        return psutil.virtual_memory().available

    def synchronize(self) -> None:
        """Wait until the device is idle."""

    def activate(self) -> None:
        """Make it the one that tensors without an index go to."""

    def seed(self, seed: int) -> None:
        """Seed the global generators. `torch.manual_seed` takes a millisecond for absent cards."""
        (torch.default_generator.manual_seed if self.name == "cpu" else torch.manual_seed)(seed)

    @contextmanager
    def watching_fallbacks(self) -> Iterator[set[str]]:
        """Collect the names of the block's operations that ran, or would run, on the CPU."""
        yield set()

    def run_operation(self, operation: Any, run: Callable[[], Any]) -> Any:
        """Run one operation of a traced call. A device overrides this to watch its operations."""
        return run()


class Accelerator(Device):
    """A card that `torch.accelerator` drives, and whose module is like `torch.cuda`."""

    remedy: ClassVar[str] = "Check its driver, and that torch is built for it."
    lacks_float64: ClassVar[bool] = False
    oracles = shared.OF_CARDS

    def __init__(self, name: str) -> None:
        super().__init__(name)
        kind, _, index = name.partition(":")
        self.backend: Any = getattr(torch, kind)
        if not self.backend.is_available():
            raise absent(name, f"torch {torch.__version__} finds no card. {self.remedy}")
        self.index = int(index or os.environ.get(CARD_VARIABLE) or 0)
        self.place = f"{kind}:{self.index}"
        if self.index >= (count := self.backend.device_count()):
            raise absent(name, f"the devices here are numbered 0 to {count - 1}.")

    def description(self) -> dict[str, Any]:
        count, versions, switches = self.backend.device_count(), self.versions(), self.switches()
        return {"model": self.model(), "count": count, "versions": versions, "switches": switches}

    def reduced_precision(self, kind: str) -> str:
        return ""

    def model(self) -> str:
        return str(self.backend.get_device_name(self.index))

    def versions(self) -> dict[str, Any]:
        return {}

    def require_dtype(self, dtype: torch.dtype) -> None:
        if dtype == torch.float64 and self.lacks_float64:
            raise Unavailable(f"{self.model()} does not compute in float64")
        has_bfloat16 = getattr(self.backend, "is_bf16_supported", lambda: True)
        if dtype == torch.bfloat16 and not has_bfloat16():
            raise Unavailable(f"{self.model()} has no bfloat16")

    def free_bytes(self) -> int:
        return int(self.backend.mem_get_info(self.index)[0])

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.index)

    def activate(self) -> None:
        torch.accelerator.set_device_index(self.index)

    def fault(self) -> str:
        try:
            self.synchronize()
            total = float(torch.ones(2, device=self.place).sum())
        except Exception as error:
            return describe(error)
        return "" if total == 2 else f"1 + 1 gives {total}"

    def random_state(self) -> list[Tensor]:
        return [*super().random_state(), self.backend.get_rng_state(self.place)]

    def set_random_state(self, state: list[Tensor]) -> None:
        super().set_random_state(state)
        self.backend.set_rng_state(state[1], self.place)

    @contextmanager
    def in_use(self, *, deterministic: bool) -> Iterator[None]:
        # Ascend heeds only a thread's first setting, so timing sets nothing at all.
        if not deterministic or torch.are_deterministic_algorithms_enabled():
            yield
            return
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(False)

    @cached_property
    def cache_bytes(self) -> int:  # type: ignore[override]
        describe_card = getattr(self.backend, "get_device_properties", lambda index: None)
        return int(getattr(describe_card(self.index), "L2_cache_size", 0) or _USUAL_CACHE_BYTES)

    def cold_clock(self) -> Callable[[Callable[[], object]], float]:
        """Return a function that times a run by two device events, after emptying the cache."""
        size = max(2 * self.cache_bytes, _FEWEST_BYTES_TO_EVICT)
        evictor = torch.empty(size // 4, dtype=torch.int32, device=self.place)

        def seconds(run: Callable[[], object]) -> float:
            start, end = (self.backend.Event(enable_timing=True) for _ in range(2))
            evictor.zero_()  # While the card does this, the host gets ahead with the run.
            start.record()
            run()
            end.record()
            self.synchronize()
            return float(start.elapsed_time(end)) / 1e3

        return seconds

    def allocated(self, run: Callable[[], object]) -> tuple[int, int]:
        """Return the bytes that a run has added at its peak, and at its end."""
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
