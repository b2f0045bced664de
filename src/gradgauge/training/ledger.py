"""The results of an audit in the making: one case for all calls alike, with the worst of them."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradgauge.cases import Setting
from gradgauge.core.call import Call
from gradgauge.core.errors import UsageError
from gradgauge.declarations.known_failures import KnownFailure
from gradgauge.numerics.checks import WORST, Check
from gradgauge.reproducing.recorded import VARIANT, RecordedCall
from gradgauge.reproducing.saving import case_to_save, move_real_cases, save_case
from gradgauge.reproducing.scripts import kernel_modules, running_scripts
from gradgauge.results import known
from gradgauge.results.records import Result
from gradgauge.training.secrets import without_secrets
from gradgauge.training.sites import Site

Answer = TypeVar("Answer")
# In each step, calls of one operation at one shape are replayed up to this many elements.
_ELEMENTS_FOR_EACH_SHAPE, _ELEMENTS_FOR_EACH_CALL = 1 << 21, 1 << 15
_ELEMENTS_FOR_EACH_STEP = 1 << 24  # A larger call is not replayed in every step.
_SMALL_ENOUGH, _SECONDS_TO_SHRINK = 2048, 20
_MOST_SHAPES, _FAR_OFF = 6, 0.01
_RANKS = {"unchecked": 0, "ok": 1, "failed": 2}


@dataclass
class Entry:
    """One call's result, and where the call was made."""

    result: Result
    site: Site
    cases: Sequence[RecordedCall] = ()  # Each may reproduce a failure. The smallest comes first.


