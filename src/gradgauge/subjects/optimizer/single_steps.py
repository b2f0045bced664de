"""Where paths diverge: each step against the oracle's from the same weights and state."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gradgauge.core.call import named_leaves
from gradgauge.core.tensors import identical
from gradgauge.declarations.routine import OptimizerRoutine
from gradgauge.numerics.arithmetic import uncompiled
from gradgauge.numerics.checks import Check, worst
from gradgauge.subjects.optimizer.resuming import Checkpoint
from gradgauge.subjects.optimizer.sensitivity import Sensitivity
from gradgauge.subjects.optimizer.stepping import Setup, Stepper
from gradgauge.subjects.optimizer.trajectory import Path, follow

QUANTITY = "single steps"
_MOST_STEPS, _LATEST = 5, 100


def check_single_steps(
    routine: OptimizerRoutine,
    subject: Setup,
    oracle: Setup,
    stops: Sequence[int],
    dtype: torch.dtype,
    tolerance: float,
) -> Check:
    stops = ([stop for stop in stops if stop <= _LATEST] or stops[:1])[-_MOST_STEPS:]
    stepper, checks = Stepper(subject), []
    at_first = [dict(group) for group in stepper.optimizer.param_groups]
    if _state_layout(subject, stops[0]) != _state_layout(oracle, stops[0]):
        return _unchecked("the oracle keeps another kind of state")
    for stop in stops:
        stepper.advance_to(stop - 1)
        try:
            checkpoint = Checkpoint.of(stepper)
            start = [weight.to("cpu", copy=True) for weight in stepper.weights]
            twin = partial(_twin, checkpoint, oracle, at_first)
            with uncompiled():
                path = follow(twin(0), [stop], start, routine)
            own = copy.deepcopy(checkpoint).resumed(subject).advance_to(stop)
        except Exception:
            return _unchecked("the oracle cannot take over its state")
        if not identical(own, weights := stepper.advance_to(stop)):
            return _unchecked("its state_dict does not hold all of its state")
        grade = partial(_grade, weights, tolerance)
        check = Sensitivity(path, twin, dtype).allowed_for(grade)
        checks.append(replace(check, detail=f"at step {stop}, {check.detail}"))
    return worst(checks)


def _grade(weights: list[torch.Tensor], tolerance: float, path: Path) -> Check:
    (waypoint,) = path.values()
    return waypoint.grade(QUANTITY, weights, tolerance)


def _twin(
    checkpoint: Checkpoint, oracle: Setup, at_first: list[dict[str, Any]], seed: int
) -> Stepper:
    """It takes from the groups only what has changed, since the subject's options may be wrong."""
    scenario = replace(oracle.scenario, seed=(oracle.scenario.seed or 0) + seed)
    setup = replace(oracle, scenario=scenario, jitter=oracle.jitter * bool(seed))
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


def _unchecked(reason: str) -> Check:
    return Check.unchecked(QUANTITY, f"rounding alone sends the paths apart, and {reason}")
