"""Finding the oracles of an operator: the user's own, or those in its device's table."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from gradgauge.core.torch_internals import schema_arguments
from gradgauge.declarations.project import find_project
from gradgauge.devices import KINDS, Device
from gradgauge.devices.oracles.formula import Formula
from gradgauge.subjects.targets import resolved_or_refuse


def formulas_for(operation: Any, device: str) -> list[Formula]:
    """Return them with `compute` taking the arguments as the operator does.

    A card's own operator means the same wherever it runs, so every table is searched for it.
    """
    name = str(operation.overloadpacket)
    if (own := own_oracle(name)) is not None:
        return [Formula(own)]
    if any(each.is_out for each in schema_arguments(operation)):
        return []
    found = KINDS.get(device.partition(":")[0], Device).oracles.get(name)
    if found is None and not (name.startswith("aten.") and "attention" not in name):
        found = next((kind.oracles[name] for kind in KINDS.values() if name in kind.oracles), None)
    return [
        Formula(partial(_by_name, operation, each.compute), each.convention, each.warning)
        for each in found or ()
        if each.applies
    ]


def own_oracle(name: str) -> Any:
    """Return what `[tool.gradgauge.oracles]` names for an operator or an optimizer, or None."""
    target = _configured(Path.cwd()).get(name)
    return target and resolved_or_refuse(target)


@cache
def _configured(folder: Path) -> dict[str, str]:
    return find_project(folder).oracles


def _by_name(operation: Any, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = {each.name: each.default_value for each in schema_arguments(operation)}
    given |= dict(zip(given, args, strict=False)) | kwargs
    return compute(**{"x" if name == "self" else name: value for name, value in given.items()})
