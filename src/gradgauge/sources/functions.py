"""A routine for any function of tensors."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor

from gradgauge.accuracy.tolerances import Bound
from gradgauge.declarations.routine import FunctionRoutine
from gradgauge.drivers.autodiff import Differentiator
from gradgauge.errors import UsageError, explain
from gradgauge.inputs.call import Call
from gradgauge.inputs.tensor_files import listing
from gradgauge.sources.captured import captured_workload
from gradgauge.sources.targets import Targets, label, load_or_refuse

# Of the tested dtype. Without a peer to show what is usual, there must be room for it.
_ROUNDINGS_WITH_PEER, _ROUNDINGS_ALONE = 2, 16


class Usage(TypedDict):
    """How to call a function. It is plain data, since a worker finds it out."""

    order: Sequence[str]  # The inputs as the subject takes them; empty if it does not say.
    gradients: Sequence[str]


def examine_function(targets: Targets, tensors: Mapping[str, Tensor]) -> Usage:
    """Refuses inputs that do not fit, and finds out which of them have a gradient."""
    subject, *_ = map(load_or_refuse, targets.variants())
    order = _order(subject, label(targets.target), tensors, targets.options)
    trusted = targets.variants(partial(_call, order))[-1]

    def oracle(*differentiated: str) -> Differentiator:
        call = Call(kwargs=tensors).to("cpu", torch.float64)
        return Differentiator(trusted.load, call, targets.options, differentiated, (), 0)

    def has_gradient(name: str) -> bool:
        try:
            results = (bound := oracle(name)).forward().results()
        except (RuntimeError, ValueError, TypeError):  # It refuses to be differentiated by this.
            return False
        if not any(getattr(result, "requires_grad", False) for result in results.values()):
            return False
        try:
            bound.backward(results)
        except Exception as error:  # The checks will report it, unless torch has no formula.
            return targets.against is None or not isinstance(error, NotImplementedError)
        return True

    try:
        oracle().forward()
    except Exception as error:
        raise UsageError(
            f"{label(trusted.target)} does not take {listing(tensors)} in float64: {explain(error)}"
        ) from None
    return {"order": order, "gradients": list(filter(has_gradient, tensors))}


def declare_function(
    targets: Targets, usage: Usage, tensors: Mapping[str, Tensor]
) -> FunctionRoutine:
    roundings = _ROUNDINGS_ALONE if targets.against is None else _ROUNDINGS_WITH_PEER
    workload = captured_workload(dict(tensors), targets.options)
    declaration = targets.declaration(partial(_call, usage["order"]))
    floats = [name for name, tensor in tensors.items() if tensor.is_floating_point()]
    if constant := ", ".join(name for name in floats if name not in usage["gradients"]):
        caveat = f"The oracle has no gradient for {constant}, so none is checked."
        declaration["note"] = f"{declaration['note']} {caveat}".strip()
    return FunctionRoutine(
        **declaration,
        bound=Bound(norm=1e-5, unit_roundoffs=roundings),
        gradients=tuple(usage["gradients"]),
        usual_dtypes=workload.dtypes,
        workloads=[workload],
    )


def _order(
    function: Callable[..., Any],
    name: str,
    tensors: Mapping[str, Tensor],
    options: Mapping[str, Any],
) -> tuple[str, ...]:
    numbered = all(key.isdecimal() for key in tensors)
    order = tuple(sorted(tensors, key=int)) if numbered else ()
    try:
        signature = inspect.signature(function)
    except ValueError:  # One of torch's builtins.
        return order
    try:
        signature.bind(*order, **({} if numbered else tensors), **options)
    except TypeError as error:
        raise UsageError(
            f"{name} takes ({', '.join(signature.parameters)}), and the inputs are "
            f"{listing(tensors)}: {error}"
        ) from None
    leading = list(signature.parameters.values())[: len(tensors)]
    if {each.name for each in leading if each.kind == each.POSITIONAL_OR_KEYWORD} == tensors.keys():
        return tuple(each.name for each in leading)
    return order


def _call(order: Sequence[str], function: Callable[..., Any], /, **arguments: Any) -> Any:
    """By position where possible, since two implementations seldom name their inputs alike."""
    return function(*[arguments.pop(name) for name in order], **arguments)
