"""Auditing an optimizer whose kernels torch's dispatcher never sees, such as Triton's or Apex's.

Its step is held as a whole to an eager form in float64. That is the first of these which exists:

- the optimizer that the project names for it;
- its own class, if that takes to torch's operations in float64 on the CPU;
- the class of torch.optim that it derives from, or that it is a fused form of by its name;
- its own kernels in float64, which shows only an error of rounding.
"""

import copy
import inspect
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from gradgauge.core.call import Call
from gradgauge.core.snapshots import is_plain, snapshot, widened
from gradgauge.core.tensors import finite_l2, identical
from gradgauge.core.torch_internals import leaves, map_tensors, without_modes
from gradgauge.devices import name_of
from gradgauge.numerics.formats import coarsest
from gradgauge.numerics.noisy import Rounding
from gradgauge.numerics.oracle import Answers, AsWritten
from gradgauge.reproducing.recorded import RecordedCall, dtype_of
from gradgauge.subjects.operator.formulas import own_oracle
from gradgauge.subjects.operator.fused import Fused
from gradgauge.subjects.operator.sandbox import NotReplayable, sandboxed
from gradgauge.training.ledger import Ledger
from gradgauge.training.sites import Sites, storages, weights_of

_MOST_ELEMENTS = 1 << 25  # Of a larger model, only some tensors are copied.
_FUSED_FORM = re.compile(r"(?i)_|npu|fused|triton|fast|deepspeed|cpu")
_HOW_IT_RUNS = ("params", "foreach", "fused", "capturable", "differentiable")
_ONLY_ROUNDING = (
    "it has no eager form, so only its rounding is checked. Name a trusted optimizer for it in "
    "[tool.gradgauge.oracles]"
)


class UnseenSteps:
    """`written` has the storages that the dispatcher has seen the running step write to."""

    def __init__(self, ledger: Ledger, sites: Sites, written: WeakSet[Any]) -> None:
        self._ledger, self._sites, self._written = ledger, sites, written
        self._seen = WeakSet[Any]()  # The optimizers whose operations are audited one by one.
        self._carried = WeakKeyDictionary[Any, dict[Any, Any]]()
        self._step: _Step | None = None

    def before(self, optimizer: Any) -> None:
        self._written.clear()
        weights = [x for x in weights_of(optimizer) if x.grad is not None]
        of_torch = type(optimizer).__module__.startswith("torch.") or optimizer in self._seen
        plain = all(is_plain(x) and is_plain(x.grad) for x in weights)  # type: ignore[arg-type]
        if weights and plain and not of_torch and getattr(optimizer, "found_inf", None) is None:
            names = {x: self._sites.owner([x]) or f"weight {n}" for n, x in enumerate(weights)}
            with without_modes():
                self._step = _Step(optimizer, names, self._carried.setdefault(optimizer, {}))

    def after(self, optimizer: Any) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        with without_modes():
            changed = step.finish()
        if all(storage in self._written for storage in storages(changed)):
            self._seen.update([optimizer] * bool(changed))
            return
        call, name = Call({"weights": list(step.weights.values())}), type(optimizer).__name__
        device = name_of(changed[0].device)
        case = RecordedCall(name, "", "fused", device, dtype_of(call), call, find=lambda: step)
        self._ledger.position += 1
        self._ledger.add_fused(self._ledger.evaluate(case, self._sites.here(stepping=True), {}))


