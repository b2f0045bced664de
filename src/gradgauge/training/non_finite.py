"""Following NaN and infinity through a step, so that only their first maker is blamed.

When an operation makes one, it is too early for a verdict. A NaN that came from an infinity may be
discarded before it reaches the loss, and GradScaler may catch an overflow. So the call's entry
waits here, and goes to the ledger with a failure or a warning once the step has shown which it is.
"""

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
from gradgauge.subjects.operator.finiteness import BROKEN, NAN, NAN_FROM_INFINITY, NOT_FINITE
from gradgauge.training.ledger import Entry, Ledger
from gradgauge.training.sites import Site, storages

UNSEEN = "a kernel that the audit cannot see"
_LATER = "an earlier operation has already made NaN or overflowed"
_HARMLESS = "it does not reach the loss or the gradients"
_SCALED = "GradScaler skips such a step, and lowers its scale"
_MOST_PENDING = 4  # Each holds its inputs.


class NonFinite:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._blamed = ledger, False
        self._first: Entry | None = None  # It fails, unless GradScaler catches its overflow.
        self._may_be_scaling = False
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

    def take(self, entry: Entry, inherited: Entry | str | None, infinite: bool) -> None:
        """Add an entry that has a fault to the ledger, now or when its verdict is known."""
        fault = entry.fault
        assert fault is not None
        if isinstance(inherited, Entry) and not self._is_known(entry):
            self._ledger.add(entry)  # Its finite elements are still judged.
        elif self._is_known(entry) or (self._blamed and fault.quantity == BROKEN):
            self._ledger.add(entry, fault)
        elif self._blamed:
            self._warn(entry, _LATER)
        elif fault.quantity == NAN_FROM_INFINITY:
            if inherited:
                remark = f"{fault.remark}. The infinity comes from {inherited}"
                entry.fault = replace(fault, remark=remark)
            entry.cases = entry.cases if len(self._pending) < _MOST_PENDING else ()
            self._pending.append(entry)
        else:
            overflowed = infinite and fault.quantity != NAN
            self._hold(entry, overflowed and (entry.site.phase == "backward" or _in_gradscaler()))

    def blame(self, what: str, x: Tensor, site: Site, otherwise: str) -> None:
        """Fail a loss, gradient or weight that is not finite, unless its cause has failed already.

        `otherwise` says where the value came in if no watched operation has written it.
        """
        self.reached(maker := self.maker([x]))
        if self._blamed or (isinstance(maker, Entry) and self._is_known(maker)):
            return
        with without_modes():
            values = x.cpu()
            index = tuple((places := (~values.isfinite()).nonzero())[0].tolist())
            detail = f"{what}{list(index) if index else ''} is {values[index].item()}"
        detail += f" ({len(places):,} of {x.numel():,} values)" * (x.numel() > 1)
        if isinstance(maker, Entry):
            maker = f"{maker.setting.routine} at {maker.site.location}"
        origin = f"It comes from {maker}" if maker else otherwise
        call = Call({what: x})
        case = RecordedCall(what, "", "operation", name_of(x.device), dtype_of(call), call)
        fault = Check(NOT_FINITE, WORST, detail, WORST, remark=origin, cause="not finite")
        self.mark([x], entry := self._ledger.entry(case, site, fault))
        if self._is_known(entry):
            self._ledger.add(entry, fault)
        else:
            self._hold(entry, may_be_scaling=site.phase == "backward")

    def reached(self, maker: Entry | str | None) -> None:
        """Note that its NaN has come to a single number such as the loss, or to a parameter."""
        if not self._blamed and isinstance(maker, Entry) and maker in self._pending:
            self._pending.remove(maker)
            self._hold(maker, may_be_scaling=False)

    def unscaling(self) -> None:
        """GradScaler makes the backward pass overflow on purpose, to find its scale."""
        if self._first and self._may_be_scaling:
            self._warn(self._first, _SCALED)
            self._first, self._blamed = None, False

    def settle(self) -> None:
        """Give the verdicts that have waited for the end of the step."""
        if self._first and self._first.fault:
            self._ledger.add(self._first, self._first.fault)
        for entry in self._pending:
            self._warn(entry, _LATER if self._blamed else _HARMLESS)
        self._first, self._pending = None, []

    def _hold(self, entry: Entry, may_be_scaling: bool) -> None:
        self._first, self._blamed, self._may_be_scaling = entry, True, may_be_scaling

    def _is_known(self, entry: Entry) -> bool:
        return entry.fault is not None and self._ledger.is_known(entry.result(entry.fault))

    def _warn(self, entry: Entry, why: str) -> None:
        assert entry.fault is not None
        remark = f"{entry.fault.detail}, but {why}"
        self._ledger.add(entry, Check(entry.fault.quantity, 0.0, remark=remark))


def _in_gradscaler() -> bool:
    return any(
        f.f_code.co_filename.endswith("grad_scaler.py") for f, _ in traceback.walk_stack(None)
    )
