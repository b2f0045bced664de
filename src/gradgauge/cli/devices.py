"""`gradgauge devices`."""

from typing import Any

from gradgauge import devices
from gradgauge.cli.output import console
from gradgauge.core.errors import UsageError
from gradgauge.execution.worker import describe_device
from gradgauge.results.environment import describe_processor


def list_devices() -> None:
    _show("cpu", describe_processor())
    for kind in list(devices.KINDS)[1:]:
        try:
            description = describe_device(kind)
        except UsageError as error:
            console.print(f"{kind}: not available", style="yellow")
            console.print(f"  {str(error).partition(': ')[2]}", soft_wrap=True)
            continue
        _show(kind, description)
        if description.get("count", 1) > 1:
            console.print(f"  choose from {kind}:0 to {kind}:{description['count'] - 1}")


def _show(name: str, description: dict[str, Any]) -> None:
    console.print(f"{name}: {description['model']}", style="green", soft_wrap=True)
    for key, value in (description.get("versions", {}) | description.get("switches", {})).items():
        console.print(f"  {key}: {'not set' if value is None else value}", soft_wrap=True)
