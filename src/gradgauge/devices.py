"""The devices that cases run on."""

import torch

from gradgauge.errors import UsageError


def require(name: str) -> None:
    """Raise a UsageError unless the device is here."""
    if name == "cpu":
        return
    try:
        device = torch.device(name)
        backend = torch.get_device_module(device.type)
        count = backend.device_count() if backend.is_available() else 0
    except RuntimeError:
        count, device = 0, torch.device("cpu")
    if device.type == "cpu" or (device.index or 0) >= count:
        raise UsageError(
            f"torch {torch.__version__} finds no device {name!r} here. Check its driver and "
            "torch's build, or use --device cpu."
        )


def synchronize(name: str) -> None:
    if name != "cpu":
        torch.get_device_module(name).synchronize(name)
