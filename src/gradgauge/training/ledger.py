"""The results of a running audit. Calls that are alike share a result, which is the worst one."""

from collections import Counter, defaultdict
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
from gradgauge.metrics.definitions import relative_error
from gradgauge.numerics.checks import WORST, Check
from gradgauge.reproducing.recorded import VARIANT, RecordedCall
from gradgauge.reproducing.saving import case_to_save, move_real_cases, save_case
from gradgauge.reproducing.scripts import kernel_modules, running_scripts
from gradgauge.results import known
from gradgauge.results.records import Result
from gradgauge.subjects.operator.finiteness import FAULTS
from gradgauge.subjects.operator.operation import INHERITED, SAME_KERNEL
from gradgauge.training.sampling import Sampler
from gradgauge.training.secrets import without_secrets
from gradgauge.training.sites import Site
from gradgauge.training.watcher import Watch

Answer = TypeVar("Answer")
_SMALL_ENOUGH, _SECONDS_TO_SHRINK = 2048, 20
_MOST_SHAPES, _FAR_OFF = 6, 0.01
_RANKS = {"unchecked": 0, "ok": 1, "failed": 2}


@dataclass(eq=False)
class Entry:
    """What was found about one call. It becomes a result when it is added to the ledger.

    A NaN or an overflow is kept apart as its `fault`, since only the rest of the step tells whether
    that is a failure.
    """

    setting: Setting
    site: Site
    facts: dict[str, Any]  # The result's `site`.
    elements: int
    checks: Sequence[Check]
    fault: Check | None = None
    cases: Sequence[RecordedCall] = ()  # Each may reproduce a failure. The smallest comes first.

    def result(self, *more: Check) -> Result:
        """Return the result with these checks before its own."""
        result = Result(self.setting, VARIANT, "subject", location=self.site.location or None)
        result.inputs, result.site = {"elements": self.elements}, dict(self.facts)
        result.judge([*more, *self.checks])
        if (error := relative_error(result.checks)) is not None:
            result.record("error", error)
        if error is not None or result.status == "failed":
            result.record("bound_used", max(check.bound_used for check in result.checks))
        return result


