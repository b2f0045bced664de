"""Recording each of torch's operations as it runs, with its real inputs and results."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from gradgauge.core.call import Call
from gradgauge.core.errors import command_failure
from gradgauge.core.snapshots import is_plain, snapshot
from gradgauge.core.torch_internals import TorchDispatchMode, leaves, running_node
from gradgauge.devices import name_of
from gradgauge.numerics import products
from gradgauge.reproducing.recorded import RecordedCall, dtype_of
from gradgauge.subjects.operator import finiteness, replay
from gradgauge.subjects.operator.operation import INHERITED
from gradgauge.training.dispatching import (
    ALLOCATES,
    LOSS,
    Devices,
    has_no_values,
    is_passive,
    wraps_tensors,
)
from gradgauge.training.ledger import Entry, Ledger
from gradgauge.training.non_finite import UNSEEN, NonFinite
from gradgauge.training.parts import Part, in_brief, split
from gradgauge.training.sites import ACCUMULATING, Site, Sites, storages
from gradgauge.training.state import TrainingState

_NOT_PLAIN = "it takes or gives a sparse, quantised or other special tensor"


class Operations(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, ledger: Ledger, sites: Sites, report: Callable[[Site], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.non_finite = NonFinite(ledger)
        self.state = TrainingState(sites, self.non_finite)
        self.devices = Devices()
        self._ledger, self._sites, self._report = ledger, sites, report
        self._lock = threading.RLock()  # Each card's backward pass has a thread of its own.
        self._blank, self._seen = WeakSet[Any](), set[Hashable]()
        self.written = WeakSet[Any]()  # The storages that an optimizer's step has written to.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let torch.compile work as it does without the audit."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}

        def run() -> Any:
            return func(*args, **kwargs)

        if not self._ledger.active or _is_capturing():
            return run()
        if wraps_tensors(types):
            return NotImplemented
        site = self._sites.here(stepping=self._ledger.stepping)
        if not hasattr(func, "overloadpacket"):
            case = RecordedCall(f"higher_order.{func.__name__}", "", "operation", "cpu", "", Call())
            self._ledger.add(self._ledger.unchecked(case, site, "it runs a graph of its own"))
            return run()
        if is_passive(func):
            return self._pass_on(func, args, run())
        call = replay.call_of(func, args, kwargs)
        tensors = call.tensors()
        if any(map(has_no_values, tensors.values())):
            return run()
        if self._ledger.stepping:
            self.written.update(
                storages(leaves([call.inputs.get(x) for x in replay.written(func)]))
            )
        with self._lock:
            parts = [self._prepare(func, part, index) for index, part in split(func, call)]
        place = next((x.device for x in tensors.values() if not x.is_cpu), None)
        value = self._run(func, run, place or kwargs.get("device") or torch.device("cpu"))
        whole = cache(lambda: in_brief(parts)) if len(parts) > 1 else None
        with self._lock:
            for part in parts:
                try:
                    self._inspect(func, part, value, site, whole)
                except Exception as error:  # The script must go on.
                    self._ledger.problems.append(
                        f"{func} was not audited: {command_failure(error)}"
                    )
            self._report(site)
        return value

    def _pass_on(self, func: Any, args: Any, value: Any) -> Any:
        if ALLOCATES.match(str(func)):
            self._blank.update(storages([value]))
        elif (node := running_node()) is not None and node.name() == ACCUMULATING:
            self.non_finite.reached(self.non_finite.maker(args[:1]))
        return value

    def _prepare(self, func: Any, call: Call, index: int | None) -> Part:
        tensors = call.tensors()
        if not all(map(is_plain, tensors.values())):
            return Part(call, index, False, {})
        plain = (x for x in leaves(call.inputs) if isinstance(x, bool | int | str | torch.dtype))
        signature = (
            func,
            *((x.shape, x.stride(), x.dtype, x.device) for x in tensors.values()),
            *plain,
        )
        replayed = self._ledger.wants(signature, sum(map(Tensor.numel, tensors.values())))
        if replayed and not replay.why_not_replayable(func, call):
            return Part(
                call, index, True, {path: snapshot(x) for path, x in tensors.items()}, signature
            )
        # These are needed after all if the result turns out not to be finite.
        written = (path for path in tensors if path.partition("[")[0] in replay.written(func))
        return Part(
            call, index, False, {path: snapshot(tensors[path]) for path in written}, signature
        )

    def _run(self, func: Any, run: Callable[[], Any], place: torch.device) -> Any:
        device = self.devices.at(place)
        if device is None or not device.finds_fallbacks or (func, place) in self._seen:
            return run()
        self._seen.add((func, place))
        with device.watching_fallbacks() as found:
            value = device.run_operation(func, run)
        if found:
            self._ledger.fallbacks.setdefault(str(func.overloadpacket), set()).update(found)
        return value

    def _inspect(
        self, func: Any, part: Part, value: Any, site: Site, whole: Callable[[], Call] | None
    ) -> None:
        ledger, tracker, inputs = self._ledger, self.non_finite, part.live.tensors()
        results = replay.results_of(func, part.live, part.share_of(value))
        if all(not x.numel() or has_no_values(x) for x in results.values()):
            return
        read = storages(finiteness.read_inputs(func, part.live))
        if "copy" in func.__name__ and read and all(each in self._blank for each in read):
            self._blank.update(storages(results.values()))  # It moves memory that holds anything.
            return
        self._blank.difference_update(storages(x for n, x in results.items() if replay.AFTER in n))
        if "non_finite_check_and_unscale" in func.__name__:
            tracker.unscaling()
        ledger.position += 1
        if site.phase == "optimizer":
            site = site._replace(module=self._sites.owner(inputs.values()))
            self._sites.own(results.values(), site.module)
        case = self._case(func, part.live, results)
        if not all(map(is_plain, (*inputs.values(), *results.values()))):
            ledger.add(ledger.unchecked(case, site, _NOT_PLAIN))
            return

        worst = max(map(finiteness.level, results.values()))
        inherited = tracker.maker(finiteness.read_inputs(func, part.live)) if worst else None
        entry, why_not = None, replay.why_not_replayable(func, part.live)
        # A mask that is handed on is nothing new. NaN beside it is.
        new = (
            worst
            and not isinstance(inherited, Entry)
            and (worst == finiteness.NOT_A_NUMBER or not inherited)
        )
        if part.replayed or new:
            entry = self._evaluate(replace(case, call=part.on_host()), site, results)
        elif why_not or isinstance(inherited, Entry):
            entry = ledger.unchecked(case, site, why_not or INHERITED)
        else:
            ledger.counts["repeats"] += 1

        if products.kind_of_product(func):
            flops = products.flops(func, part.live.inputs, list(results.values()))
            ledger.count_flops(part.signature, flops, entry)
        maker = inherited
        if worst and not isinstance(inherited, Entry):
            maker = self._origin(func, part, site, worst)
        if entry and entry.cases and whole:
            entry.cases = [*entry.cases, replace(case, call=whole())]
        if entry and entry.fault:
            tracker.take(entry, inherited, any(bool(x.isinf().any()) for x in results.values()))
            maker = inherited if isinstance(inherited, Entry) else entry
        elif entry:
            ledger.add(entry)
        tracker.mark((x for x in results.values() if worst and finiteness.level(x)), maker)
        if not worst:
            filled = (x for x in results.values() if x.nbytes == x.untyped_storage().nbytes())
            tracker.mark(filled, None)
        elif site.phase == "optimizer" or all(x.numel() == 1 for x in results.values()):
            tracker.reached(maker)
            # A script may skip the backward pass of such a loss, and an evaluation has none.
            value = next(iter(results.values()))
            trained = torch.is_grad_enabled() and any(x.requires_grad for x in inputs.values())
            is_a_loss = LOSS.match(case.routine) or (trained and worst == finiteness.NOT_A_NUMBER)
            if (
                is_a_loss
                and site.phase == "forward"
                and not value.dim()
                and finiteness.level(value)
            ):
                self.state.blame_loss(value, site)

    def _origin(self, func: Any, part: Part, site: Site, worst: int) -> Entry | str:
        """Tell where a result's NaN or infinity came in. A mask beside a NaN is not its origin."""
        place = f"{func.overloadpacket} at {site.location or site.library_location}"
        place += f", in {site.module}" * bool(site.module)
        now, before = (finiteness.read_inputs(func, call) for call in (part.live, part.before()))
        pairs = zip(now, before, strict=True)
        sources = [
            x for x, old in pairs if isinstance(x, Tensor) and finiteness.level(old) >= worst
        ]
        if not sources:
            return place
        return self.non_finite.maker(sources) or (
            f"an input of {place}. No watched operation made that input, so it came with a batch "
            f"or a checkpoint, or from {UNSEEN}"
        )

    def _case(self, func: Any, call: Call, results: dict[str, Tensor]) -> RecordedCall:
        tensors = call.tensors()
        places = (x.device for x in (*tensors.values(), *results.values()) if not x.is_cpu)
        place, dtype = next(places, torch.device("cpu")), dtype_of(call, results)
        return RecordedCall(
            str(func.overloadpacket), str(func), "operation", name_of(place), dtype, call,
            [path for path, x in tensors.items() if x.device != place],
            self.devices.reduced_precision(func, place) * (dtype == "float32"),
            find=lambda: func,
        )  # fmt: skip

    def _evaluate(self, case: RecordedCall, site: Site, results: dict[str, Tensor]) -> Entry:
        observed = {name: x.detach().cpu().resolve_conj() for name, x in results.items()}
        return self._ledger.evaluate(case, site, observed)


def _is_capturing() -> bool:
    """Tell whether a CUDA graph is being recorded, in which no tensor has values yet."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
