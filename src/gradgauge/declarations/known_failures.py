"""The failures that a project has listed under `[[tool.gradgauge.known_failures]]`."""

from dataclasses import dataclass, fields
from typing import Any

from gradgauge.core.errors import UsageError, unknown

TABLE = "[[tool.gradgauge.known_failures]]"
# In place of a check's name, for a case that raised, crashed or could not be run.
EXCEPTION = "exception"


@dataclass(frozen=True)
class KnownFailure:
    """All but the reason are lists of names or patterns. An empty one fits everything."""

    reason: str
    routine: tuple[str, ...]
    check: tuple[str, ...] = ()
    workload: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()
    variant: tuple[str, ...] = ()

    def __str__(self) -> str:
        chosen = (names for names in vars(self).values() if isinstance(names, tuple) and names)
        return ", ".join(" or ".join(names) for names in chosen)


def read_known_failures(entries: Any) -> tuple[KnownFailure, ...]:
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise UsageError(f"write each known failure under a heading {TABLE}, in double brackets")
    return tuple(map(_read, entries))


def _read(entry: dict[str, Any]) -> KnownFailure:
    keys, reason = [key.name for key in fields(KnownFailure)], entry.get("reason")
    names = {k: v if isinstance(v, list) else [v] for k, v in entry.items() if k != "reason"}
    for key, values in names.items():
        if key not in keys:
            raise unknown(f"{TABLE} key", key, keys)
        if not (values and all(isinstance(value, str) and value.strip() for value in values)):
            raise UsageError(
                f"{TABLE}: {key} must be a name or a list of names; got {entry[key]!r}"
            )
    if "routine" not in names or not (isinstance(reason, str) and reason.strip()):
        raise UsageError(f"each {TABLE} needs a routine and a reason; got {entry}")
    return KnownFailure(reason, **{k: tuple(map(str.strip, v)) for k, v in names.items()})
