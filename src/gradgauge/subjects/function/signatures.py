"""Fitting named inputs to the parameters of two implementations."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from gradgauge.core.call import Call, Inputs
from gradgauge.core.errors import UsageError
from gradgauge.core.tensor_files import listing
from gradgauge.core.torch_internals import operator_arguments
from gradgauge.declarations.variant import Variant
from gradgauge.subjects.function.modules import AnyFunction
from gradgauge.subjects.targets import Targets


def variants_for(
    targets: Targets,
    built_from: Callable[[], Sequence[Any]] | None,
    order: Sequence[str],
    orders: Mapping[str, Sequence[str]],
    shared: Mapping[str, Mapping[str, str]],
) -> list[Variant]:
    """Return the subjects and the trusted code, ready to be called with the same arguments.

    `built_from` gives the positional arguments of a module's class. `Usage` describes the others.
    """
    variants: list[Variant] = []
    for each in targets.variants():
        if own := orders.get(each.name):
            each = replace(each, adapter=partial(_reordered, [list(order).index(n) for n in own]))
        if built_from:
            each = replace(each, options={**targets.options, **each.options})
        names = shared.get(each.name, {})
        variants.append(AnyFunction(**vars(each), built_from=built_from, names=names))
    return variants


def positional_names(
    subject: Any, trusted: Any, name: str, inputs: Inputs, options: Mapping[str, Any]
) -> tuple[list[str], list[str]]:
    """The inputs that go by position, since two implementations seldom name them alike.

    The second list is the trusted function's order, if it has the same names in another.
    """
    numbered = all(re.fullmatch(r"arg\d+", key) for key in inputs)
    in_order = sorted(inputs, key=lambda key: int(key[3:])) if numbered else list(inputs)
    if (signature := _signature(subject)) is None:  # One of torch's builtins or operators.
        known = [each for each in operator_arguments(subject) or () if each in inputs]
        if numbered or len(known) == len(inputs):
            return in_order if numbered else known, []
        return _leading_tensors(in_order, inputs), []
    try:
        signature.bind(*in_order * numbered, **({} if numbered else inputs), **options)
    except TypeError as error:
        if isinstance(subject, nn.Module):  # Few know what a layer calls its input.
            return in_order, []
        given = listing(Call(inputs).tensors())
        raise UsageError(
            f"{name} takes ({', '.join(signature.parameters)}), and the inputs are {given}: {error}"
        ) from None
    if numbered:
        return in_order, []
    order, theirs = (_leading(each, inputs) for each in (signature, _signature(trusted)))
    return order, theirs if theirs != order and set(theirs) == set(order) else []


def _signature(target: Any) -> inspect.Signature | None:
    try:
        signature = inspect.signature(target.forward if isinstance(target, nn.Module) else target)
    except (ValueError, TypeError):
        return None
    kinds = [each.kind for each in signature.parameters.values()]
    return None if kinds[:1] == [inspect.Parameter.VAR_POSITIONAL] else signature


def _leading(signature: inspect.Signature | None, inputs: Inputs) -> list[str]:
    names = []
    for each in signature.parameters.values() if signature else ():
        if each.name not in inputs or each.kind != each.POSITIONAL_OR_KEYWORD:
            break
        names.append(each.name)
    return names


def _leading_tensors(names: list[str], inputs: Inputs) -> list[str]:
    """Return the names up to the last tensor. Plain values after it go by name, as `dim` does."""
    last = max(
        (n for n, name in enumerate(names) if Call({name: inputs[name]}).tensors()), default=-1
    )
    return names[: last + 1]


def _reordered(
    places: list[int], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return function(*(args[place] for place in places), **kwargs)