class _Step(Fused):
    """`carried` holds a trusted class's own state, whose names may not be the optimizer's."""

    roundings = 4  # For the decay and for the update, each of which may be stochastic.

    def __init__(self, optimizer: Any, names: dict[Tensor, str], carried: dict[Any, Any]) -> None:
        self._optimizer, self._carried, self._earlier = optimizer, carried, dict(carried)
        stride = math.ceil(sum(map(Tensor.numel, names)) / _MOST_ELEMENTS)
        self._whole, self._real = stride == 1, {n: x for x, n in list(names.items())[::stride]}
        self.weights = {name: snapshot(x) for name, x in self._real.items()}
        self._gradients = {name: snapshot(x.grad) for name, x in self._real.items()}  # type: ignore[arg-type]
        self._states = {n: _on_host(optimizer.state.get(x, {})) for n, x in self._real.items()}
        self._groups = [
            (
                _on_host({key: x for key, x in group.items() if key != "params"}),
                [names[x] for x in group["params"] if names.get(x) in self._real],
            )
            for group in optimizer.param_groups
        ]
        self._trusted: Any = None

    def finish(self) -> list[Tensor]:
        """Take the weights after the step, and return the weights and states that have changed."""
        self._after = {name: snapshot(x) for name, x in self._real.items()}
        changed = [
            x for n, x in self._real.items() if not identical(self._after[n], self.weights[n])
        ]
        for name, x in self._real.items():
            old, new = self._states[name], self._optimizer.state.get(x, {})
            large = (key for key in old if isinstance(old[key], Tensor) and old[key].dim())
            changed += [
                new[key] for key in large if key in new and not identical(new[key], old[key])
            ]
        return changed

    def observed(self) -> dict[str, Tensor]:
        return self._after

    def start(self, name: str) -> Tensor | None:
        return self.weights[name]

    def as_written(self) -> AsWritten:
        tensors = (x for x in leaves([self.weights, self._states]) if isinstance(x, Tensor))
        dtype = coarsest(*(x.dtype for x in tensors if x.is_floating_point()))
        return AsWritten({}, dict.fromkeys(self.weights, dtype))

    def in_float64(self, rounding: Rounding | None = None) -> Answers:
        if self._trusted is None:
            self._trusted = self._choose()
            self.remark = (
                f"its step differs from that of {self._trusted.__name__} in float64. If it is "
                "meant to, name its own oracle in [tool.gradgauge.oracles], or list it with --known"
            )
        answers, states, _ = self._run(self._trusted, rounding)
        if rounding is None:
            self._carried |= {(self._trusted, name): state for name, state in states.items()}
        return answers

    def _choose(self) -> Any:
        own = type(self._optimizer)
        if named := own_oracle(own.__name__):
            return named
        runs = False
        with suppress(Exception):
            if self._whole and self._run(own)[2]:
                return own
            runs = self._whole
        distances = {}
        for kind in _counterparts(own):
            with suppress(Exception):
                found = self._run(kind)[0]
                distances[kind] = sum(finite_l2(found[n] - x) for n, x in self._after.items())
        if distances:
            return min(distances, key=distances.__getitem__)
        if not runs:
            raise NotReplayable("it has no eager form. Name one in [tool.gradgauge.oracles]")
        self.warning = _ONLY_ROUNDING
        return own

    def _run(self, kind: Any, rounding: Rounding | None = None) -> tuple[Answers, Answers, bool]:
        """Return the weights, the states, and whether the dispatcher has seen every update."""
        is_own = kind is type(self._optimizer)
        weights, gradients = map_tensors(widened, (self.weights, self._gradients))
        states = {n: self._earlier.get((kind, n), x) for n, x in self._states.items()}
        states = map_tensors(widened, self._states if is_own else states)
        for x in gradients.values() if rounding else ():
            assert rounding is not None
            rounding.perturb(x, keeps_zeros=True)
        groups = [
            (map_tensors(widened, options), names) for options, names in self._groups if names
        ]
        with sandboxed([weights, gradients, states, groups], rounding=rounding) as sandbox:
            optimizer = self._built(kind, [[weights[n] for n in names] for _, names in groups])
            for group, (options, _) in zip(optimizer.param_groups, groups, strict=True):
                taken = options if is_own else group.keys() & options.keys() - {*_HOW_IT_RUNS}
                group |= {key: options[key] for key in taken}
            for name, x in weights.items():
                x.requires_grad_().grad = gradients[name]
                optimizer.state[x] |= states[name] if is_own else _as_torch_keeps_it(states[name])
            optimizer.step()
        seen = all(storage in sandbox.written for storage in storages(weights.values()))
        after = {name: optimizer.state[x] for name, x in weights.items()}
        return {name: x.detach() for name, x in weights.items()}, after, seen

    def _built(self, kind: Callable[..., Any], groups: list[list[Tensor]]) -> Any:
        accepted = inspect.signature(kind).parameters.keys() - {*_HOW_IT_RUNS}
        options = {key: x for key, x in self._optimizer.defaults.items() if key in accepted}
        return kind([{"params": group} for group in groups], **_on_host(options))


def _counterparts(own: type) -> list[Any]:
    inherited = [each for each in own.__mro__ if getattr(torch.optim, each.__name__, None) is each]
    name = _FUSED_FORM.sub("", own.__name__).lower()
    # Apex's FusedAdam decouples its decay by default.
    named = [x for key, x in vars(torch.optim).items() if key.lower() in (name, name + "w")]
    return [each for each in inherited[:1] + named if each is not torch.optim.Optimizer]


def _as_torch_keeps_it(state: dict[str, Any]) -> dict[str, Any]:
    return {key: torch.tensor(float(x)) if key == "step" else x for key, x in state.items()}


def _on_host(tree: Any) -> Any:
    return copy.copy(map_tensors(snapshot, tree))
