"""Recording each custom autograd Function, to check its backward pass once that comes."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Call, named_leaves
from gradgauge.core.snapshots import is_plain, snapshot
from gradgauge.core.torch_internals import in_a_transform, leaves, operator_behind, without_modes
from gradgauge.devices import name_of
from gradgauge.reproducing.recorded import RecordedCall, dtype_of
from gradgauge.reproducing.scripts import function_name
from gradgauge.subjects.operator.replay import call_of
from gradgauge.subjects.operator.sandbox import OUT_OF_REACH
from gradgauge.training.ledger import Entry, Ledger
from gradgauge.training.sites import Site, Sites

_COST = 8  # Of checking a Function, in replays of one operation.


class Functions:
    def __init__(self, ledger: Ledger, sites: Sites, is_audited: Callable[[], bool]) -> None:
        self._ledger, self._sites, self._is_audited = ledger, sites, is_audited

    def intercept(
        self, function: type, apply: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        case = self._case(function, args, kwargs) if self._is_audited() else None
        if case is None:
            return apply(*args, **kwargs)
        tensors = case.call.tensors().values()
        signature = function, *((x.shape, x.dtype, x.requires_grad) for x in tensors)
        if not self._ledger.wants(signature, _COST * case.elements):
            self._ledger.counts["repeats"] += 1
            return apply(*args, **kwargs)
        plain = all(map(is_plain, tensors)) and not in_a_transform()
        with without_modes():
            copies = (snapshot(x).requires_grad_(x.requires_grad) for x in tensors)
            case = replace(case, call=case.call.with_tensors(copies)) if plain else case
        value = apply(*args, **kwargs)
        site = self._sites.here(stepping=False)._replace(phase="backward")
        outputs = {
            n: x for n, x in named_leaves("value", value).items() if getattr(x, "grad_fn", None)
        }
        if outputs and not plain:
            reason = "it takes a special tensor, or runs inside a torch.func transform"
            self._ledger.add(self._ledger.unchecked(case, site, reason))
        elif outputs:
            self._await_backward(case, site, outputs)
        return value

    def _case(self, function: type, args: Any, kwargs: dict[str, Any]) -> RecordedCall | None:
        marked = (x.requires_grad for x in leaves((args, kwargs)) if isinstance(x, Tensor))
        if not (torch.is_grad_enabled() and any(marked)):
            return None
        if generated := operator_behind(function, args):
            target, call = generated[0], call_of(*generated)
            routine, name = str(target.overloadpacket), str(target)
        elif function.__module__.startswith("torch."):  # Checkpoints, hooks and collectives.
            return None
        else:
            target, routine, name = function, function.__name__, function_name(function)
            call = Call(dict(zip(_parameter_names(function), args, strict=False)), kwargs)
            # Autograd does not look inside a list or a dict.
            direct = set(map(id, args))
            call = call.with_tensors(
                x if id(x) in direct else x.detach() for x in call.tensors().values()
            )
        tensors = call.tensors()
        place = next((x.device for x in tensors.values() if not x.is_cpu), torch.device("cpu"))
        on_cpu = [path for path, x in tensors.items() if x.device != place]
        return RecordedCall(
            routine, name, "derivative", name_of(place), dtype_of(call), call, on_cpu,
            find=lambda: target,
        )  # fmt: skip

    def _await_backward(self, case: RecordedCall, site: Site, outputs: dict[str, Tensor]) -> None:
        places, waiting = {name: x.output_nr for name, x in outputs.items()}, [case]

        def check(upstream: tuple[Tensor | None, ...]) -> None:
            if not (waiting and self._ledger.active):
                return
            ledger, case = self._ledger, waiting.pop()
            given = {name: x for name, n in places.items() if (x := upstream[n]) is not None}
            if given and all(map(is_plain, given.values())):
                with without_modes():
                    state = {name: snapshot(x) for name, x in given.items()}
                ledger.position += 1
                entry = ledger.evaluate(
                    replace(case, call=replace(case.call, state=state)), site, {}
                )
                self._doubt_if_out_of_reach(entry)
                ledger.add(entry)

        node: Any = next(iter(outputs.values())).grad_fn
        node.register_prehook(check)

    def _doubt_if_out_of_reach(self, entry: Entry) -> None:
        """Nothing else would notice a wrong formula in such a Function, so it is no pass."""
        if (why := entry.checks[0].skipped) in OUT_OF_REACH:
            what = f"the backward pass of {entry.setting.routine}"
            self._ledger.doubt_unless_known(entry, what, f"{why}. Pass it its tensors as arguments")


def _parameter_names(function: Any) -> Any:
    names: list[str] = []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(function.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    takes_context = function.setup_context is torch.autograd.Function.setup_context
    names = names[takes_context:]
    return chain(names, (f"arg{n}" for n in count(len(names))))
