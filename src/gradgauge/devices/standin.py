"""A stand-in with an Ascend card's restrictions. Its speed and arithmetic are no card's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradgauge.core.errors import Unavailable, describe
from gradgauge.core.torch_internals import custom_backend_name
from gradgauge.devices import standin_backend
from gradgauge.devices.base import Device, absent
from gradgauge.devices.kernel_table import installed_table
from gradgauge.devices.oracles import npu


class StandIn(Device):
    timed = counts_memory = False
    oracles = npu.OF_THE_OPERATORS

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.place = standin_backend.PLACE
        if custom_backend_name() != "privateuseone":
            raise absent(name, "this process has another back end in the slot that it needs.")
        try:
            standin_backend.install()
            (torch.ones(1, device=self.place) + 1).cpu()
        except Exception as error:
            raise absent(
                name,
                f"it rests on private interfaces that torch {torch.__version__} lacks "
                f"({describe(error)}). It needs torch 2.10 or newer, and is tested with 2.13.",
            ) from None
        self._table = installed_table()
        self.finds_fallbacks = self._table is not None
        self._found: set[str] = set()

    def description(self) -> dict[str, Any]:
        table = (
            f"from torch-npu {self._table.version}" if self._table else "none: torch-npu is absent"
        )
        return {"model": "stand-in on the CPU; no card", "versions": {"kernel table": table}}

    def require_dtype(self, dtype: torch.dtype) -> None:
        if dtype == torch.float64:
            raise Unavailable("the stand-in refuses float64, which Ascend cards lack")

    @contextmanager
    def in_use(self, *, deterministic: bool) -> Iterator[None]:
        # Autograd makes its threads at the first backward pass, for the devices that exist then.
        with torch.autograd.set_multithreading_enabled(False):
            yield

    @contextmanager
    def watching_fallbacks(self) -> Iterator[set[str]]:
        self._found = set()
        yield self._found

    def run_operation(self, operation: Any, run: Callable[[], Any]) -> Any:
        with standin_backend.recording() as reached:
            result = run()
        if self._table is not None and reached:
            self._found |= self._table.lacks(operation.name().removeprefix("aten::"), reached)
        return result
