"""A recording from start to end."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.core.errors import command_failure
from gradgauge.core.torch_internals import (
    constant_factor,
    observing_clipping,
    running_node,
    without_modes,
)
from gradgauge.results.recordings import Point, Stored
from gradgauge.training.recording import collectives
from gradgauge.training.recording.activations import Activations
from gradgauge.training.recording.health import Examiner
from gradgauge.training.recording.parameters import SHARDED, Parameters
from gradgauge.training.recording.shadows import Trail
from gradgauge.training.recording.twin import Twin
from gradgauge.training.settings import Settings
from gradgauge.training.watcher import Watch, Watcher

_COMPILED = (
    "Code under torch.compile ran eagerly while it was recorded. `audit` checks it compiled."
)
_ALONE = (
    "not every rank was recorded. Start the job with `torchrun --no-python gradgauge record`, "
    "and not from within the script"
)


class Recorder(Watcher):
    """`deliver` gets the recording once, at its end.

    A recorded step lasts until the next batch is drawn or used, so it has every optimizer's step.
    """

    noun = "recording"

    def __init__(self, settings: Settings, deliver: Callable[[Stored], None]) -> None:
        super().__init__(settings, Watch())
        self.mode = self._twin = Twin(self.watch, self.sites, settings.known)
        self._deliver, self._examiner, self._ranks = deliver, Examiner(), 1
        self._parameters = Parameters(self._twin, self._examiner)
        self._activations = Activations(self._twin, self._examiner, self._guarded)
        self._has_stepped = False

    def on_start(self) -> None:
        with suppress(RuntimeError):  # As inside compiled code. Only `fullgraph` needs this.
            self.while_watching.enter_context(torch.compiler.set_stance("force_eager"))
        clipping = self._guarded(self._parameters.clipping)
        self.while_watching.enter_context(observing_clipping(clipping))

    def on_enter(self, path: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._guarded(self._enter)(path, module, args, kwargs, torch.is_grad_enabled())

    def on_leave(self, path: str, output: Any) -> None:
        self._guarded(self._activations.leave)(path, output)

    def on_backward(self, roots: Any, run: Callable[[], Any]) -> Any:
        if running_node() is not None:  # A checkpoint's own pass, within the real one.
            return run()
        self._guarded(self._before_backward)(roots)
        returned = run()
        if not returned:  # torch.autograd.grad accumulates nothing.
            self._twin.draws.end_pass()
            self._guarded(self._parameters.after_backward)(self._twin.here())
        return returned

    def before_step(self, optimizer: Any) -> None:
        self._twin.in_python = Trail()  # What was read for a log does not reach the optimizer.
        self._guarded(self._parameters.before_step)(optimizer)

    def after_step(self, optimizer: Any) -> None:
        self._guarded(self._parameters.after_step)(optimizer)
        self._guarded(self._twin.draws.restore_the_generator)()
        self._twin.step.number = self.steps.get(optimizer, 0) + 1
        self._ranks, self._has_stepped = collectives.ranks(), True
        number, last = self._twin.step.number, self.settings.last
        print(f"[record] step {number} of {last}", file=sys.stderr, flush=True)

    def on_finish(self, was_watching: bool) -> None:
        with without_modes():
            self._twin.draws.restore_the_generator()
        self._twin.shadows.clear()
        steps = [*self._twin.done, *[self._twin.step] * bool(self._twin.step.number)]
        problems = [_ALONE] * self._twin.collectives.failed
        problems += [SHARDED] * self._parameters.has_sharded
        problems += [*self.watch.problems, *self.capturer.problems()]
        environment = {
            "torch": str(torch.__version__),
            "devices": sorted(self._twin.devices),
            "accelerators": self._twin.devices.descriptions(),
            "taken": self.taken,
        }
        notes = [*self.capturer.notes(), *[_COMPILED] * self.sites.compiled]
        health = self._examiner.health(self._parameters.named)
        doubt, complete = (
            [*problems, ""][0],
            not (self.has_failed and self.taken < self.settings.last),
        )
        self._deliver(Stored(steps, health, environment, self._ranks, notes, doubt, complete))

    def _guarded(self, work: Callable[..., None]) -> Callable[..., None]:
        @wraps(work)
        def guarded(*args: Any) -> None:
            try:
                with without_modes(), torch.no_grad():
                    if self.watch.active:
                        work(*args)
            except Exception as error:  # The script must go on.
                self.watch.doubt(f"the step was not recorded: {command_failure(error)}")

        return guarded

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any, trains: bool) -> None:
        if len(self.sites.paths) == 1 and running_node() is None:
            if trains:
                self._begin_step()
                self._parameters.meet(path, module)
            self._twin.has_begun = True
            self._activations.begin_pass(path, args, kwargs, trains)
        self._activations.enter(path, args, kwargs)

    def _before_backward(self, roots: Any) -> None:
        self._begin_step()
        self._parameters.before_backward()
        twin = self._twin
        for loss in (x for x in roots if isinstance(x, Tensor) and x.numel() == 1):
            exact = float(twin.shadows.exact(loss))
            twin.step.scale = max(constant_factor(loss), 1.0)
            point = Point("loss", "the loss", twin.loss_line, (exact,), 1, size=abs(exact))
            twin.add(twin.described(replace(point, error=abs(float(loss) - exact)), loss))

    def _begin_step(self) -> None:
        self._twin.begin_step_if_due()
        if self._has_stepped:
            self._has_stepped = False
            self._parameters.begin_step()