class Ledger(Watch):
    def __init__(self, known_failures: Sequence[KnownFailure], steps: int) -> None:
        super().__init__()
        self.position, self.counts = 0, Counter[str]()
        self.fallbacks: dict[str, set[str]] = {}
        self._known = known_failures
        self._sampler, self._worst = Sampler(steps), dict[Hashable, Result]()
        self.wants = self._sampler.wants
        # For each operation and shape: its FLOPs, and whether any call of it is accounted for.
        self._flops, self._covered = defaultdict[Hashable, float](float), set[Hashable]()
        self._failing: dict[Hashable, Sequence[RecordedCall]] = {}
        self._scripts: set[str] = set()
        # Dispatch modes, autocast and autograd's hooks belong to a thread, so this one has none.
        self._thread = ThreadPoolExecutor(1, "gradgauge")

    def aside(self, work: Callable[[], Answer]) -> Answer:
        return self._thread.submit(work).result()

    def close(self) -> None:
        self._thread.shutdown()

    def begin_step(self, step: int) -> None:
        if self.watching and step > self.step:
            self._sampler.next_step()
        self.step, self.position = step, 0

    def count_flops(self, signature: Hashable, flops: float, entry: Entry | None) -> None:
        """Count a product. One that is unchecked counts as covered only if it is known."""
        self._flops[signature] += flops
        if entry and signature not in self._covered:
            unchecked = entry.checks[0].skipped if entry.checks else None
            if unchecked in (None, INHERITED, SAME_KERNEL) or self._is_accepted(entry):
                self._covered.add(signature)

    def coverage(self) -> dict[str, float]:
        checked = sum(flops for each, flops in self._flops.items() if each in self._covered)
        return {"flops": sum(self._flops.values()), "checked_flops": checked}

    def add_fused(self, entry: Entry) -> None:
        """Add work that nothing else would find a fault in, so that unchecked it is no pass."""
        why = entry.checks[0].skipped
        if why and why != INHERITED and entry.result().status == "unchecked":
            self.doubt_unless_known(entry, f"{entry.setting.routine} at {entry.site.line}", why)
        self.add(entry)

    def doubt_unless_known(self, entry: Entry, what: str, why: str) -> None:
        if not self._is_accepted(entry):
            name = entry.setting.routine
            self.doubt(
                f"{what} could not be checked, since {why}. To accept that, give --known {name}"
            )

    def _is_accepted(self, entry: Entry) -> bool:
        return self.is_known(entry.result(Check.that("derivative", False, "unchecked")))

    def evaluate(
        self, case: RecordedCall, site: Site, observed: Mapping[str, Tensor] | None = None
    ) -> Entry:
        """Replay the call, and judge the `observed` results or else its derivative."""
        result = self.aside(lambda: case.evaluated("cpu", observed))
        if result.status == "error":
            self.problems.append(f"{case.routine} could not be checked: {result.reason}")
        entry = self.entry(case, site, *result.checks or [Check.unchecked("value", result.reason)])
        if result.status == "failed" and case.kind != "fused":
            # The script may have ended by the time that the case is saved.
            self._scripts |= running_scripts()
            entry.cases = [_without_secrets(case)]
        return entry

    def unchecked(self, case: RecordedCall, site: Site, reason: str) -> Entry:
        return self.entry(case, site, Check.unchecked("value", reason))

    def entry(self, case: RecordedCall, site: Site, *checks: Check) -> Entry:
        shapes = _shapes(case.call)
        workload = " ".join(filter(None, (site.phase, site.module, shapes)))
        setting = Setting(case.routine, workload, case.dtype, case.device, torch.get_num_threads())
        grade = next((check.msprobe_grade for check in checks if check.msprobe_grade), "")
        facts = {key: value for key, value in site._asdict().items() if key != "location"}
        facts |= {"shapes": shapes, "msprobe_grade": grade, "calls": 1}
        facts |= {"step": self.step, "position": self.position}
        fault = checks[0] if checks[0].quantity in FAULTS else None
        return Entry(setting, site, facts, case.elements, checks[bool(fault) :], fault)

    def is_known(self, result: Result) -> bool:
        known.excuse([result], self._known)
        return bool(result.known)

    def add(self, entry: Entry, *more: Check) -> None:
        """Make the entry's result. `more` has its fault, or the warning that takes its place."""
        result, cases, entry.cases = entry.result(*more), entry.cases, ()
        self.counts["unchecked" if result.status == "unchecked" else "checked"] += 1
        if result.status == "failed" and not self.is_known(result) and cases:
            earlier = self._failing.get(kind := _kind(result))
            if earlier is None or cases[0].elements < earlier[0].elements:
                target = cases[0].find()
                modules = () if isinstance(target, type) else kernel_modules(target)
                self._failing[kind] = [
                    replace(case, finding=result.reason, modules=modules) for case in cases
                ]
        key = result.setting, entry.site, result.status == "unchecked" and result.reason
        if (first := self._worst.setdefault(key, result)) is not result:
            worse = self._worst[key] = max(first, result, key=_severity)
            _facts(worse)["calls"] = _facts(first)["calls"] + 1

    def results(self) -> list[Result]:
        """Return the failures first, by falling error. Among equals the earliest comes first."""
        results, names = [], Counter[Setting]()
        for worst in self._worst.values():
            setting = worst.setting
            names[setting] += 1
            workload = setting.workload + f" #{names[setting]}" * (names[setting] > 1)
            result = replace(worst, setting=replace(setting, workload=workload))
            result.fallbacks = sorted(self.fallbacks.get(setting.routine, ())) or None
            results.append(result)
        wrong = [r for r in results if r.fails_the_run and _FAR_OFF <= _error(r) < WORST]
        kernels = [result for result in wrong if _facts(result)["msprobe_grade"]]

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
            for result in self._worst.values():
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
    return setting.routine, _facts(result)["phase"], setting.dtype, setting.device, quantity


def _facts(result: Result) -> dict[str, Any]:
    assert result.site is not None
    return result.site


def _error(result: Result) -> float:
    return result.metrics["error"].value if "error" in result.metrics else 0.0


def _moment(result: Result) -> tuple[int, int]:
    return _facts(result)["step"], _facts(result)["position"]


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
