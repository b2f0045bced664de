"""One step of an optimizer against the oracle's, from the very same weights and state.

Errors then cannot add up or feed back. So this is the sharper check for a declared routine, and the
only one left where rounding alone sends two right paths apart.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import named_leaves
from gradgauge.core.tensors import identical
from gradgauge.core.torch_internals import map_tensors
from gradgauge.declarations.routine import Evaluation
from gradgauge.numerics.arithmetic import uncompiled
from gradgauge.numerics.checks import Check, worst
from gradgauge.numerics.oracle import Result
from gradgauge.subjects.optimizer.reference import Reference, Standard, weights_of
from gradgauge.subjects.optimizer.resuming import Checkpoint
from gradgauge.subjects.optimizer.stepping import Setup, Stepper

_SINGLE_STEPS = "single steps"
_MOST_STEPS, _LATEST = 5, 100


def check_one_step(
    standard: Standard, stepper: Stepper, dtype: torch.dtype, most_runs: float
) -> list[Check]:
    """Take the variant's next step, and judge its weights and the state that it leaves."""
    start, state = _on_host((stepper.weights, stepper.optimizer.state_dict()))
    stop = stepper.taken + 1

    def take_over(setup: Setup) -> Stepper:
        return Checkpoint(stop - 1, start, _on_host(state)).resumed(setup)

    def read(oracle: Stepper) -> dict[str, Tensor]:
        return weights_of(oracle) | _state_entries(oracle)

    reference = Reference(standard, start, [stop], take_over, read)
    stepper.step(watch=True)
    checks = [
        reference.judge("one step", stepper.weights, most_runs=most_runs),
        *_judge_state(reference, stepper, most_runs),
    ]
    if (judge := standard.routine.judge) is not None:
        oracle, weights = reference.stepper, [weight.cpu() for weight in stepper.weights]
        expected = [(param.detach(), oracle.optimizer.state[param]) for param in oracle.params]
        checks += judge(Evaluation({}, standard.oracle.options, dtype, weights, expected))
    return [replace(check, detail=f"at step {stop}, {check.detail}") for check in checks]


def check_single_steps(standard: Standard, subject: Setup, stops: Sequence[int]) -> Check:
    """Judge a few of these steps, for an optimizer that has not promised to share its state."""
    stops = ([stop for stop in stops if stop <= _LATEST] or stops[:1])[-_MOST_STEPS:]
    stepper, checks = Stepper(subject), []
    at_first = [dict(group) for group in stepper.optimizer.param_groups]
    if _state_layout(subject, stops[0]) != _state_layout(standard.oracle, stops[0]):
        return _unchecked("the oracle keeps another kind of state")
    for stop in stops:
        stepper.advance_to(stop - 1)
        try:
            checkpoint, start = Checkpoint.of(stepper), _on_host(stepper.weights)
            with uncompiled():
                reference = Reference(standard, start, [stop], partial(_twin, checkpoint, at_first))
            own = copy.deepcopy(checkpoint).resumed(subject).advance_to(stop)
        except Exception:
            return _unchecked("the oracle cannot take over its state")
        if not identical(own, weights := stepper.advance_to(stop)):
            return _unchecked("its state_dict does not hold all of its state")
        check = reference.judge(_SINGLE_STEPS, weights)
        checks.append(replace(check, detail=f"at step {stop}, {check.detail}"))
        if not check.passed:
            break
    return worst(checks)


def _judge_state(reference: Reference, variant: Stepper, most_runs: float) -> Iterator[Check]:
    """Judge the entries that both the variant and the oracle keep."""
    oracle, tolerance = reference.path[variant.taken].oracle, reference.standard.tolerance
    for name, got in _state_entries(variant).items():
        if name in oracle.exact and got.shape == oracle.exact[name].shape:
            check = oracle.judge(Result(name, got, tolerance=tolerance, most_runs=most_runs))
            detail = f"{name}{' ' * (not got.dim())}{check.detail}"
            yield replace(check.without_errors(), quantity="state", detail=detail)


def _state_entries(stepper: Stepper) -> dict[str, Tensor]:
    return {
        f"{name}[{index}]": entry.cpu()
        if isinstance(entry, Tensor)
        else torch.tensor(entry, dtype=torch.float64)
        for index, state in stepper.optimizer.state_dict()["state"].items()
        for name, entry in state.items()
        if isinstance(entry, int | float)
        or (isinstance(entry, Tensor) and entry.is_floating_point())
    }


def _twin(checkpoint: Checkpoint, at_first: list[dict[str, Any]], setup: Setup) -> Stepper:
    """Take from the groups only what has changed, since the subject's options may be wrong."""
    checkpoint = copy.deepcopy(checkpoint)
    own = Stepper(setup, checkpoint.weights, checkpoint.taken).optimizer.param_groups
    saved = checkpoint.state.get("param_groups", ())
    for now, then, theirs in zip(saved, at_first, own, strict=False):
        options = (
            key for key in theirs if key != "params" and identical(now.get(key), then.get(key))
        )
        now.update({key: theirs[key] for key in options})
    return checkpoint.resumed(setup)


def _state_layout(setup: Setup, steps: int) -> list[tuple[str, Any]]:
    with uncompiled():
        stepper = Stepper(setup)
        stepper.advance_to(steps)
    states = [each for each in getattr(stepper.optimizer, "state", {}).values() if each]
    entries = named_leaves("state", states).items()
    return sorted((name, tuple(getattr(x, "shape", ()))) for name, x in entries)


def _on_host(tree: Any) -> Any:
    return map_tensors(lambda x: x.to("cpu", copy=True), tree)


def _unchecked(reason: str) -> Check:
    return Check.unchecked(_SINGLE_STEPS, f"rounding alone sends the paths apart, and {reason}")
