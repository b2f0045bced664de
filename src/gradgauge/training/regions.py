"""Auditing compiled code as it is compiled.

Each graph that `torch.compile` hands to its back end is kept beside the compiled result. When such
a region is called in a watched step, both are run once more on copies of its inputs, forward and
backward. The compiled results are then held to those of the graph in float64.

A compiler draws other random numbers than the graph does. So a region with dropout is compiled a
second time without it, and that form is checked.
"""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from gradgauge.core.call import Call
from gradgauge.core.snapshots import is_plain, placed, snapshot, widened
from gradgauge.core.tensors import identical
from gradgauge.core.torch_internals import leaves, version, without_modes
from gradgauge.devices import name_of, open_device
from gradgauge.numerics.arithmetic import Trace
from gradgauge.numerics.noisy import Rounding
from gradgauge.numerics.oracle import Answers, AsWritten
from gradgauge.reproducing.recorded import RecordedCall, dtype_of
from gradgauge.subjects.operator.fused import Fused
from gradgauge.subjects.operator.replay import AFTER, RANDOM
from gradgauge.subjects.operator.sandbox import NotReplayable, on_its_own_device, sandboxed
from gradgauge.training.ledger import Ledger
from gradgauge.training.sites import Sites

ROUTINE = "torch.compile"
_COST = 8  # Of checking a region, in replays of one operation on its inputs.
# For each function that has a rate of dropout, that argument's place and name.
_RATES: dict[Any, tuple[int, str]] = {
    **dict.fromkeys((functional.dropout, functional.dropout2d, torch.dropout), (1, "p")),
    functional.scaled_dot_product_attention: (4, "dropout_p"),
}
Compiled = Callable[..., Any]


class Regions:
    def __init__(self, ledger: Ledger, sites: Sites, is_audited: Callable[[], bool]) -> None:
        self._ledger, self._sites, self._is_audited = ledger, sites, is_audited

    def compile(self, graph: fx.GraphModule, compiler: Callable[[Any], Compiled]) -> Compiled:
        """Compile the graph, and return a function that also checks it while the audit watches."""
        eager, plain = _copy(graph), _copy(graph)  # A back end may change the graph that it gets.
        checked = compiled = compiler(graph)
        if _remove_dropout(plain):
            with suppress(Exception):
                checked, eager = compiler(_copy(plain)), plain

        def run(*inputs: Any) -> Any:
            if self._is_audited():
                self._check(eager, checked, inputs)
            return compiled(*inputs)

        return run

    def _check(self, graph: fx.GraphModule, compiled: Compiled, inputs: tuple[Any, ...]) -> None:
        ledger, tensors = self._ledger, [x for x in inputs if isinstance(x, Tensor)]
        signature = graph, *(x.shape for x in tensors)
        if not ledger.wants(signature, _COST * sum(map(Tensor.numel, tensors))):
            ledger.counts["repeats"] += 1
            return
        owners = [self._sites.owner([x]) for x in inputs]
        names = (owner or node.name for owner, node in zip(owners, graph.graph.nodes, strict=False))
        shared = os.path.commonpath([x.replace(".", "/") for x in owners if x] or [""])
        site = self._sites.here(stepping=ledger.stepping)
        site = site._replace(module=shared.replace(os.sep, ".") or site.module)
        place = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
        call = Call(dict(zip(_distinct(names), inputs, strict=True)))
        region = _Region(graph, compiled, call, place, torch.is_grad_enabled())
        case = RecordedCall(
            ROUTINE, "", "fused", name_of(place), dtype_of(call), call, find=lambda: region
        )
        if not all(map(is_plain, tensors)):
            ledger.add_fused(ledger.unchecked(case, site, "it takes a special tensor"))
            return
        with without_modes():
            region.take_copies()
        ledger.position += 1
        ledger.add_fused(ledger.evaluate(case, site, {}))


