"""The arithmetic of the pictures that the pages draw themselves, so that filters reach each row."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import to_hex

from gradgauge.core.call import ALL_DTYPES
from gradgauge.metrics import figures
from gradgauge.numerics.checks import WORST
from gradgauge.reports.ratios import Ratio

_RANKS = {"error": 0, "failed": 1, "unchecked": 2, "ok": 3, "unavailable": 4}


class RatioScale:
    """A log axis for ratios, which always holds 1."""

    def __init__(self, ratios: Iterable[Ratio]) -> None:
        logs = [
            math.log2(each.value)
            for each in ratios
            if each.value > 0 and (each.side or not each.noisy)
        ]
        self._low, self._high = math.floor(min([*logs, -1])) - 0.5, math.ceil(max([*logs, 1])) + 0.5

    def place(self, value: float) -> str:
        share = (math.log2(max(value, 1e-30)) - self._low) / (self._high - self._low)
        return f"{min(max(share, 0), 1):.1%}"

    @property
    def ticks(self) -> list[float]:
        step = math.ceil((self._high - self._low) / 6)
        powers = range(math.ceil(self._low), math.floor(self._high) + 1)
        return [2.0**power for power in powers if power % step == 0]


def error_maps(cases: pd.DataFrame) -> Iterator[tuple[Any, list[str], dict[str, dict[str, Any]]]]:
    """Yield for each variant and device a case, its dtypes, and each workload's worst cases."""
    for _, own in cases.groupby(["variant", "device", "machine", "environment"], sort=False):
        rows: dict[str, dict[str, Any]] = {name: {} for name in own.workload}
        ranked = own.assign(rank=own.status.map(_RANKS)).sort_values(
            ["rank", "error", "bound_used"], ascending=[True, False, False]
        )
        for case in ranked.to_dict("records"):
            rows[case["workload"]].setdefault(case["dtype"], case)
        yield (
            next(own.itertuples()),
            [dtype for dtype in ALL_DTYPES if dtype in set(own.dtype)],
            rows,
        )


def shade(share: float) -> str:
    """Return the colour of a case that passes. It is darker the nearer the case is to its bound."""
    nearness = 1 + math.log10(min(max(share, 1e-3), 1)) / 3 if share >= 0 else 0
    return to_hex(colormaps["Blues"](0.05 + 0.4 * nearness))


def share(used: float) -> str:
    """Format the share of its bound that a case takes."""
    if not used < WORST:
        return ""
    return f"{figures.count(used)}x" if used > 1 else "<1%" if used < 0.01 else f"{used:.0%}"


def accuracy_rows(cases: pd.DataFrame) -> Iterator[tuple[Any, Counter[str], float, float]]:
    """Yield for each variant and dtype a case, its statuses, and its largest error and share."""
    groups = cases.groupby(["routine", "variant", "device", "dtype"], sort=False)
    for own in sorted((own for _, own in groups), key=lambda own: own.role.iloc[0] != "subject"):
        checked = own[own.status.isin(["ok", "failed"])]
        counts = Counter[str](own.status.mask(own.known != "", "known"))
        yield next(own.itertuples()), counts, checked.error.max(), checked.bound_used.max()
