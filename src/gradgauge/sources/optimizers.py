"""A routine for any optimizer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.accuracy.tensors import identical
from gradgauge.declarations import histories, models, regimes
from gradgauge.declarations.hard import HardInputs, Maker
from gradgauge.declarations.routine import OptimizerRoutine
from gradgauge.declarations.variant import Variant
from gradgauge.declarations.workload import Workload
from gradgauge.drivers.stepping import Stepper, step_count
from gradgauge.errors import UsageError, explain
from gradgauge.inputs.call import Call, Inputs
from gradgauge.sources.captured import captured_workload, optimizer_inputs
from gradgauge.sources.targets import Targets, label, load_or_refuse

_TOLERANCE = 1e-5
# Of the tested dtype. Without a peer to show what is usual, there must be room for it.
_ROUNDINGS_WITH_PEER, _ROUNDINGS_ALONE = 4, 16
_COLUMNS = 8


def examine_optimizer(targets: Targets) -> bool:
    """Refuses an optimizer that gradients alone cannot drive. True if it takes only matrices."""
    try:
        _rehearse(targets, matrices=False)
    except UsageError as refusal:
        try:
            _rehearse(targets, matrices=True)
        except UsageError:
            raise refusal from None
        return True
    return False


def declare_optimizer(
    targets: Targets, matrices: bool, tensors: Mapping[str, Tensor] | None = None
) -> OptimizerRoutine:
    def of(shapes: Callable[[], models.Shapes]) -> Maker:
        return partial(_shaped, models.random_parameters(shapes), matrices)

    options = targets.options
    workloads = [
        Workload("1000x256", of(models.many_small), options),
        Workload("resnet50", of(models.resnet50), options, threaded=True),
        Workload("gpt2", of(models.gpt2_small), options, tier="large"),
    ]
    if tensors:
        inputs = _shaped(lambda _: optimizer_inputs(tensors), matrices, torch.Generator())
        workloads = [captured_workload(inputs, options)]
    return OptimizerRoutine(
        **targets.declaration(targets.variants()),
        tolerance=_TOLERANCE,
        unit_roundoffs=_ROUNDINGS_ALONE if targets.against is None else _ROUNDINGS_WITH_PEER,
        weight_roundings=3,  # The factor of a weight decay, its product, and the update.
        shares_state=False,
        usual_dtypes=workloads[0].dtypes,
        workloads=workloads,
        hard=() if tensors else _hard_inputs(options, matrices),
    )


def _hard_inputs(options: Mapping[str, Any], matrices: bool) -> list[HardInputs]:
    def of(shape: tuple[int, int], names: list[str], suffix: str = "", **kind: bool) -> HardInputs:
        sized = partial(_history, matrices=matrices, **kind)
        return HardInputs(sized, shape, ("history",), names, options, suffix, searched=not suffix)

    return [
        of((20, 64), ["ordinary", *regimes.SCALES, *regimes.VALUES, "steady"]),
        # No multiple of a vector's length, and the matrix is beyond torch's chunks of 65,536.
        # So short a run also resumes early, while the state still shows how it began.
        of((3, 8209), ["ordinary"], "wide"),
        of((20, 64), ["ordinary"], "missing", missing=True),
        of((20, 64), ["ordinary"], "scheduled", scheduled=True),
        of((2000, 64), ["ordinary", "steady"], "long"),
    ]


def _history(steps: int, size: int, *, matrices: bool, **kind: bool) -> Maker:
    """A vector and a matrix, which many optimizers treat differently."""

    def make(generator: torch.Generator) -> Inputs:
        inputs = histories.history(steps, size, also=(_COLUMNS * size,), **kind)(generator)
        inputs["weights"][-1] = inputs["weights"][-1].view(-1, _COLUMNS)
        return _shaped(lambda _: inputs, matrices, generator)

    return make


def _shaped(make: Maker, matrices: bool, generator: torch.Generator) -> Inputs:
    inputs = make(generator)
    for name in {"weights", "grads"} & inputs.keys() if matrices else ():
        inputs[name] = [t.flatten(1) if t.dim() > 1 else t.unsqueeze(0) for t in inputs[name]]
    return inputs


def _rehearse(targets: Targets, *, matrices: bool) -> None:
    call = Call(_history(5, 16, matrices=matrices)(torch.Generator().manual_seed(0)))
    variants = targets.variants()
    runs = [(variant, torch.float32) for variant in variants] + [(variants[-1], torch.float64)]
    for variant, dtype in runs:
        first, second = (_steps(variant, call, targets.options, dtype, seed) for seed in (0, 1))
        if not identical(first, second):
            raise _refusal(variant, "its steps are random, so they have no one right answer")


def _steps(
    variant: Variant, call: Call, options: Mapping[str, Any], dtype: torch.dtype, seed: int
) -> list[Tensor]:
    factory, stage = load_or_refuse(variant), "constructing it from parameters and the options"
    torch.manual_seed(seed)
    try:
        stepper = Stepper(factory, call, options, dtype, "cpu")
        stage = "a step on dense gradients, without a closure,"
        return stepper.advance_to(step_count(call))
    except Exception as error:
        stage += " in float64, for the oracle," if dtype == torch.float64 else ""
        raise _refusal(variant, f"{stage} raises {explain(error)}") from None


def _refusal(variant: Variant, reason: str) -> UsageError:
    return UsageError(f"cannot drive {label(variant.target)}: {reason}")