@dataclass
class _Region(Fused):
    graph: fx.GraphModule
    compiled: Compiled
    call: Call
    place: torch.device
    differentiates: bool
    remark = "the compiled code differs from its eager form in float64"

    def take_copies(self) -> None:
        kind = self.place.type
        casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        self._autocast = torch.get_autocast_dtype(kind) if casts else None
        self._copies = {path: snapshot(x) for path, x in self.call.tensors().items()}

    def in_float64(self, rounding: Rounding | None = None) -> Answers:
        copies = {path: widened(x) for path, x in self._copies.items()}
        for x in copies.values() if rounding else ():
            assert rounding is not None
            rounding.perturb(x, keeps_zeros=True)
        with sandboxed(copies, rounding=rounding):
            state, answers = torch.get_rng_state(), self._run(self.graph, copies)
            if not identical(state, torch.get_rng_state()):
                raise NotReplayable(RANDOM)
        return answers

    def as_written(self) -> AsWritten:
        trace = Trace()
        answers = self._on_the_device(self.graph, trace)
        floats = {name: x for name, x in answers.items() if x.is_floating_point()}
        precisions = {name: trace.precision(x) for name, x in floats.items()}
        return AsWritten({name: x.cpu() for name, x in answers.items()}, precisions, trace.upcasts)

    def observed(self) -> dict[str, Tensor]:
        return {name: x.cpu() for name, x in self._on_the_device(self.compiled).items()}

    def start(self, name: str) -> Tensor | None:
        return self._copies.get(name.removesuffix(AFTER)) if name.endswith(AFTER) else None

    def _on_the_device(self, function: Compiled, *modes: Any) -> dict[str, Tensor]:
        with on_its_own_device(open_device(name_of(self.place))), ExitStack() as stack:
            tensors = self.call.tensors().items()
            copies = {path: placed(self._copies[path], str(x.device)) for path, x in tensors}
            for mode in modes:
                stack.enter_context(mode)
            return self._run(function, copies, self._autocast, every_input=not modes)

    def _run(
        self,
        function: Compiled,
        copies: dict[str, Tensor],
        autocast: torch.dtype | None = None,
        every_input: bool = False,
    ) -> dict[str, Tensor]:
        """Return the results, the gradients, and the inputs that it is seen to overwrite."""
        real = self.call.tensors()
        marked = {
            path: x.requires_grad_() for path, x in copies.items() if real[path].requires_grad
        }
        with torch.set_grad_enabled(self.differentiates):
            given = {  # Autograd forbids overwriting a leaf.
                path: x if real[path].is_leaf else x.new_empty_strided(x.shape, x.stride()).copy_(x)
                for path, x in copies.items()
            }
            before = {path: version(x) for path, x in given.items()}
            with torch.autocast(self.place.type, autocast) if autocast else ExitStack():
                results = leaves(function(*self.call.with_tensors(given.values()).args.values()))
        outputs = {f"value[{n}]": x for n, x in enumerate(results) if isinstance(x, Tensor)}
        changed = {p + AFTER: x for p, x in given.items() if every_input or version(x) != before[p]}
        answers = {name: x.detach().clone() for name, x in outputs.items()}
        if marked and (roots := [x for x in outputs.values() if x.requires_grad]):
            found = torch.autograd.grad(
                roots, list(marked.values()), list(map(_upstream, roots)), allow_unused=True
            )
            for (path, x), gradient in zip(marked.items(), found, strict=True):
                answers[f"gradient of {path}"] = (
                    torch.zeros_like(x) if gradient is None else gradient
                )
        return answers | {name: x.detach() for name, x in changed.items()}


def _upstream(like: Tensor) -> Tensor:
    """Return eighths, which every dtype holds exactly."""
    generator = torch.Generator().manual_seed(like.numel())
    return torch.randint(-8, 9, like.shape, generator=generator, device="cpu").to(like) / 8


def _copy(graph: fx.GraphModule) -> fx.GraphModule:
    found = fx.GraphModule(graph, copy.deepcopy(graph.graph))
    # Dynamo leaves notes for the back end on the module and on its inputs.
    for new, old in ((found, graph), *zip(found.graph.nodes, graph.graph.nodes, strict=True)):
        vars(new).update({key: x for key, x in vars(old).items() if key not in vars(new)})
    found.meta = dict(graph.meta)
    return found


def _remove_dropout(graph: fx.GraphModule) -> bool:
    """Set every rate of dropout to 0, and tell whether that has changed any."""
    found = False
    for node in (node for node in graph.graph.nodes if node.op == "call_function"):
        place, name = _RATES.get(node.target, (0, ""))
        if name and len(node.args) > place and node.args[place] != 0:
            node.update_arg(place, 0.0)
            found = True
        elif name and node.kwargs.get(name, 0) != 0:
            node.update_kwarg(name, 0.0)
            found = True
    graph.recompile()
    return found


def _distinct(names: Iterator[str]) -> Iterator[str]:
    seen = set()
    for number, name in enumerate(names):
        yield f"{name} ({number})" if name in seen else name
        seen.add(name)
