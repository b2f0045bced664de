"""What an audit and a recording both need to know of an operation that passes by."""

import re
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.errors import UsageError
from gradgauge.devices import Device, name_of, open_device
from gradgauge.numerics.products import kind_of_product

ALLOCATES = re.compile(r"aten\.(new_)?empty")
LOSS = re.compile(r"aten\.(?!_ctc).*(_loss|cross_entropy)")  # CTC's infinity may yet be zeroed.
_COMPUTES_NOTHING = re.compile(
    r"profiler\.|prim\.|aten\.(_unsafe_view|unsafe_split|_efficientzerotensor|record_stream|"
    r"_local_scalar_dense|_assert|_linalg_check_errors|is_|sym_|equal|_pin_memory|set_|resize_)"
)


class Devices(dict[str, Device | None]):
    """The devices that operations have run on. A kind that is unknown here has None."""

    def at(self, place: torch.device) -> Device | None:
        if (name := name_of(place)) not in self:
            self[name] = None
            with suppress(UsageError):
                self[name] = open_device(name)
        return self[name]

    def reduced_precision(self, func: Any, place: torch.device) -> str:
        """Name the format, such as "TF32", to which this operation may round float32 inputs."""
        device, kind = self.at(place), kind_of_product(func)
        return device.reduced_precision(kind) if device and kind else ""

    def descriptions(self) -> dict[str, Any]:
        described = {name: each.description() for name, each in self.items() if each}
        return {name: found for name, found in described.items() if found}


def has_no_values(x: Tensor) -> bool:
    return x.is_meta or hasattr(x, "fake_mode")


def wraps_tensors(types: Any) -> bool:
    """Tell whether a call has a subclass such as DTensor, whose plain parts are dispatched next."""
    return any(hasattr(each, "__tensor_flatten__") for each in types)


@cache
def is_passive(func: Any) -> bool:
    return bool(
        func.is_view
        or torch.Tag.inplace_view in func.tags
        or ALLOCATES.match(str(func))
        or _COMPUTES_NOTHING.match(str(func))
    )
