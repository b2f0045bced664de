"""A routine for any function or module, from one example of its inputs."""

from dataclasses import replace
from functools import partial

import torch

from gradgauge.core.call import ALL_DTYPES, Call, Inputs
from gradgauge.declarations.hard import HardInputs, Maker
from gradgauge.declarations.routine import FromExample, FunctionRoutine
from gradgauge.declarations.workload import Calling, Workload
from gradgauge.subjects.function import variations
from gradgauge.subjects.function.autodiff import other_values
from gradgauge.subjects.function.example import with_replaced
from gradgauge.subjects.function.recipes import SizedExample
from gradgauge.subjects.function.sizing import shorter
from gradgauge.subjects.function.subject import Function
from gradgauge.subjects.function.variations import Variation


def declare_function(function: Function) -> FunctionRoutine:
    """Return the routine of a function that has been examined. None of the user's code runs."""
    targets, usage, dtype = function.targets, function.usage, function.usage["dtype"]
    every_dtype = tuple(dict.fromkeys([dtype, *ALL_DTYPES]))
    captured = Workload("captured", partial(_captured, function), function.options, every_dtype)
    derived = [
        _workload(function, each)
        for each in usage["variations"]
        if variations.dtypes_of(each, dtype)
    ]
    swept = [
        Workload(
            each["name"], partial(_derived, function, each), function.options, (dtype,), size=size
        )
        for each in usage["swept"]
        for size in [(each["name"].rpartition("_")[0], each["sizes"][0][1])]
    ]
    searched = HardInputs(
        partial(_small, function), (1, 1), tuple(usage["searched"]), [], function.options,
        searched=bool(usage["searched"]), repair=partial(_repaired, function),
    )  # fmt: skip
    ordinary = next((each.make for each in derived if each.name == "ordinary"), captured.make)
    declaration = targets.declaration(function.variants)
    declaration["note"] = " ".join([declaration["note"], *usage["notes"]]).strip()
    declaration["hint"] = partial(_hint, function)
    return FunctionRoutine(
        **declaration,
        bound=None,
        gradients=tuple(usage["gradients"]),
        in_place=tuple(usage["in_place"]),
        usual_dtypes=(dtype,),
        workloads=swept or [replace(captured, dtypes=(dtype,))],
        hard=[captured, *derived, searched],
        from_example=FromExample(
            ordinary=ordinary,
            rebuilt=partial(_rebuilt, function),
            other=partial(_other, function),
            why_invalid=function.why_invalid,
            along=partial(_along, function),
            structured=usage["structured"],
            perturbed=usage["perturbed"],
            random=usage["random"],
            missing=usage.get("missing", ()),
            tolerance=targets.tolerance,
        ),
    )


def _workload(function: Function, variation: Variation) -> Workload:
    calling, control = Calling(**variation.get("calling", {})), variation.get("control")
    return Workload(
        variation["name"],
        partial(_derived, function, variation),
        function.options,
        variations.dtypes_of(variation, function.usage["dtype"]),
        tier="standard" if variation.get("slow") else "quick",
        generated=True,
        calling=calling,
        on_request=calling.copies > 1,
        extreme=variations.is_extreme(variation),
        control=partial(_derived, function, control) if control else None,
        shorter=[(share, partial(_derived, function, each)) for share, each in shorter(variation)],
    )


def _captured(function: Function, _: torch.Generator) -> Call:
    return function.example.call


def _derived(function: Function, variation: Variation, generator: torch.Generator) -> Call:
    return function.derived(variation, generator)


def _small(function: Function, rows: int, columns: int) -> Maker:
    """Return a maker of small inputs for the search.

    The first varied input's last axis gets `columns` elements, and every other axis `rows`.
    """
    example, first = function.example, function.usage["searched"][0]
    last: list[str | int] = [first, example.inputs[first].dim() - 1]
    sizes = [
        (axes, columns if last in map(list, axes) else rows) for axes in function.usage["axes"]
    ]
    return partial(example.resized, sizes)


def _repaired(function: Function, tensors: Inputs) -> Inputs:
    return function.example.repaired(tensors)


def _rebuilt(function: Function, tensors: Inputs) -> Call:
    return function.example.rebuilt(tensors)


def _other(function: Function, call: Call) -> Call:
    """Return other values in the same shapes, which obey the example's rules."""
    example, other = function.example, other_values(call)
    tensors = {path: x.detach() for path, x in other.tensors().items()}
    if isinstance(example, SizedExample) or not example.inputs.keys() <= tensors.keys():
        return other
    masks = {path: call.tensors()[path] for path in example.masks}
    return with_replaced(other, example.repaired(tensors | masks))


def _along(function: Function, path: str, x: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
    along = function.example.rules[path].along
    assert along is not None
    return along(x, change)


def _hint(function: Function) -> str:
    given = len(function.usage["order"]) * (not function.usage["builds"])
    hints = [function.targets.differing_defaults(function.inputs, given)]
    if differing := ", ".join(function.usage.get("differing", ())):
        hints.append(
            f"The two modules hold other values in {differing}. Training does not change such a "
            "buffer, so each module keeps its own. If it was learned, load it into both."
        )
    return " ".join(filter(None, hints))
