"""What torch's optimizers offer beyond their steps. To lack one of these is only a warning."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace

from gradgauge.core.errors import describe
from gradgauge.core.tensors import identical
from gradgauge.numerics.checks import Check
from gradgauge.subjects.optimizer.run import Run
from gradgauge.subjects.optimizer.stepping import Stepper


def check_conventions(run: Run) -> Iterator[Check]:
    for name, convention in _CONVENTIONS.items():
        stepper = Stepper(run.stepper.setup)
        stepper.advance_to(2)
        try:
            lack = convention(stepper)
        except Exception as error:
            lack = f"it raises {describe(error)}"
        yield Check(name, 0.0, remark=lack or None)


def _printing(stepper: Stepper) -> str:
    return "" if repr(stepper.optimizer) else "it prints as nothing"


def _hooks(stepper: Stepper) -> str:
    called: list[str] = []
    stepper.optimizer.register_step_pre_hook(lambda *_: called.append("before"))
    stepper.optimizer.register_step_post_hook(lambda *_: called.append("after"))
    stepper.step()
    return "" if called[:1] + called[-1:] == ["before", "after"] else "a step does not run them"


def _copying(stepper: Stepper) -> str:
    for param in stepper.params:
        param.grad = None
    twin = Stepper(stepper.setup, stepper.weights, stepper.taken)
    twin.params, twin.optimizer = copy.deepcopy((stepper.params, stepper.optimizer))
    same = identical(twin.advance_to(4), stepper.advance_to(4))
    return "" if same else "a copy takes other steps"


def _negative_rate(stepper: Stepper) -> str:
    try:
        Stepper(replace(stepper.setup, options={**stepper.setup.options, "lr": -1.0}))
    except (ValueError, AssertionError, TypeError):
        return ""
    return "the constructor accepts one"


_CONVENTIONS: dict[str, Callable[[Stepper], str]] = {
    "repr": _printing,
    "step hooks": _hooks,
    "deepcopy": _copying,
    "negative learning rate": _negative_rate,
}
