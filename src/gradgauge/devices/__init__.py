"""The devices that cases run on. Opening one may start its driver, so no parent process does."""

import sys
from functools import cache

import torch

from gradgauge.devices.base import Accelerator, Device, interprets_triton, kind_of
from gradgauge.devices.cuda import Cuda
from gradgauge.devices.mps import Mps
from gradgauge.devices.npu import Npu
from gradgauge.devices.standin import StandIn

__all__ = ["KINDS", "Device", "is_card", "is_timed", "kind_of", "name_of", "open_device"]

KINDS: dict[str, type[Device]] = {
    "cpu": Device,
    "cuda": Cuda,
    "npu": Npu,
    "npu-standin": StandIn,
    "xpu": Accelerator,
    "mps": Mps,
}


@cache
def open_device(name: str) -> Device:
    """Return the device, ready for use in this process.

    If it cannot be opened, a UsageError gives the cause and the remedy.
    """
    return KINDS[kind_of(name)](name)


def name_of(place: torch.device) -> str:
    """Return gradgauge's name for the device that a tensor is on."""
    if place.type == "npu" and "torch_npu" not in sys.modules:
        return "npu-standin"
    return f"{place.type}:{place.index}" if place.index else place.type


def is_timed(name: str) -> bool:
    """Tell whether a time that is measured on the device means anything."""
    return KINDS[kind_of(name)].timed and not interprets_triton()


def is_card(name: str) -> bool:
    return issubclass(KINDS[kind_of(name)], Accelerator)
