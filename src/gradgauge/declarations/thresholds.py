"""How much worse a subject may get before the gate calls it a regression."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from gradgauge.core.errors import UsageError, unknown

_MEANINGS = {
    "time": (0, 1, "a share between 0 and 1, such as 0.05 for 5%"),
    "memory": (-1e-9, math.inf, "a number of bytes"),
    "error": (1, math.inf, "a factor above 1"),
    "results": (0, 1, "a share between 0 and 1, such as 0.001"),
    "operations": (-1e-9, math.inf, "a share from 0, such as 0.1 for 10%"),
    "host_syncs": (-1e-9, math.inf, "a count from 0"),
}


@dataclass(frozen=True)
class Thresholds:
    time: float = 0.02
    memory: float = 100_000
    error: float = 3.0
    operations: float = 0.1
    host_syncs: float = 0
    results: float | None = None  # Without it, results may change as far as rounding explains.

    def updated(self, table: Any, place: str) -> "Thresholds":
        """With the values of a table from pyproject.toml, which `place` names."""
        if not isinstance(table, Mapping):
            raise UsageError(f"{place} must be a table")
        for key, value in table.items():
            if key not in _MEANINGS:
                raise unknown(f"{place} key", key, (field.name for field in fields(self)))
            low, high, meaning = _MEANINGS[key]
            if type(value) not in (int, float) or not low < value < high:
                raise UsageError(f"{place} {key} must be {meaning}; got {value!r}")
        return replace(self, **table)
