"""`gradgauge devices` describes each kind of device, or says why it is missing."""

from typing import Any

from gradgauge import devices
from gradgauge.cli.output import show
from gradgauge.core.errors import UsageError
from gradgauge.execution.worker import describe_device
from gradgauge.results.environment import describe_processor


def list_devices() -> None:
    _describe("cpu", describe_processor())
    for kind in list(devices.KINDS)[1:]:
        try:
            description = describe_device(kind)
        except UsageError as error:
            show(f"{kind}: not available", style="yellow")
            show(f"  {str(error).partition(': ')[2]}")
            continue
        _describe(kind, description)
        if description.get("count", 1) > 1:
            show(f"  choose from {kind}:0 to {kind}:{description['count'] - 1}")


def _describe(name: str, description: dict[str, Any]) -> None:
    show(f"{name}: {description['model']}", style="green")
    for key, value in (description.get("versions", {}) | description.get("switches", {})).items():
        show(f"  {key}: {'not set' if value is None else value}")
