"""Watching a long run for NaN at almost no cost, and keeping what it takes to repeat a step.

No operation within a module is looked at. The sentinel notes each call of an outermost module with
its inputs and the generators' states, and the few functions that turn outputs and weights into a
loss. It tests each loss after its backward pass, and the gradients before each optimizer step. The
weights have not changed by then, so the noted calls give the same step again.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gradgauge.core.torch_internals import (
    function_modes,
    intercepting_backward,
    intercepting_functions,
    leaves,
    map_leaves,
    running_node,
)
from gradgauge.devices import Device
from gradgauge.subjects.operator.finiteness import level
from gradgauge.training.dispatching import Devices
from gradgauge.training.sites import unwrapped

_MOST_CALLS = 100_000  # Of one step. A script that never steps must not fill the memory.
_IN_PLACE = re.compile(r"[a-z]\w*_|__(setitem|iadd|isub|imul|itruediv|idiv|ipow)__")


@dataclass(frozen=True)
class _Result:
    """Stands for a tensor that a noted call has made, and that need not be kept."""

    number: int


class _Noted(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    results: list[int]
    differentiates: bool
    autocast: torch.dtype | None
    random_state: list[Tensor]


class Sentinel(TorchFunctionMode):
    """`alarm` is called with a loss that is not finite. Closing `hooks` ends the watch."""

    def __init__(self, alarm: Callable[[Tensor], None]) -> None:
        self.hooks, self._alarm, self._device = ExitStack(), alarm, Device("cpu")
        self._noted: list[_Noted] = []
        self._numbers: Any = WeakIdKeyDictionary()
        self._count = self._depth = 0
        self._is_on, self._random_state = False, list[Tensor]()
        self._roots: dict[nn.Module, Tensor | None] = {}  # Each with a parameter that it trains.
        enter = self.hooks.enter_context
        self._outside = torch.compiler.disable(self._at_the_top)
        enter(modules.register_module_forward_pre_hook(self._enter))
        enter(modules.register_module_forward_hook(self._leave, with_kwargs=True, always_call=True))
        enter(intercepting_backward(self._backward))
        enter(intercepting_functions(self._apply))
        self.hooks.callback(self._switch, False)

    def has_a_bad_gradient(self, weights: Iterable[Tensor]) -> bool:
        """Test the gradients that an optimizer is about to use. If all is well, forget the step."""
        self._switch(False)
        gradients = [x.grad for x in weights if x.grad is not None and not x.grad.is_sparse]
        norm = torch.nn.utils.get_total_norm(gradients)
        if not bool(norm.isfinite()) and any(map(level, gradients)):  # The norm may overflow.
            return True
        self._forget()
        return False

    def repeat(self) -> None:
        """Make the step's calls again. The gradients, buffers and generators stay as they are."""
        made: dict[int, Any] = {}
        weights = {x: x.grad for root in self._roots for x in root.parameters()}
        buffers = [(x, x.clone()) for root in self._roots for x in root.buffers()]
        state, kind = self._device.random_state(), torch.device(self._device.place).type

        def given(x: Any) -> Any:
            if isinstance(x, Tensor) and x.grad_fn is not None:  # Its graph has been freed.
                return x.detach().requires_grad_().clone()  # A leaf refuses in-place calls.
            return made[x.number] if isinstance(x, _Result) else x

        try:
            for x in weights:
                x.grad = None
            for noted in self._noted:
                if noted.random_state:
                    self._device.set_random_state(noted.random_state)
                args, kwargs = map_leaves(given, noted.arguments)
                casts = torch.autocast(kind, noted.autocast) if noted.autocast else ExitStack()
                with torch.set_grad_enabled(noted.differentiates), casts:
                    value = noted.function(*args, **kwargs)
                results = _tensors(args[:1] if value is None else value)
                made |= dict(zip(noted.results, results, strict=False))
        finally:
            self._device.set_random_state(state)
            for x, gradient in weights.items():
                x.grad = gradient
            for buffer, values in buffers:
                buffer.detach().copy_(values)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self._is_on or self._depth:
            return func(*args, **kwargs)
        target = args[0] if _IN_PLACE.fullmatch(getattr(func, "__name__", "")) and args else None
        noted = args
        others = (x.requires_grad or x in self._numbers for x in _tensors((args[1:], kwargs)))
        if isinstance(target, Tensor) and target not in self._numbers and any(others):
            noted = (target.clone(), *args[1:])  # A sum of losses must start from the same value.
        value = func(*args, **kwargs)
        self._note_if_trained(func, noted, kwargs, target if value is None else value)
        return value

    def _enter(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            if not self._depth:
                self._outside(module)
            self._depth += 1

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        if not torch.compiler.is_compiling() and self._depth:
            self._depth -= 1
            if not self._depth and output is not None:
                self._outside(module, (args, kwargs, output))

    def _at_the_top(self, module: nn.Module, call: tuple[Any, Any, Any] | None = None) -> None:
        """An outermost module begins, or with `call` it has ended."""
        if not torch.is_grad_enabled() or running_node() is not None:
            return
        module = unwrapped(module)  # DDP would wait for the other ranks.
        if call is not None:
            self._note(module, *call, self._random_state)
            self._switch(True)
            return
        self._switch(False)
        if module not in self._roots:
            trained = self._roots[module] = next(
                (x for x in module.parameters() if x.requires_grad), None
            )
            if trained is not None:
                self._device = Devices().at(trained.device) or self._device
        # GradScaler has dropped the batches so far, if their gradients are gone without a step.
        weight = self._roots[module]
        passed = bool(self._noted) and self._noted[-1].function is torch.autograd.backward
        if passed and weight is not None and weight.grad is None:
            self._forget()
        self._random_state = self._device.random_state()

    def _apply(self, function: Any, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            value = apply(*args, **kwargs)
        finally:
            self._depth -= 1
        if self._is_on and not self._depth:
            self._note_if_trained(function.apply, args, kwargs, value)
        return value

    def _backward(self, roots: Any, run: Callable[[], Any]) -> Any:
        returned = run()
        if returned or running_node() is not None:
            return returned
        self._is_on, losses = False, [x for x in _tensors(roots) if x.numel() == 1]
        if losses and all(x in self._numbers for x in losses):
            self._note(torch.autograd.backward, (losses,), {"retain_graph": True}, None, [])
        for loss in filter(level, losses):
            self._alarm(loss)
        return returned

    def _note_if_trained(self, function: Any, args: Any, kwargs: Any, value: Any) -> None:
        results, given = _tensors(value), _tensors((args, kwargs))
        # A penalty on the weights starts from no module's output.
        trained = any(x.grad_fn is not None for x in results)
        if trained or (results and any(x in self._numbers for x in given)):
            self._note(function, args, kwargs, value, [])

    def _note(self, function: Any, args: Any, kwargs: Any, value: Any, state: list[Tensor]) -> None:
        def kept(x: Any) -> Any:
            return _Result(self._numbers[x]) if isinstance(x, Tensor) and x in self._numbers else x

        if len(self._noted) > _MOST_CALLS:
            self._forget()
        arguments, results, kind = map_leaves(kept, (args, kwargs)), [], self._device.place
        for x in _tensors(value):
            self._numbers[x] = self._count = self._count + 1
            results.append(self._count)
        kind = torch.device(kind).type
        casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if casts else None
        self._noted.append(
            _Noted(function, arguments, results, torch.is_grad_enabled(), dtype, state)
        )

    def _forget(self) -> None:
        self._noted, self._numbers = [], WeakIdKeyDictionary()
        self._roots = {module: x for module, x in self._roots.items() if x is not None}

    def _switch(self, on: bool) -> None:
        """See the functions that the script calls, or stop that where no other mode is on top."""
        self._is_on, modes = on, function_modes()
        on_top = bool(modes) and modes[-1] is self
        if on and self not in modes:
            self.__enter__()  # type: ignore[no-untyped-call]
        elif on_top and not on:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in leaves(tree) if isinstance(x, Tensor)]
