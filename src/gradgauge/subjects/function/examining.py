"""Finding out, by trying, how to call a function and which variations it should be given."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.core.call import ALL_DTYPES, DTYPES, Call, narrowest_dtype
from gradgauge.core.errors import UsageError, explain, unknown
from gradgauge.core.tensor_files import listing
from gradgauge.core.tensors import identical
from gradgauge.core.torch_internals import leaves, version
from gradgauge.declarations.variant import Variant, module_state
from gradgauge.declarations.workload import Calling
from gradgauge.numerics.arithmetic import in_float64
from gradgauge.numerics.formats import FLOAT8_DTYPES
from gradgauge.subjects.function import modules
from gradgauge.subjects.function.autodiff import is_in_the_domain
from gradgauge.subjects.function.deriving import Deriver, named
from gradgauge.subjects.function.options import Option, words_in
from gradgauge.subjects.function.recipes import MOST_ELEMENTS, SizedExample, TooLarge
from gradgauge.subjects.function.settings import Settings
from gradgauge.subjects.function.signatures import positional_names
from gradgauge.subjects.function.sizing import Sizer, Trial
from gradgauge.subjects.function.subject import Function, Usage
from gradgauge.subjects.function.variations import Variation
from gradgauge.subjects.targets import label, load_or_refuse

Sweep = tuple[str, Sequence[int]]  # The name of a size, and its values.
_PLAIN: Variation = {"name": "", "sizes": ()}


def examine_function(function: Function, sweep: Sweep | None = None) -> Usage:
    """Find out how to call the function, and which variations its trusted code accepts.

    It raises a UsageError if the inputs do not fit.
    """
    usage = function.usage
    notes = [*_find_the_call(function), *_find_the_gradients(function)]
    if function.why_invalid(function.call()) and function.valid is not None:
        raise UsageError("the predicate `valid` drops the example itself")
    if not _attempt(function, _PLAIN):  # The example's values obey a rule that was not recognised.
        function = replace(function, usage=usage)
        usage["redraws"] = False
    example, attempt = function.example, partial(_attempt, function)
    deriver = Deriver(example, attempt)
    sizer = deriver.sizer
    usage["swept"] = list(_swept(function, sizer, *sweep)) if sweep else []
    options, untried = function.tried_options
    words = [word for each in function.variants[::-1] for word in words_in(each.resolved())]
    settings = Settings(_untied(function, options), words, attempt, sizer.usual)
    found = deriver.variations(random=usage["random"], in_place=usage["in_place"])
    others = (each for each in found if "values" in each or each["sizes"] != sizer.usual)
    if function.valid is not None and not any(others):
        raise UsageError("the predicate `valid` drops every variation of the example")
    largest = sizer.past_32_bits()
    usage["variations"] = named([*found, *settings.variations(sizer.odd), *filter(None, [largest])])

    call = example.call
    given, state = Call(call.inputs).tensors(), call.state
    free = dict.fromkeys([*example.varied, *example.rules, *usage["gradients"]])
    constants = [
        p for p, x in call.tensors().items() if x.is_floating_point() and p not in {*given, *state}
    ]
    usage["perturbed"] = [path for path in free if path not in example.masks] + constants
    usage["structured"] = [path for path, rule in example.rules.items() if rule.along]
    varied = {option.name for option, values in settings.values if values}
    plain = (each.name for each in options if not leaves(each.value) or each.name not in given)
    never = [
        *example.never_varied(sizer.axes),
        *(f"{name} past 65,535" for name in sizer.too_slow),
        *(
            name
            for name in (*plain, *untried)
            if name not in varied and not _holds_tensors(call, name)
        ),
    ]
    assumed = "; ".join(example.assumptions()) or "nothing"
    notes += [f"Assumed of the inputs: {assumed}."]
    notes += [f"Never varied: {'; '.join(dict.fromkeys(never))}."] * bool(never)
    if not usage.get("redraws", True):
        notes.append("Values that were drawn anew are refused, so the example's own are repeated.")
    searched = [] if isinstance(example, SizedExample) else example.varied
    return usage | {"axes": sizer.axes, "searched": searched, "notes": notes}


def _find_the_call(function: Function) -> Iterator[str]:
    """Fill in how the implementations are built and called, and yield what the user should know."""
    usage, targets = function.usage, function.targets
    first = _resolved(targets.variants()[0])
    usage["builds"] = isinstance(first, type) and issubclass(first, nn.Module)
    inputs, sides = function.inputs, {each.name: _resolved(each) for each in function.variants}
    if function.recipe and (reduced := function.recipe[1]):
        sizes = ", ".join(f"{name} = {size}" for name, size in reduced.items())
        yield f"To keep the inputs within {MOST_ELEMENTS:,} elements, they have {sizes}."
    subject, usage["orders"] = next(iter(sides.values())), {}
    for name, side in sides.items():
        usage["order"], order = positional_names(
            subject, side, label(targets.target), inputs, function.options
        )
        usage["orders"] = {**usage["orders"], **({name: order} if order else {})}
    if all(isinstance(side, nn.Module) for side in sides.values()):
        _share_state(function, sides)
    elif isinstance(subject, nn.Module) and module_state(subject):
        yield "The trusted code is no module, so parameters and buffers are not checked."
    call = function.call()
    dtype = usage["dtype"] = narrowest_dtype(call.tensors())
    mixed = dtype in DTYPES and not _runs(function, call)
    if mixed and _runs(function, call.to("cpu", ALL_DTYPES[dtype])):
        usage["uniform"] = True
        yield f"The trusted code refuses mixed dtypes, so all are cast to {dtype}."
    _find_side_effects(function, function.call())


def _find_the_gradients(function: Function) -> Iterator[str]:
    call = function.call()
    floats = {path: x for path, x in call.tensors().items() if x.is_floating_point()}
    given = {path: x for path, x in floats.items() if path in Call(call.inputs).tensors()}
    wanted = [path for path, x in given.items() if x.requires_grad]
    if not wanted and any(x.dtype in FLOAT8_DTYPES for x in given.values()):
        # torch's float8 kernels have no derivatives, although their formulas do.
        yield "Beside float8 inputs, only inputs marked requires_grad are differentiated."
    else:
        wanted = wanted or list(given)
    gradients = [path for path in wanted if _has_gradient(function, call, path)]
    if constant := ", ".join(path for path in wanted if path not in gradients):
        yield f"The oracle has no gradient for {constant}, so none is checked."
    learned = [path for path in call.state if path in floats and floats[path].requires_grad]
    function.usage["gradients"] = gradients + learned


def _swept(
    function: Function, sizer: Sizer, name: str, sizes: Sequence[int]
) -> Iterator[Variation]:
    example = function.example
    known = {f"{path}_dim{dim}": axes for axes in sizer.axes for path, dim in axes}
    if isinstance(example, SizedExample):
        known = {example.name(axes): axes for axes in example.axes_by_size()}
    known = {re.sub(r"\W+", "_", key).replace("__", "_"): axes for key, axes in known.items()}
    if name not in known:
        raise unknown("size", name, known)
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise UsageError(f"a sweep needs whole numbers from 1 for {name}; got {sizes!r}")
    if (elements := example.elements([(known[name], max(sizes))])) > MOST_ELEMENTS:
        raise TooLarge(f"{name}={max(sizes)}", elements)
    for size in sorted(set(sizes)):
        variation: Variation = {"name": f"{name}_{size}", "sizes": [(known[name], size)]}
        try:
            call = function.derived(variation, torch.Generator().manual_seed(0))
        except ValueError as error:
            raise UsageError(f"cannot make the inputs for {name}={size}: {error}") from None
        if reason := function.why_invalid(call):
            raise UsageError(f"at {name}={size}, {reason}")
        yield variation


def _untied(function: Function, options: Sequence[Option]) -> list[Option]:
    """Leave out the whole numbers that describe the data, as a longest length does."""
    inputs = function.example.inputs.values()
    sizes = {size for x in inputs for size in x.shape}
    for x in (
        x for x in inputs if x.dtype in (torch.int32, torch.int64) and x.dim() and x.numel() > 1
    ):
        sizes |= {int(x.max()), int(x.max()) + 1, int(x.flatten().diff().max())}
    described = re.compile(
        "len|size|count|num|^n_|^n$|classes|channels|features|shape|width|height"
    )
    return [
        each
        for each in options
        if not (type(each.value) is int and each.value in sizes and described.search(each.name))
    ]


def _holds_tensors(call: Call, name: str) -> bool:
    return bool(Call({name: call.inputs.get(name)}).tensors())


def _resolved(variant: Variant) -> Any:
    load_or_refuse(variant)
    return variant.resolved()


def _share_state(function: Function, sides: dict[str, nn.Module]) -> None:
    usage, given, shared = function.usage, function.call(), {}
    call = replace(given, kwargs={**given.kwargs, **function.options})
    first, *others = sides
    subject, last = sides[first], list(sides)[-1]
    for name in others or [first]:
        reordered = {key: call.args[key] for key in usage["orders"].get(name, call.args)}
        theirs = replace(call, args=reordered)
        shared[name] = modules.shared_tensors(subject, sides[name], call, theirs)
    everywhere = {key: key for names in shared.values() for key in names}
    usage["shared"] = {name: shared.get(name, everywhere) for name in sides}
    usage["missing"] = modules.missing_parameters(sides[last], shared[last])
    usage["differing"] = modules.differing_constants(subject, sides[last], shared[last])


def _runs(function: Function, call: Call) -> bool:
    with suppress(Exception), torch.no_grad():
        function.oracle(call.to("cpu")).forward()
        return True
    return False


def _find_side_effects(function: Function, call: Call) -> None:
    bound = function.oracle(call.to("cpu", torch.float64))
    before, random_state = bound.call.to("cpu").inputs, torch.get_rng_state()
    try:
        with in_float64(), torch.no_grad():
            returned = leaves(bound.forward().value)
    except Exception as error:
        name, given = label(function.variants[-1].target), listing(Call(call.inputs).tensors())
        raise UsageError(f"{name} does not take {given} in float64: {explain(error)}") from None
    function.usage["random"] = not torch.equal(random_state, torch.get_rng_state())
    # Without a trusted function, only returning the input shows that it is overwritten on purpose.
    handed_back = {id(x) for x in returned if isinstance(x, Tensor) and version(x) > 1}
    function.usage["in_place"] = [
        name
        for name, now in bound.call.inputs.items()
        if handed_back & set(map(id, leaves(now)))
        or (function.targets.against is not None and not identical(now, before[name]))
    ]


def _has_gradient(function: Function, call: Call, path: str) -> bool:
    bound = function.oracle(call.to("cpu", torch.float64), [path])
    with in_float64():
        try:
            results = bound.forward().results().values()
        except (RuntimeError, ValueError, TypeError):  # It refuses to be differentiated by this.
            return False
        if not (outputs := [x.sum() for x in results if getattr(x, "requires_grad", False)]):
            return False
        try:
            outputs = [x.real if x.is_complex() else x for x in outputs]
            return (
                torch.autograd.grad(outputs, bound.leaves[path], allow_unused=True)[0] is not None
            )
        except Exception as error:  # The checks will report it, unless torch has no formula.
            return function.targets.against is None or not isinstance(error, NotImplementedError)


def _attempt(function: Function, variation: Variation) -> Trial | None:
    """Run the oracle's forward pass on a variation. Return None if that makes no sense."""
    calling, broken = Calling(**variation.get("calling", {})), None
    try:
        made = function.derived(variation, torch.Generator().manual_seed(0))
        try:
            if function.why_invalid(made):
                return None
        except UsageError as error:  # That matters only on inputs that the oracle takes.
            broken = error
        call = made.to("cpu", torch.float64)
        # A layout that the subject alone refuses is for the checks to report.
        if function.targets.against is not None:
            call = calling.lay_out(call)
        bound, inputs = (
            function.oracle(call, function.usage["gradients"]),
            Call(call.inputs).tensors(),
        )
        before, versions = torch.get_rng_state(), list(map(version, inputs.values()))
        with in_float64() as mode, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = bound.forward().results()
    except Exception:
        return None
    overwrites = versions != list(map(version, inputs.values()))
    deprecated = any(
        "deprecated" in str(each.message) and name in str(each.message)
        for each in caught
        for _, name, _ in variation.get("options", ())
    )
    if ("options" in variation and overwrites) or deprecated or not is_in_the_domain(call, results):
        return None
    if broken:
        raise broken
    shapes: dict[str, Sequence[int]] = {path: x.shape for path, x in inputs.items()}
    return Trial(results, mode.work, not torch.equal(before, torch.get_rng_state()), shapes)
