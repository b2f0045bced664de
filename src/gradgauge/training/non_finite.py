"""Following NaN and infinity through a step, so that only their first maker is blamed."""

import traceback
from collections.abc import Iterable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from gradgauge.core.call import Call
from gradgauge.core.torch_internals import without_modes
from gradgauge.devices import name_of
from gradgauge.numerics.checks import WORST, Check
from gradgauge.reproducing.recorded import RecordedCall, dtype_of
from gradgauge.results.records import Result
from gradgauge.subjects.operator.finiteness import BROKEN, NAN, NAN_FROM_INFINITY, OVERFLOW
from gradgauge.training.ledger import Entry, Ledger
from gradgauge.training.sites import Site, storages

UNSEEN = "a kernel that the audit cannot see"
_NOT_FINITE = "not finite"
_LATER = "an earlier operation has already made NaN or overflowed"
_HARMLESS = "it does not reach the loss or the gradients"
_SCALED = "GradScaler skips such a step, and lowers its scale"
_MOST_PENDING = 4  # Each holds its inputs.


class NonFinite:
    """It holds back the verdicts that the rest of the step can still change."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._blamed = ledger, False
        self._first: Entry | None = None
        self._scaling: Entry | None = None  # An overflow where GradScaler scales the loss.
        self._pending: list[Entry] = []  # They have made NaN from infinity.
        # Who made the NaN or the infinity in each storage: an entry, or else a description.
        self._makers = WeakKeyDictionary[Any, Entry | str]()

    def maker(self, tensors: Iterable[Tensor]) -> Entry | str | None:
        found = [self._makers[each] for each in storages(tensors) if each in self._makers]
        return max(found, key=lambda maker: isinstance(maker, Entry), default=None)

    def mark(self, tensors: Iterable[Tensor], maker: Entry | str | None) -> None:
        for storage in storages(tensors):
            if maker is None:
                self._makers.pop(storage, None)
            else:
                self._makers[storage] = maker

    def take(self, entry: Entry, inherited: Entry | str | None) -> bool:
        """Whether the entry has made NaN or has overflowed. It is then added in due course."""
        check = entry.result.decisive_check
        if check is None or check.quantity not in (BROKEN, OVERFLOW, NAN, NAN_FROM_INFINITY):
            return False
        if self._ledger.is_known(entry):
            self._ledger.add(entry)
        elif isinstance(inherited, Entry):
            self._ledger.add(_excused(entry, ""))
        elif self._blamed:
            self._ledger.add(entry if check.quantity == BROKEN else _excused(entry, _LATER))
        elif check.quantity == NAN_FROM_INFINITY:
            if inherited:
                remark = f"{check.remark}. The infinity comes from {inherited}"
                entry.result.checks[0] = replace(check, remark=remark)
            entry.cases = entry.cases if len(self._pending) < _MOST_PENDING else ()
            self._pending.append(entry)
        else:
            self._first, self._blamed = entry, True
            if check.quantity == OVERFLOW and _is_in_gradscaler():
                self._scaling = entry
        return True

    def blame(self, what: str, x: Tensor, site: Site, otherwise: str) -> None:
        """Fail a loss, gradient or weight that is not finite, unless its cause has failed already.

        `otherwise` says where the value came in if no watched operation has written it.
        """
        self.reached(maker := self.maker([x]))
        if self._blamed or (isinstance(maker, Entry) and maker.result.known):
            return
        with without_modes():
            values = x.cpu()
            index = tuple((places := (~values.isfinite()).nonzero())[0].tolist())
            detail = f"{what}{list(index) if index else ''} is {values[index].item()}"
        detail += f" ({len(places):,} of {x.numel():,} values)" * (x.numel() > 1)
        if isinstance(maker, Entry):
            maker = f"{maker.result.setting.routine} at {maker.site.location}"
        origin = f"It comes from {maker}" if maker else otherwise
        call = Call({what: x})
        case = RecordedCall(what, "", "operation", name_of(x.device), dtype_of(call), call)
        entry = self._ledger.judged(
            case, site, Check(_NOT_FINITE, WORST, detail, WORST, remark=origin)
        )
        self.mark([x], entry)
        if self._ledger.is_known(entry):
            self._ledger.add(entry)
        else:
            self._first, self._blamed = entry, True

    def reached(self, maker: Entry | str | None) -> None:
        """Its NaN has come to a single number such as the loss, or to a gradient or a weight."""
        if not self._blamed and any(maker is entry for entry in self._pending):
            assert isinstance(maker, Entry)
            self._pending = [entry for entry in self._pending if entry is not maker]
            self._first, self._blamed = maker, True

    def unscaling(self) -> None:
        """GradScaler makes the backward pass overflow on purpose, to find its scale."""
        if (first := self._first) is None:
            return
        fault = first.result.checks[0]
        overflowed = "inf" in fault.detail or fault.quantity == _NOT_FINITE
        if first is self._scaling or (first.site.phase == "backward" and overflowed):
            self._ledger.add(_excused(first, _SCALED))
            self._first, self._blamed = None, False

    def settle(self) -> None:
        if self._first:
            self._ledger.add(self._first)
        for entry in self._pending:
            self._ledger.add(_excused(entry, _LATER if self._blamed else _HARMLESS))
        self._first, self._pending = None, []


def _is_in_gradscaler() -> bool:
    return any(
        f.f_code.co_filename.endswith("grad_scaler.py") for f, _ in traceback.walk_stack(None)
    )


def _excused(entry: Entry, why: str) -> Entry:
    """Its finite elements are still judged. With a reason, the rest becomes a warning."""
    result: Result = entry.result
    fault, *others = result.checks
    warning = replace(Check(fault.quantity, 0.0), remark=f"{fault.detail}, but {why}")
    result.judge([*others, *[warning] * bool(why)])
    errors = [check for check in others if check.error is not None]
    result.metrics = {name: each for name, each in result.metrics.items() if errors}
    if errors:
        result.metrics["error"].value = max(check.error or 0.0 for check in errors)
        result.metrics["bound_used"].value = max(check.bound_used for check in errors)
    return entry
