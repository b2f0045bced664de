"""Captured tensors as a routine's workload."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Call, Inputs, narrowest_dtype
from gradgauge.core.errors import UsageError
from gradgauge.core.tensor_files import describe_tensor, listing
from gradgauge.declarations.routine import OptimizerRoutine, Routine
from gradgauge.declarations.workload import Workload


def captured_workload(inputs: Inputs | Call, options: Mapping[str, Any]) -> Workload:
    tensors = inputs.tensors() if isinstance(inputs, Call) else inputs
    return Workload("captured", lambda _: inputs, options, (narrowest_dtype(tensors),))


def with_captured(
    routine: Routine, tensors: Mapping[str, Tensor], options: Mapping[str, Any]
) -> Routine:
    """Return the routine with these tensors as its only workload.

    The options of its first workload serve as defaults.
    """
    first = routine.workloads[0]
    if isinstance(routine, OptimizerRoutine):
        inputs = optimizer_inputs(tensors)
    else:
        example = first.make(torch.Generator().manual_seed(0))
        example = example.inputs if isinstance(example, Call) else example
        inputs = _like_example(routine.name, tensors, example, getattr(routine, "hidden", ()))
    workload = captured_workload(inputs, {**first.options, **options})
    return replace(routine, workloads=[workload], hard=(), usual_dtypes=workload.dtypes)


def optimizer_inputs(tensors: Mapping[str, Tensor]) -> Inputs:
    weights, grads = (
        {
            name.removeprefix(kind): t
            for name, t in tensors.items()
            if name.partition(".")[0] == kind
        }
        for kind in ("weights", "grads")
    )
    if not weights or len(weights) + len(grads) < len(tensors):
        raise UsageError(
            "an optimizer expects weights.NAME and grads.NAME for each parameter, or a .pt file "
            f"with the lists or dicts `weights` and `grads`; the file has {listing(tensors)}"
        )
    for name in sorted(weights.keys() ^ grads.keys())[:1]:
        raise UsageError(f"the file lacks {'grads' if name in weights else 'weights'}{name}")
    for name, weight in weights.items():
        grad = grads[name]
        if weight.shape != grad.shape or not (
            weight.is_floating_point() and grad.is_floating_point()
        ):
            raise UsageError(
                f"weights{name} and grads{name} must be floating-point and of one shape; they are "
                f"{describe_tensor(weight)} and {describe_tensor(grad)}"
            )
    return {"weights": list(weights.values()), "grads": [grads[name] for name in weights]}


def _like_example(
    routine: str, tensors: Mapping[str, Tensor], example: Inputs, hidden: tuple[str, ...]
) -> Inputs:
    """Check the tensors against the example, and fill in zeros for the hidden inputs.

    Axes that have one size in the example must agree in the file too.
    """
    axes = {name: [_axis(example, size) for size in t.shape] for name, t in example.items()}
    letters = dict(
        zip(dict.fromkeys(a for each in axes.values() for a in each), "nmpqrstuvwxyz", strict=False)
    )
    expected = ", ".join(
        f"{name} ({_kind(tensor)}, {shape or 'scalar'}{', optional' * (name in hidden)})"
        for name, tensor in example.items()
        for shape in [" x ".join(letters.get(axis, "?") for axis in axes[name])]
    )
    mismatch = UsageError(f"{routine} expects {expected}; the file has {listing(tensors)}")
    if not example.keys() - set(hidden) <= tensors.keys() <= example.keys():
        raise mismatch
    sizes: dict[object, int] = {}
    for name, tensor in tensors.items():
        if _kind(tensor) != _kind(example[name]) or tensor.dim() != len(axes[name]):
            raise mismatch
        if any(
            sizes.setdefault(a, size) != size
            for a, size in zip(axes[name], tensor.shape, strict=True)
        ):
            raise mismatch
    return {
        name: tensors[name].to(like.dtype if _kind(like) == "integer" else tensors[name].dtype)
        if name in tensors
        else like.new_zeros(
            [sizes.get(a, size) for a, size in zip(axes[name], like.shape, strict=True)]
        )
        for name, like in example.items()
    }


def _axis(example: Inputs, size: int) -> object:
    """Return a key that is equal for axes which must agree.

    A size that one tensor has twice tells nothing, so such an axis gets a key of its own.
    """
    return size if all(list(t.shape).count(size) < 2 for t in example.values()) else object()


def _kind(tensor: Tensor) -> str:
    if tensor.is_floating_point():
        return "float"
    return "bool" if tensor.dtype == torch.bool else "integer"
