"""`gradgauge devices` describes each kind of device, or checks one from end to end."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer

from gradgauge import devices
from gradgauge.checkup import parts
from gradgauge.cli.output import show, warn
from gradgauge.core.errors import UsageError
from gradgauge.core.files import decoding, read_json, write_atomically
from gradgauge.core.processes import Janitor
from gradgauge.core.torch_internals import map_leaves
from gradgauge.execution.worker import describe_device
from gradgauge.results.environment import describe_machine, describe_processor

_STYLES = {"held": "green", "skipped": "", "unfinished": "yellow", "failed": "bold red"}
_MOST_SHOWN = 5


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


def check_device(name: str, out: Path) -> None:
    if devices.kind_of(name := name.strip().lower()) == "cpu":
        raise UsageError("--check takes a card, such as npu or cuda. `verify` checks the CPU.")
    if out.exists():
        try:
            with decoding(out, read_json(out), parts.FORMAT, parts.FORMAT_VERSION):
                pass
        except UsageError as error:
            raise UsageError(f"will not replace {out}: {error}. Choose another --out.") from None
    machine = describe_machine({name: describe_device(name)})
    document = {"format": parts.FORMAT, "format_version": parts.FORMAT_VERSION, "device": name}
    document["environment"] = {key: x for key, x in machine.items() if key != "machine"}
    outcomes = []
    with Janitor() as janitor:
        for outcome in parts.Checkup(name, janitor).outcomes(lambda part: warn(f"[check] {part}")):
            outcomes.append(outcome)
            whole = document | {"parts": list(map(asdict, outcomes))}
            whole = map_leaves(lambda x: parts.anonymous(x) if isinstance(x, str) else x, whole)
            write_atomically(out, json.dumps(whole, indent=1, ensure_ascii=False) + "\n")
    for outcome in sorted(outcomes, key=lambda each: list(_STYLES).index(each.status)):
        line = f"{outcome.status:>10}  {outcome.name}" + f": {outcome.detail}" * bool(
            outcome.detail
        )
        show(line, style=_STYLES[outcome.status])
        for finding in outcome.findings[:_MOST_SHOWN]:
            show(f"{'':>12}{finding}")
    show(f"Attach {out} to an issue. It holds no host name and no path.")
    statuses = {outcome.status for outcome in outcomes}
    raise typer.Exit(1 if "failed" in statuses else 2 * ("unfinished" in statuses))


def _describe(name: str, description: dict[str, Any]) -> None:
    show(f"{name}: {description['model']}", style="green")
    for key, value in (description.get("versions", {}) | description.get("switches", {})).items():
        show(f"  {key}: {'not set' if value is None else value}")