class Ledger:
    def __init__(self, known_failures: Sequence[KnownFailure]) -> None:
        self.step, self.position, self.watching = 1, 0, False
        self.counts = Counter[str]()
        self.fallbacks: dict[str, set[str]] = {}
        self.problems: list[str] = []
        self._known, self._process = known_failures, os.getpid()
        self._spent, self._entries = Counter[Hashable](), dict[Hashable, Entry]()
        self._failing: dict[Hashable, Sequence[RecordedCall]] = {}
        self._scripts: set[str] = set()
        # Dispatch modes, autocast and autograd's hooks belong to a thread, so this one has none.
        self._thread = ThreadPoolExecutor(1, "gradgauge")

    @property
    def active(self) -> bool:
        return self.watching and not self.forked

    @property
    def forked(self) -> bool:
        """A fork, such as a data loader's worker, inherits the audit but takes no part in it."""
        return os.getpid() != self._process

    def aside(self, work: Callable[[], Answer]) -> Answer:
        return self._thread.submit(work).result()

    def close(self) -> None:
        self._thread.shutdown()

    def begin_step(self, step: int) -> None:
        self.step, self.position = step, 0
        self._spent -= Counter(dict.fromkeys(self._spent, _ELEMENTS_FOR_EACH_STEP))

    def wants(self, signature: Hashable, elements: int) -> bool:
        """Whether to replay this call, or to let an earlier one stand for it."""
        wanted = self._spent[signature] < _ELEMENTS_FOR_EACH_SHAPE
        self._spent[signature] += (elements + _ELEMENTS_FOR_EACH_CALL) * wanted
        return wanted

    def evaluate(
        self, case: RecordedCall, site: Site, observed: Mapping[str, Tensor] | None = None
    ) -> Entry:
        result = self.aside(lambda: case.evaluated("cpu", observed))
        grade = next((check.msprobe_grade for check in result.checks if check.msprobe_grade), "")
        if result.status == "error":
            self.problems.append(f"{case.routine} could not be checked: {result.reason}")
            result.judge([Check.unchecked("value", result.reason)])
        if result.status == "failed":
            # The script may have ended by the time that the case is saved.
            self._scripts |= running_scripts()
            case = _without_secrets(case)
        return self._entry(result, case, site, grade, [case])

    def unchecked(self, case: RecordedCall, site: Site, reason: str) -> Entry:
        return self.judged(case, site, Check.unchecked("value", reason))

    def judged(self, case: RecordedCall, site: Site, check: Check) -> Entry:
        """Return an entry whose verdict needs no replay, and which has no case to save."""
        result = Result(Setting("", "", "", "", torch.get_num_threads()), VARIANT, "subject")
        result.judge([check])
        if check.error is not None:
            result.record("error", check.error)
            result.record("bound_used", check.bound_used)
        return self._entry(result, case, site, "", [])

    def _entry(
        self, result: Result, case: RecordedCall, site: Site, grade: str, cases: list[RecordedCall]
    ) -> Entry:
        shapes = _shapes(case.call)
        workload = " ".join(filter(None, (site.phase, site.module, shapes)))
        result.setting = Setting(
            case.routine, workload, case.dtype, case.device, result.setting.threads
        )
        result.location, result.inputs = site.location or None, {"elements": case.elements}
        result.site = site._asdict() | {"shapes": shapes, "msprobe_grade": grade, "calls": 1}
        del result.site["location"]
        result.site |= {"step": self.step, "position": self.position}
        return Entry(result, site, cases)

    def is_known(self, entry: Entry) -> bool:
        known.excuse([entry.result], self._known)
        return bool(entry.result.known)

    def add(self, entry: Entry) -> None:
        result = entry.result
        self.counts["unchecked" if result.status == "unchecked" else "checked"] += 1
        if result.status == "failed" and not self.is_known(entry) and entry.cases:
            earlier = self._failing.get(kind := _kind(result))
            if earlier is None or entry.cases[0].elements < earlier[0].elements:
                target = entry.cases[0].find()
                modules = () if isinstance(target, type) else kernel_modules(target)
                self._failing[kind] = [
                    replace(c, finding=result.reason, modules=modules) for c in entry.cases
                ]
        entry.cases = ()
        key = result.setting, entry.site, result.status == "unchecked" and result.reason
        if (first := self._entries.setdefault(key, entry).result) is not result:
            worse = result if _severity(result) > _severity(first) else first
            assert first.site is not None
            assert worse.site is not None
            worse.site["calls"] = first.site["calls"] + 1
            self._entries[key].result = worse

    def results(self) -> list[Result]:
        """The failures first, and the largest error first. Of equals, the earliest is first."""
        results, names = [], Counter[Setting]()
        for entry in self._entries.values():
            setting = entry.result.setting
            names[setting] += 1
            workload = setting.workload + f" #{names[setting]}" * (names[setting] > 1)
            result = replace(entry.result, setting=replace(setting, workload=workload))
            result.fallbacks = sorted(self.fallbacks.get(setting.routine, ())) or None
            results.append(result)
        wrong = [r for r in results if r.fails_the_run and _FAR_OFF <= _error(r) < WORST]
        kernels = [result for result in wrong if (result.site or {})["msprobe_grade"]]

        def rank(result: Result) -> tuple[bool, bool, float, bool]:
            """A NaN or an overflow may be the doing of an earlier operation that is far off."""
            error, unbounded = _error(result), _error(result) == WORST
            earlier = (_error(r) for r in kernels if unbounded and _moment(r) < _moment(result))
            return (
                not result.fails_the_run,
                not result.checked,
                -max(earlier, default=error),
                unbounded,
            )

        return sorted(results, key=rank)

    def save_failures(self, out: Path) -> list[str]:
        """Save a case for each operation, phase and dtype that fails, and return any problems."""
        move_real_cases(out)
        notes = []
        for kind, cases in self._failing.items():
            case, again = self.aside(
                partial(case_to_save, cases, cases[0].device, _SECONDS_TO_SHRINK, _SMALL_ENOUGH)
            )
            try:
                path = save_case(replace(case, scripts=sorted(self._scripts)), out)
            except UsageError as error:
                notes.append(f"No case of {case.routine} is saved: {error}.")
                continue
            if again.status != "failed":
                notes.append(f"{case.routine} did not fail again on the same inputs, by itself.")
            for result in (entry.result for entry in self._entries.values()):
                if result.status == "failed" and _kind(result) == kind:
                    result.saved_case = str(path)
        return notes


def _without_secrets(case: RecordedCall) -> RecordedCall:
    if case.target.startswith("aten."):  # Its strings are names of modes.
        return case
    return replace(case, call=case.call.replacing(without_secrets(case.call.inputs)))


def _kind(result: Result) -> Hashable:
    setting, check = result.setting, result.decisive_check
    quantity = check and check.quantity.partition("[")[0]
    return setting.routine, (result.site or {})["phase"], setting.dtype, setting.device, quantity


def _error(result: Result) -> float:
    return result.metrics["error"].value if "error" in result.metrics else 0.0


def _moment(result: Result) -> tuple[int, int]:
    site = result.site or {}
    return site["step"], site["position"]


def _severity(result: Result) -> tuple[int, float]:
    return _RANKS[result.status], _error(result)


def _shapes(call: Call) -> str:
    tensors: list[Any] = list(Call(call.args, call.kwargs).tensors().values())
    words = [
        f"{str(x.dtype).removeprefix('torch.')}[{', '.join(map(str, x.shape))}]"
        for x in tensors[:_MOST_SHAPES]
        if not x.is_nested
    ]
    return ", ".join(words) + f" and {len(tensors) - len(words)} more" * (len(tensors) > len(words))
