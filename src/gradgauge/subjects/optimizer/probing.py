"""Finding out, by trying, how an optimizer must be driven."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

import torch

from gradgauge.core.call import Call
from gradgauge.core.errors import Unavailable, explain
from gradgauge.core.tensors import identical
from gradgauge.declarations.scenario import Gradients, Scenario, Usage
from gradgauge.declarations.variant import Variant
from gradgauge.numerics.arithmetic import uncompiled
from gradgauge.subjects.optimizer import building
from gradgauge.subjects.optimizer.stepping import Setup, Stepper

_STEPS = 5
SHAPES: dict[bool, list[tuple[int, ...]]] = {False: [(16,), (8, 8)], True: [(1, 16), (8, 8)]}
_HINT = "If it needs groups of its own, give a function that takes a `model` and returns it"


def probe(variants: Sequence[Variant], options: Mapping[str, Any]) -> Usage:
    """The last variant is the oracle."""
    with uncompiled(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        refusal: Usage = {}
        built = True
        for matrices, gradients in itertools.product((False, True), get_args(Gradients)):
            scenario, setups = Scenario(gradients=gradients, seed=0), []
            try:
                for variant in variants:
                    setups.append(Setup(variant.load(), rehearsal(SHAPES[matrices]), options))
                    setups[-1] = replace(setups[-1], scenario=scenario)
                    built = False
                    stepper, built = Stepper(setups[-1]), True
                    stepper.advance_to(_STEPS)
            except (Exception, SystemExit) as error:
                refusal = refusal or _refusal(variant, error, built)
            else:
                groups = all(building.takes_groups(each.resolved()) for each in variants)
                usage = _details(setups, matrices)
                usage.update({"gradients": gradients, "matrices": matrices, "takes_groups": groups})
                return usage
        return refusal


def rehearsal(shapes: Sequence[Sequence[int]]) -> Call:
    generator = torch.Generator().manual_seed(0)
    weights = [0.02 * torch.randn(shape, generator=generator) for shape in shapes]
    history = [0.01 * torch.randn(_STEPS, w.numel(), generator=generator) for w in weights]
    return Call(kwargs={"weights": weights, "history": history})


def runs(setup: Setup) -> bool:
    with suppress(Exception):
        setup.run()
        return True
    return False


def group_options(setups: Sequence[Setup], candidates: Mapping[str, Any]) -> dict[str, Any]:
    """As many of the candidates as each group keeps for itself, and as go together."""
    chosen: dict[str, Any] = {}

    def groups(setup: Setup, options: Mapping[str, Any]) -> dict[str, Any]:
        stepper = Stepper(replace(setup, options={**setup.options, **options}))
        found = dict(stepper.optimizer.param_groups[0], params=None)
        stepper.advance_to(2)
        return found

    for name, value in candidates.items():
        with suppress(Exception), uncompiled():
            pairs = [
                (groups(each, chosen), groups(each, chosen | {name: value})) for each in setups
            ]
            if all(name in old and identical(old | {name: value}, new) for old, new in pairs):
                chosen[name] = value
    return chosen


def _details(setups: list[Setup], matrices: bool) -> Usage:
    oracle, convolution = setups[-1], rehearsal([(8, 4, 3, 3)])
    reseeded = replace(oracle, scenario=replace(oracle.scenario, seed=1))
    (stepper := Stepper(oracle)).step()
    usage: Usage = {
        "evaluations": max(len(stepper.closure_calls), 1),
        "oracle_dtype": "float64" if runs(replace(oracle, dtype=torch.float64)) else "float32",
        "random": not identical(oracle.run(), reseeded.run()),
        "convolutions": not matrices or runs(replace(oracle, call=convolution)),
    }
    if isinstance(
        rate := Stepper(oracle).optimizer.param_groups[0].get("lr"), int | float | torch.Tensor
    ):
        usage["rate"] = float(rate)
        with_rate = (replace(each, options={**each.options, "lr": float(rate)}) for each in setups)
        usage["takes_rate"] = all(map(runs, with_rate))
    return usage


def _refusal(variant: Variant, error: BaseException, built: bool) -> Usage:
    name = variant.target if isinstance(variant.target, str) else variant.name
    if isinstance(error, Unavailable):
        return {"refusal": f"cannot drive {name}: {error}", "on_purpose": True}
    hint = f". {_HINT}" * (not built and "keyword" not in str(error))
    stage = "a step" if built else "constructing it"
    return {
        "refusal": f"cannot drive {name}: {stage} raises {explain(error)}{hint}",
        "on_purpose": not built or building.is_refusal(error),
    }
