"""A routine for any function of tensors."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgauge.adhoc.captured import captured_workload
from gradgauge.adhoc.contest import Contest, label, load_or_refuse
from gradgauge.adhoc.tensor_files import float_dtype, listing
from gradgauge.declarations.routine import FunctionRoutine
from gradgauge.errors import UsageError, describe
from gradgauge.grading.bounds import Bound
from gradgauge.measurements.trial import copy_inputs

# Of the tested dtype. Without a peer to show what is usual, there must be room for it.
_ROUNDINGS_WITH_PEER, _ROUNDINGS_ALONE = 2, 16


class Usage(NamedTuple):
    order: tuple[str, ...]  # The inputs as the subject takes them; empty if it does not say.
    gradients: tuple[str, ...]


def examine_function(contest: Contest, tensors: Mapping[str, Tensor]) -> Usage:
    """Refuses inputs that do not fit, and finds out which of them have a gradient."""
    subject, *_ = map(load_or_refuse, contest.variants())
    order = _order(subject, label(contest.target), tensors, contest.options)
    judge = contest.variants(partial(_call, order))[-1]
    oracle = load_or_refuse(judge)

    def evaluate(differentiated: str | None) -> Any:
        inputs = copy_inputs(dict(tensors), torch.float64, "cpu")
        if differentiated is None:
            return oracle(**inputs, **contest.options)
        leaf = inputs[differentiated].requires_grad_()
        return torch.autograd.grad(oracle(**inputs, **contest.options).sum(), leaf)

    try:
        value = evaluate(None)
    except Exception as error:
        raise UsageError(
            f"{label(judge.target)} does not take {listing(tensors)} in float64: {describe(error)}"
        ) from None
    if not isinstance(value, Tensor):
        raise UsageError(
            f"{label(judge.target)} must return one tensor, and returns a {type(value).__name__}. "
            "Wrap it, or declare a routine with a judge."
        )
    return Usage(order, tuple(name for name in tensors if _succeeds(partial(evaluate, name))))


def declare_function(
    contest: Contest, usage: Usage, tensors: Mapping[str, Tensor]
) -> FunctionRoutine:
    roundings = _ROUNDINGS_ALONE if contest.against is None else _ROUNDINGS_WITH_PEER
    return FunctionRoutine(
        **contest.declaration(partial(_call, usage.order)),
        bound=Bound(norm=1e-5, roundings=roundings),
        gradients=usage.gradients,
        usual_dtypes=(float_dtype(tensors),),
        workloads=[captured_workload(dict(tensors), tensors, contest.options)],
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


def _call(order: tuple[str, ...], function: Callable[..., Any], /, **arguments: Any) -> Any:
    """By position where possible, since two implementations seldom name their inputs alike."""
    return function(*[arguments.pop(name) for name in order], **arguments)


def _succeeds(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except (RuntimeError, ValueError, TypeError):
        return False
    return True
