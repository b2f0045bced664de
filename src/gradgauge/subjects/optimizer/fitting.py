"""Fitting a workload to what the optimizer takes."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from gradgauge.core.call import Call
from gradgauge.declarations.scenario import Scenario, Usage
from gradgauge.subjects.optimizer import probing
from gradgauge.subjects.optimizer.stepping import Setup, step_count

_OTHER_RATES = 0.25, 0.5
_ITERATES, _FEW_STEPS = 4, 5


def why_not(scenario: Scenario, usage: Usage, device: str) -> str:
    """Empty if the scenario can be played with this optimizer."""
    dense = usage["gradients"] == "dense"
    special = scenario.gradient_layout is not None or scenario.overflows or scenario.sparse
    reasons = {
        "it makes its own groups": scenario.groups and not usage["takes_groups"],
        "it takes no learning rate": scenario.tensor_rate and not usage.get("takes_rate"),
        "this needs an optimizer that takes dense gradients and no closure": not dense
        and (special or scenario.study == "sharding"),
        "sharding is checked on the CPU only": scenario.study == "sharding" and device != "cpu",
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def in_its_shapes(call: Call, usage: Usage) -> Call:
    """An optimizer for matrices keeps the convolutions if it takes them."""

    def shaped(x: Tensor) -> Tensor:
        if x.dim() == 2 or (x.dim() == 4 and usage["convolutions"]):
            return x
        return x.flatten(1) if x.dim() > 2 else x.reshape(1, x.numel())

    names = {"weights", "grads"} & call.inputs.keys() if usage["matrices"] else ()
    return call.replacing(call.inputs | {n: list(map(shaped, call.inputs[n])) for n in names})


def iterates(usage: Usage) -> bool:
    return usage.get("evaluations", 1) >= _ITERATES


def with_one_loss(call: Call, usage: Usage) -> Call:
    """A step that iterates by itself, as that of L-BFGS does, needs a loss that stays the same.

    A few such steps find its minimum, and more would change nothing.
    """
    if not iterates(usage) or "history" not in call.inputs:
        return call
    call = first_steps(call, min(step_count(call), _FEW_STEPS))
    history = [x[:1].expand_as(x) for x in call.inputs["history"]]
    return call.replacing(call.inputs | {"history": history})


def first_steps(call: Call, steps: int) -> Call:
    return call.replacing(call.inputs | {"history": [x[:steps] for x in call.inputs["history"]]})


def with_groups(call: Call, scenario: Scenario, usage: Usage, setups: Sequence[Setup]) -> Call:
    """Each group gets two weights. The last differs in all that it can, and the others in `lr`."""
    pairs = [[index, index + 1] for index in range(0, len(call.inputs["weights"]), 2)]
    groups: list[dict[str, object]] = [{"params": indices} for indices in pairs]
    if scenario.groups == "empty":
        groups.insert(1, {"params": []})
    elif "rate" in usage:
        for group, share in zip(groups[1:], _OTHER_RATES, strict=False):
            group["lr"] = share * usage["rate"]
    groups[-1] |= probing.group_options(setups, scenario.group_options)
    return replace(call, state={"param_groups": groups})
