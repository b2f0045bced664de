"""An audit from start to end."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from torch import Tensor, nn

from gradgauge.core.call import Call
from gradgauge.core.errors import explain
from gradgauge.core.seeds import random_state_kept
from gradgauge.core.torch_internals import intercepting_compilation, intercepting_functions
from gradgauge.declarations.known_failures import KnownFailure
from gradgauge.declarations.project import find_project
from gradgauge.numerics.arithmetic import uncompiled
from gradgauge.numerics.checks import Check
from gradgauge.reproducing.recorded import RecordedCall
from gradgauge.reproducing.scripts import remove_stored_commands
from gradgauge.results import store
from gradgauge.training.functions import Functions
from gradgauge.training.ledger import Ledger
from gradgauge.training.operations import Operations
from gradgauge.training.regions import Regions
from gradgauge.training.sentinel import Sentinel
from gradgauge.training.settings import Settings
from gradgauge.training.sites import Site, weights_of
from gradgauge.training.unseen_steps import UnseenSteps
from gradgauge.training.watcher import Watcher

_SECONDS_BETWEEN_LINES = 5


class Auditor(Watcher):
    """`deliver` gets the run after each watched step, and a complete one at the end."""

    noun = "audit"

    def __init__(self, settings: Settings, deliver: Callable[[store.Run], None]) -> None:
        listed = [KnownFailure("it is listed as known", (name,)) for name in settings.known]
        steps = 1 if settings.until_nan else settings.last - settings.first + 1
        self._ledger = Ledger([*find_project().known_failures, *listed], steps)
        if settings.until_nan:
            settings = replace(settings, first=sys.maxsize, last=sys.maxsize)
        super().__init__(settings, self._ledger)
        self.mode = self._operations = Operations(self._ledger, self.sites, self._show_progress)
        self._state, self._deliver = self._operations.state, deliver
        self._unseen = UnseenSteps(self._ledger, self.sites, self._operations.written)
        self._sentinel: Sentinel | None = None
        self._phases, self._last_line = set[str](), time.monotonic()

    def __enter__(self) -> Self:
        super().__enter__()
        remove_stored_commands()
        regions = Regions(self._ledger, self.sites, self.is_watched)
        self.hooks.enter_context(intercepting_compilation(regions.compile))
        if self.settings.until_nan:
            self._sentinel = Sentinel(self._repeat_the_step)
            self.hooks.callback(self._sentinel.hooks.close)
        return self

    def on_start(self) -> None:
        self._state.first = self.settings.first
        functions = Functions(self._ledger, self.sites, self.is_watched)
        self.while_watching.enter_context(intercepting_functions(functions.intercept))

    def on_enter(self, path: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._state.note_weights(module.parameters(recurse=False))

    def on_backward(self, roots: Any, run: Callable[[], Any]) -> Any:
        return self._state.around_backward(roots, run)

    def before_any_step(self, optimizer: Any) -> None:
        self._state.note_weights(weights := weights_of(optimizer))
        skipped = bool(getattr(optimizer, "found_inf", False)) if self._sentinel else False
        if self._sentinel and self._sentinel.has_a_bad_gradient(() if skipped else weights):
            self._repeat_the_step(weights=weights)

    def before_step(self, optimizer: Any) -> None:
        self._unseen.before(optimizer)
        self._state.check_weights(site := self.sites.here(stepping=True))
        # GradScaler calls a fused optimizer even in a step that it skips.
        if getattr(optimizer, "found_inf", None) is None:
            self._state.check_gradients(weights_of(optimizer), site)

    def after_step(self, optimizer: Any) -> None:
        self._unseen.after(optimizer)
        self._state.check_weights(self.sites.here(stepping=True), optimizer)

    def between_steps(self) -> None:
        self._operations.non_finite.settle()
        self._deliver(self._run([]))

    def on_finish(self, was_watching: bool) -> None:
        with suppress(RuntimeError):  # A card that has failed cannot be read.
            if was_watching or self._sentinel:
                self._state.check_weights(Site("optimizer", "", "", ""))
        self._operations.non_finite.settle()
        if self._sentinel and self.taken and not self._ledger.results():
            case = RecordedCall("loss and gradients", "", "operation", "cpu", "", Call())
            finite = Check("finite", 0.0, error=0.0)
            self._ledger.add(self._ledger.entry(case, Site("backward", "", "", ""), finite))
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

    def _repeat_the_step(self, loss: Tensor | None = None, weights: Sequence[Tensor] = ()) -> None:
        """Audit the step whose loss or gradients the sentinel has found not to be finite."""
        sentinel, self._sentinel = self._sentinel, None
        if sentinel is None:
            return
        sentinel.hooks.close()
        self.settings = replace(self.settings, first=(step := self.taken + 1), last=step)
        print(f"[audit] step {step} is not finite, and is repeated", file=sys.stderr, flush=True)
        self.begin(step)
        try:
            with uncompiled():
                sentinel.repeat()
        except Exception as error:  # The script must go on.
            self._ledger.doubt(f"step {step} could not be repeated: {explain(error)}")
        self._state.unseen = (
            "code that was not repeated, or from an input that has been overwritten. "
            f"--steps {step}-{step} audits all of that step"
        )
        site = self.sites.here(stepping=False)
        if loss is not None:
            self._state.blame_loss(loss, site)
        self._state.check_weights(site)
        self._state.check_gradients(weights, site._replace(phase="backward"))
        self.finish()

    def _run(self, notes: list[str]) -> store.Run:
        settings, ledger = self.settings, self._ledger
        notes = [*notes, *self.capturer.notes()]
        summary = {"first": settings.first, "last": settings.last, "taken": self.taken}
        if settings.until_nan:
            finite = self._sentinel is not None and not any(
                r.fails_the_run for r in ledger.results()
            )
            summary |= {"until_nan": True, "stayed_finite": finite}
            summary |= dict.fromkeys(("first", "last"), self.taken) if self._sentinel else {}
        problems = [*ledger.problems[:1], *self.capturer.problems()]
        facts = {"phases": sorted(self._phases), "problems": problems}
        environment = {
            "audit": summary | facts | ledger.counts | ledger.coverage(),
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
