"""The arithmetic of the pictures that the pages draw themselves, so that filters reach each row."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from operator import attrgetter
from types import SimpleNamespace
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
        logs = [math.log2(each.value) for each in ratios if each.value > 0 and not each.noisy]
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


def finding_of(case: dict[str, Any], failures: Iterable[Any]) -> str:
    """Return the name of the finding that a failed case belongs to."""
    same = attrgetter("variant", "dtype", "device")
    own = (each for each in failures if same(each.case) == same(SimpleNamespace(**case)))
    return next((each.name for each in own if case["workload"] in each.finding.workloads), "")


def accuracy_rows(cases: pd.DataFrame) -> Iterator[tuple[Any, Counter[str]]]:
    """Yield for each variant and dtype the case nearest to its bound, and a count of statuses."""
    groups: dict[object, list[Any]] = {}
    for case in cases.itertuples():
        groups.setdefault((case.routine, case.variant, case.device, case.dtype), []).append(case)
    for own in sorted(groups.values(), key=lambda own: own[0].role != "subject"):
        nearest = max(
            own,
            key=lambda c: (
                c.bound_used if c.status in ("ok", "failed") and c.bound_used >= 0 else -1
            ),
        )
        yield nearest, Counter(case.status for case in own)
