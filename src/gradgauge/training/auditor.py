"""An audit from start to end."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from torch import nn

from gradgauge.core.seeds import random_state_kept
from gradgauge.core.torch_internals import intercepting_functions
from gradgauge.declarations.known_failures import KnownFailure
from gradgauge.declarations.project import find_project
from gradgauge.reproducing.scripts import remove_stored_commands
from gradgauge.results import store
from gradgauge.training.functions import Functions
from gradgauge.training.ledger import Ledger
from gradgauge.training.operations import Operations
from gradgauge.training.settings import Settings
from gradgauge.training.sites import Site, weights_of
from gradgauge.training.watcher import Watcher

_SECONDS_BETWEEN_LINES = 5
_COMPILED = "Code under torch.compile ran eagerly while watched, so its kernels are not checked."


class Auditor(Watcher):
    """`deliver` gets the run after each watched step, and a complete one at the end."""

    noun = "audit"

    def __init__(self, settings: Settings, deliver: Callable[[store.Run], None]) -> None:
        listed = [KnownFailure("it is listed as known", (name,)) for name in settings.known]
        self._ledger, self._deliver = Ledger([*find_project().known_failures, *listed]), deliver
        super().__init__(settings, self._ledger)
        self.mode = self._operations = Operations(
            self._ledger, self.sites, settings.first, self._show_progress
        )
        self._state = self._operations.state
        self._phases, self._last_line = set[str](), time.monotonic()

    def __enter__(self) -> Self:
        super().__enter__()
        remove_stored_commands()
        return self

    def on_start(self) -> None:
        functions = Functions(self._ledger, self.sites, self.is_watched)
        self.while_watching.enter_context(intercepting_functions(functions.intercept))

    def on_enter(self, path: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._state.note_weights(module.parameters(recurse=False))

    def on_backward(self, roots: Any, run: Callable[[], Any]) -> Any:
        return self._state.around_backward(roots, run)

    def before_any_step(self, optimizer: Any) -> None:
        self._state.note_weights(weights_of(optimizer))

    def before_step(self, optimizer: Any) -> None:
        self._state.check_weights(site := self.sites.here(stepping=True))
        # GradScaler calls a fused optimizer even in a step that it skips.
        if getattr(optimizer, "found_inf", None) is None:
            self._state.check_gradients(weights_of(optimizer), site)

    def after_step(self, optimizer: Any) -> None:
        self._state.check_weights(self.sites.here(stepping=True), optimizer)

    def between_steps(self) -> None:
        self._operations.non_finite.settle()
        self._deliver(self._run([]))

    def on_finish(self, was_watching: bool) -> None:
        with suppress(RuntimeError):  # A card that has failed cannot be read.
            if was_watching:
                self._state.check_weights(Site("optimizer", "", "", ""))
        self._operations.non_finite.settle()
        self._deliver(self._run([]))  # A kernel may crash on a smaller case.
        devices = [device for device in self._operations.devices.values() if device]
        states = [(device, device.random_state()) for device in devices if not device.fault()]
        with random_state_kept():
            notes = self._ledger.save_failures(self.out)
        for device, state in states:
            device.set_random_state(state)
        self._ledger.close()
        run = self._run(notes)
        run.complete = True
        self._deliver(run)

    def _run(self, notes: list[str]) -> store.Run:
        settings, ledger = self.settings, self._ledger
        notes = [*notes, *self.capturer.notes(), *[_COMPILED] * self.sites.compiled]
        summary = {"first": settings.first, "last": settings.last, "taken": self.taken}
        problems = [*ledger.problems[:1], *self.capturer.problems()]
        facts = {"phases": sorted(self._phases), "problems": problems}
        environment = {
            "audit": summary | facts | ledger.counts,
            "accelerators": self._operations.devices.descriptions(),
            "notes": notes,
        }
        return store.Run(environment, ledger.results(), command="audit")

    def _show_progress(self, site: Site) -> None:
        self._phases.add(site.phase)
        ledger, now = self._ledger, time.monotonic()
        if ledger.position == 1 or now > self._last_line + _SECONDS_BETWEEN_LINES:
            self._last_line = now
            print(
                f"[audit] step {ledger.step} of {self.settings.last}, {site.phase}: "
                f"call {ledger.position:,}",
                file=sys.stderr,
                flush=True,
            )
