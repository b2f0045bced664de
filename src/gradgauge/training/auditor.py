"""An audit from start to end: counting optimizer steps, and watching the chosen ones."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradgauge.core.errors import UsageError
from gradgauge.core.seeds import random_state_kept
from gradgauge.core.torch_internals import (
    innermost_mode,
    intercepting_backward,
    intercepting_functions,
    keywords_of_hooked_call,
    running_node,
)
from gradgauge.declarations.known_failures import KnownFailure
from gradgauge.declarations.project import find_project
from gradgauge.reproducing.scripts import remove_stored_commands
from gradgauge.results import store
from gradgauge.training.capturing import Capturer
from gradgauge.training.functions import Functions
from gradgauge.training.ledger import Ledger
from gradgauge.training.operations import Operations
from gradgauge.training.settings import Settings
from gradgauge.training.sites import Site, Sites

_SECONDS_BETWEEN_LINES = 5
_COMPILED = "Code under torch.compile ran eagerly while watched, so its kernels are not checked."
_OTHER_THREAD = "the script trains on another Python thread, whose operations the audit cannot see"
_running = threading.Lock()


class Auditor:
    """`deliver` gets the run after each watched step, and a complete one at the end."""

    def __init__(self, settings: Settings, deliver: Callable[[store.Run], None]) -> None:
        self._settings, self._deliver = settings, deliver
        listed = [KnownFailure("it is listed as known", (name,)) for name in settings.known]
        self._ledger = Ledger([*find_project().known_failures, *listed])
        self._sites, self._out = Sites(), Path(settings.out).absolute()
        self._operations = Operations(
            self._ledger, self._sites, settings.first, self._show_progress
        )
        self._state = self._operations.state
        self._capturer = Capturer(settings.save_inputs, self._out)
        self._steps = WeakKeyDictionary[Any, int]()  # Of each optimizer, so far.
        self._outermost: list[Any] = []  # One optimizer's step may call another's, or its own.
        self._hooks, self._while_watching = ExitStack(), ExitStack()
        self._phases, self._last_line = set[str](), time.monotonic()
        self._entered = self._finished = False

    def __enter__(self) -> Self:
        if not _running.acquire(blocking=False):
            raise UsageError("another audit is running in this process")
        self._hooks.callback(_running.release)
        remove_stored_commands()
        self._thread = threading.current_thread()
        functions = Functions(self._ledger, self._sites, self._is_audited)
        self._hooks.enter_context(intercepting_functions(functions.intercept))
        self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self._hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
        self._begin(1)
        return self

    def __exit__(self, *_: object) -> None:
        with self._hooks:
            self._finish()

    def _is_audited(self) -> bool:
        ours = threading.current_thread().name.startswith("gradgauge")
        return self._ledger.active and not ours and innermost_mode() is not None

    def _doubt_if_on_another_thread(self) -> None:
        thread, problems = threading.current_thread(), self._ledger.problems
        other = thread is not self._thread and not thread.name.startswith("gradgauge")
        if (
            self._ledger.active
            and other
            and not self._is_audited()
            and _OTHER_THREAD not in problems
        ):
            problems.append(_OTHER_THREAD)

    def _backward(self, outputs: Any, run: Callable[[], Any]) -> Any:
        self._doubt_if_on_another_thread()
        return self._state.around_backward(outputs, run) if self._is_audited() else run()

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if self._ledger.forked or self._finished:
            return
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        self._state.note_weights(weights)
        self._doubt_if_on_another_thread()
        if not self._outermost and self._ledger.active:
            if self._steps.get(optimizer, 0) >= self._settings.last:
                self._finish()  # Another optimizer takes fewer steps.
                return
            self._operations.stepping = True
            self._sites.note_state(optimizer)
            self._capturer.of_optimizer(optimizer)
            self._state.check_weights(site := self._sites.here(stepping=True))
            # GradScaler calls a fused optimizer even in a step that it skips.
            if getattr(optimizer, "found_inf", None) is None:
                self._state.check_gradients(weights, site)
        self._outermost.append(optimizer)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if (
            self._ledger.forked
            or not self._outermost
            or (self._outermost.pop() and self._outermost)
        ):
            return
        if self._ledger.active:
            self._state.check_weights(self._sites.here(stepping=True), optimizer)
        self._operations.stepping = False
        self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        if min(self._steps.values()) >= self._settings.last:
            self._finish()
        elif (step := max(self._steps.values()) + 1) > self._ledger.step and not self._finished:
            if self._ledger.watching and step <= self._settings.last:
                self._operations.non_finite.settle()
                self._sites.forget_graph()
                self._deliver(self._run([]))
            self._begin(min(step, self._settings.last))
        self._switch_mode()

    def _begin(self, step: int) -> None:
        self._ledger.begin_step(step)
        if step >= self._settings.first and not self._ledger.watching:
            self._ledger.watching = True
            enter = self._while_watching.enter_context
            with suppress(RuntimeError):  # As inside compiled code. Only `fullgraph` needs this.
                enter(torch.compiler.set_stance("force_eager"))
            enter(intercepting_backward(self._backward))
            enter(modules.register_module_forward_pre_hook(self._enter_module))
            enter(modules.register_module_forward_hook(self._leave_module, always_call=True))
        self._switch_mode()

    def _switch_mode(self) -> None:
        """It must wait while another mode is on top, or autograd would undo the change."""
        if threading.current_thread() is not self._thread or running_node() is not None:
            return
        if self._ledger.watching and not self._entered:
            self._entered = bool(self._operations.__enter__())  # type: ignore[no-untyped-call]
        elif not self._ledger.watching and innermost_mode() is self._operations:
            self._operations.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def _enter_module(self, module: nn.Module, args: Any) -> None:
        path = self._sites.enter(module)
        if self._is_audited():
            self._state.note_weights(module.parameters(recurse=False))
        elif torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters(False)):
            self._doubt_if_on_another_thread()
        if self._settings.save_inputs and self._ledger.active:
            self._capturer.of_module(path, module, args, keywords_of_hooked_call())

    def _leave_module(self, *_: Any) -> None:
        self._sites.leave()

    def _finish(self) -> None:
        watched, self._ledger.watching = self._ledger.watching, False
        self._switch_mode()
        if self._finished or self._ledger.forked:
            return
        self._finished = True
        self._while_watching.close()
        with suppress(RuntimeError):  # A card that has failed cannot be read.
            if watched:
                self._state.check_weights(Site("optimizer", "", "", ""))
        self._operations.non_finite.settle()
        self._deliver(self._run([]))  # A kernel may crash on a smaller case.
        devices = [device for device in self._operations.devices.values() if device]
        states = [(device, device.random_state()) for device in devices if not device.fault()]
        with random_state_kept():
            notes = self._ledger.save_failures(self._out)
        for device, state in states:
            device.set_random_state(state)
        self._ledger.close()
        run = self._run(notes)
        run.complete = True
        self._deliver(run)

    def _run(self, notes: list[str]) -> store.Run:
        settings, ledger = self._settings, self._ledger
        taken = max(self._steps.values(), default=0)
        notes = [*notes, *self._capturer.notes(), *[_COMPILED] * self._sites.compiled]
        problems = [f"no module that ran is named {name!r}" for name in self._capturer.unmatched()]
        summary = {"first": settings.first, "last": settings.last, "taken": taken}
        facts = {"phases": sorted(self._phases), "problems": [*ledger.problems[:1], *problems]}
        described = {n: each.description() for n, each in self._operations.devices.items() if each}
        environment = {
            "audit": summary | facts | ledger.counts,
            "accelerators": {name: found for name, found in described.items() if found},
            "notes": notes,
        }
        return store.Run(environment, ledger.results(), command="audit")

    def _show_progress(self, site: Site) -> None:
        self._phases.add(site.phase)
        ledger, now = self._ledger, time.monotonic()
        if ledger.position == 1 or now > self._last_line + _SECONDS_BETWEEN_LINES:
            self._last_line = now
            print(
                f"[audit] step {ledger.step} of {self._settings.last}, {site.phase}: "
                f"call {ledger.position:,}",
                file=sys.stderr,
                flush=True,
            )
