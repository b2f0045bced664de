"""Following a training loop from the outside: its optimizer steps, modules and backward passes.

An audit and a recording both subclass `Watcher`. It counts the steps, and during the chosen ones it
sends every operation through the subclass's dispatch mode and calls its `on_...` methods.
"""

import os
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradgauge.core.errors import UsageError
from gradgauge.core.torch_internals import (
    TorchDispatchMode,
    innermost_mode,
    intercepting_backward,
    keywords_of_hooked_call,
    running_node,
)
from gradgauge.training.capturing import Capturer
from gradgauge.training.settings import Settings
from gradgauge.training.sites import Sites, is_a_wrapper, unwrapped

_running = threading.Lock()


class Watch:
    """Where the training is, and what has kept it from being watched properly."""

    def __init__(self) -> None:
        self.step, self.watching, self.stepping = 1, False, False
        self.problems: list[str] = []
        self._process = os.getpid()

    @property
    def active(self) -> bool:
        return self.watching and not self.forked

    @property
    def forked(self) -> bool:
        """A fork, such as a data loader's worker, inherits the watch but takes no part in it."""
        return os.getpid() != self._process

    def begin_step(self, step: int) -> None:
        self.step = step

    def doubt(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)


class Watcher:
    """Use it as a context manager around the training."""

    noun: ClassVar[str]  # What messages call it.
    mode: TorchDispatchMode

    def __init__(self, settings: Settings, watch: Watch) -> None:
        self.settings, self.watch, self.sites = settings, watch, Sites()
        self.out = Path(settings.out).absolute()
        self.capturer = Capturer(settings.save_inputs, self.out)
        self.hooks, self.while_watching = ExitStack(), ExitStack()
        self.steps = WeakKeyDictionary[Any, int]()  # Of each optimizer, so far.
        self.taken = 0  # The most that any has taken, even one that is gone.
        self._outermost: list[Any] = []  # One optimizer's step may call another's, or its own.
        self.has_failed = False  # Whether an exception has ended the training.
        self._entered = self._finished = False

    def on_start(self) -> None:
        """The first watched step begins. `while_watching` is closed after the last."""

    def on_enter(self, path: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """A module is about to be called."""

    def on_leave(self, path: str, output: Any) -> None:
        """A module has returned, or has raised and given None."""

    def on_backward(self, roots: Any, run: Callable[[], Any]) -> Any:
        """Run a backward pass, and return its result."""
        return run()

    def before_any_step(self, optimizer: Any) -> None:
        """An optimizer is about to take a step, which may come before the watched ones."""

    def before_step(self, optimizer: Any) -> None:
        """It is about to take a watched step."""

    def after_step(self, optimizer: Any) -> None:
        """It has taken that step."""

    def between_steps(self) -> None:
        """A watched step is over, and another follows."""

    def on_finish(self, was_watching: bool) -> None:
        """The last watched step is over, or the training has ended before it."""

    def __enter__(self) -> Self:
        if not _running.acquire(blocking=False):
            raise UsageError("another audit or recording is running in this process")
        self.hooks.callback(_running.release)
        self._thread = threading.current_thread()
        warnings.filterwarnings(
            "ignore", "Using `torch.compile.module.` when there are global hooks"
        )
        before, after = map(torch.compiler.disable, (self._before_step, self._after_step))
        self.hooks.enter_context(register_optimizer_step_pre_hook(before))
        self.hooks.enter_context(register_optimizer_step_post_hook(after))
        self.begin(1)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.has_failed = error is not None and bool(getattr(error, "code", True))
        with self.hooks:
            self.finish()

    def is_watched(self) -> bool:
        """Tell whether this thread's operations are seen now."""
        return self.watch.active and not _is_our_thread() and innermost_mode() is not None

    def finish(self) -> None:
        was_watching, self.watch.watching = self.watch.watching, False
        self._switch_mode()
        if not (self._finished or self.watch.forked):
            self._finished = True
            self.while_watching.close()
            self.on_finish(was_watching)

    def _doubt_if_on_another_thread(self) -> None:
        other = threading.current_thread() is not self._thread and not _is_our_thread()
        if self.watch.active and other and not self.is_watched():
            self.watch.doubt(
                "the script trains on another Python thread, whose operations the "
                f"{self.noun} cannot see"
            )

    def _backward(self, roots: Any, run: Callable[[], Any]) -> Any:
        self._doubt_if_on_another_thread()
        return self.on_backward(roots, run) if self.is_watched() else run()

    def _before_step(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the step's arguments. The first of them is the optimizer."""
        if self.watch.forked or self._finished or _is_our_thread():
            return None
        self._doubt_if_on_another_thread()
        if not self._outermost:
            if self.watch.active and self.steps.get(optimizer, 0) >= self.settings.last:
                self.finish()  # Another optimizer takes fewer steps.
                return None
            if callable(kwargs.get("closure")):
                kwargs = kwargs | {"closure": self._then_step(optimizer, kwargs["closure"])}
            elif len(args) > 1 and callable(args[1]):
                args = (optimizer, self._then_step(optimizer, args[1]), *args[2:])
            else:
                self._start_stepping(optimizer)
        self._outermost.append(optimizer)
        return args, kwargs

    def _then_step(self, optimizer: Any, closure: Callable[..., Any]) -> Callable[..., Any]:
        """A closure makes the gradients, as in Lightning, so the step itself begins after it."""

        def watched(*args: Any, **kwargs: Any) -> Any:
            self.watch.stepping = False
            loss = closure(*args, **kwargs)
            self._start_stepping(optimizer)
            return loss

        return watched

    def _start_stepping(self, optimizer: Any) -> None:
        self.before_any_step(optimizer)
        if self.watch.active:
            self.watch.stepping = True
            self.sites.note_state(optimizer)
            self.capturer.of_optimizer(optimizer)
            self.before_step(optimizer)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if self.watch.forked or _is_our_thread() or not self._outermost:
            return
        self._outermost.pop()
        if self._outermost:
            return
        if self.watch.active:
            self.after_step(optimizer)
        self.watch.stepping = False
        self.steps[optimizer] = self.steps.get(optimizer, 0) + 1
        self.taken = max(self.taken, self.steps[optimizer])
        if min(self.steps.values()) >= self.settings.last:
            self.finish()
        elif (step := self.taken + 1) > self.watch.step and not self._finished:
            if self.watch.watching and step <= self.settings.last:
                self.sites.forget_graph()
                self.between_steps()
            self.begin(min(step, self.settings.last))
        self._switch_mode()

    def begin(self, step: int) -> None:
        self.watch.begin_step(step)
        if step >= self.settings.first and not self.watch.watching:
            self.watch.watching = True
            enter = self.while_watching.enter_context
            enter(intercepting_backward(self._backward))
            enter(modules.register_module_forward_pre_hook(_uncompiled(self._enter_module)))
            leave = _uncompiled(self._leave_module)
            enter(modules.register_module_forward_hook(leave, always_call=True))
            self.on_start()
        self._switch_mode()

    def _switch_mode(self) -> None:
        """It must wait while another mode is on top, or autograd would undo the change."""
        if threading.current_thread() is not self._thread or running_node() is not None:
            return
        if self.watch.watching and not self._entered:
            self._entered = bool(self.mode.__enter__())
        elif not self.watch.watching and innermost_mode() is self.mode:
            self.mode.__exit__(None, None, None)

    def _enter_module(self, module: nn.Module, args: Any) -> None:
        if is_a_wrapper(module):
            self.sites.name(unwrapped(module))  # A compiled module's own hooks are never called.
            return
        path, kwargs = self.sites.enter(module), keywords_of_hooked_call()
        if self.is_watched():
            self.on_enter(path, module, args, kwargs)
        elif torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters(False)):
            self._doubt_if_on_another_thread()
        if self.settings.save_inputs and self.watch.active:
            self.capturer.of_module(path, module, args, kwargs)

    def _leave_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if not is_a_wrapper(module) and self.sites.paths:
            if self.is_watched():
                self.on_leave(self.sites.paths[-1], output)
            self.sites.paths.pop()


def _is_our_thread() -> bool:
    return threading.current_thread().name.startswith("gradgauge")


def _uncompiled(hook: Callable[..., None]) -> Callable[..., None]:
    """Return a module hook that leaves no trace in compiled code, and breaks none of its graphs."""
    eager = torch.compiler.disable(hook)

    def outside(*args: Any) -> None:
        if not torch.compiler.is_compiling():
            eager(*args)

    return outside
