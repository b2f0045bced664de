"""A routine for any function or module, from one example of its inputs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from gradgauge.core.call import ALL_DTYPES, DTYPES, Call, Inputs, narrowest_dtype
from gradgauge.core.errors import UsageError, explain
from gradgauge.core.tensor_files import listing
from gradgauge.core.tensors import identical
from gradgauge.core.torch_internals import leaves, version
from gradgauge.declarations.hard import HardInputs, Maker
from gradgauge.declarations.routine import FromExample, FunctionRoutine
from gradgauge.declarations.variant import Variant, module_state
from gradgauge.declarations.workload import Calling, Workload
from gradgauge.numerics.arithmetic import in_float64
from gradgauge.numerics.formats import FLOAT8_DTYPES
from gradgauge.subjects.function import modules, variations
from gradgauge.subjects.function.autodiff import Differentiator, is_in_the_domain
from gradgauge.subjects.function.example import Axes, Example
from gradgauge.subjects.function.signatures import positional_names, variants_for
from gradgauge.subjects.function.variations import Deriver, Variation
from gradgauge.subjects.targets import Targets, label, load_or_refuse


class Usage(TypedDict, total=False):
    """How to call a function. It is plain data, since a worker finds it out."""

    builds: bool  # Whether the subject is a module's class, to be built from the options.
    order: Sequence[str]  # The inputs that go by position.
    trusted_order: Sequence[str]  # Where the trusted function has the same names in another order.
    shared: Mapping[str, str]  # The tensors that both modules get, with the trusted one's names.
    missing: Sequence[str]  # The parameters that only the trusted module has.
    differing: Sequence[str]  # The constant buffers whose values differ between the modules.
    dtype: str
    uniform: bool  # Whether every float is cast to that dtype.
    gradients: Sequence[str]
    in_place: Sequence[str]
    random: bool
    perturbed: Sequence[str]
    axes: Sequence[Axes]
    searched: Sequence[str]
    variations: Sequence[Variation]
    many_rows: Variation | None
    notes: Sequence[str]


@dataclass(frozen=True)
class _Function:
    """The user's function and example.

    Its code is imported only when inputs are made, so that no parent process runs it.
    """

    targets: Targets
    inputs: Inputs
    usage: Usage

    @property
    def options(self) -> Mapping[str, Any]:
        return {} if self.usage.get("builds") else self.targets.options

    @property
    def variants(self) -> list[Variant]:
        usage = self.usage
        return variants_for(
            self.targets,
            usage.get("builds", False),
            usage.get("order", ()),
            usage.get("trusted_order", ()),
            usage.get("shared", {}),
        )

    def series_definition(self) -> object:
        """Return what the versions of stored series are made from. A change starts them anew."""
        no_inputs = ("many_rows", "shared", "missing", "differing")
        usage = {key: value for key, value in self.usage.items() if key not in no_inputs}
        usage |= {"state": list(self.usage["shared"])} if "shared" in self.usage else {}
        targets = vars(self.targets) | {"tolerance": self.targets.tolerance or 1e-5}
        return {"targets": targets, "inputs": self.inputs, "usage": usage}

    def call(self) -> Call:
        order = self.usage["order"]
        state = modules.state_of(self.variants) if "shared" in self.usage else {}
        kwargs = {name: value for name, value in self.inputs.items() if name not in order}
        call = Call({name: self.inputs[name] for name in order}, kwargs, state)
        call = call.to(
            "cpu", ALL_DTYPES[self.usage["dtype"]] if self.usage.get("uniform") else None
        )
        for path, tensor in call.tensors().items() if "gradients" in self.usage else ():
            tensor.requires_grad_(path in self.usage["gradients"])
        return call

    @cached_property
    def example(self) -> Example:
        ignore_index = {**self.inputs, **self.targets.options}.get("ignore_index", -100)
        return Example(self.call(), ignore_index if isinstance(ignore_index, int) else -100)

    def oracle(
        self, call: Call, differentiated: Sequence[str] = (), calling: Calling | None = None
    ) -> Differentiator:
        torch.default_generator.manual_seed(0)
        load, in_place = self.variants[-1].load, self.usage.get("in_place", ())
        return Differentiator(load, call, self.options, differentiated, in_place, calling=calling)


def examine_function(targets: Targets, inputs: Inputs) -> Usage:
    """Find out how to call the function, and which variations its trusted code accepts.

    It raises a UsageError if the inputs do not fit.
    """
    subject = _resolved(targets.variants()[0])
    usage: Usage = {"builds": isinstance(subject, type) and issubclass(subject, nn.Module)}
    function, notes = _Function(targets, inputs, usage), []
    subject, trusted = _resolved(function.variants[0]), _resolved(function.variants[-1])
    usage["order"], usage["trusted_order"] = positional_names(
        subject, trusted, label(targets.target), inputs, function.options
    )
    if isinstance(subject, nn.Module) and isinstance(trusted, nn.Module):
        _share_state(function, subject, trusted)
    elif isinstance(subject, nn.Module) and module_state(subject):
        notes.append("The trusted code is no module, so parameters and buffers are not checked.")
    call = function.call()
    usage["dtype"] = narrowest_dtype(call.tensors())
    castable = usage["dtype"] in DTYPES
    if (
        castable
        and not _runs(function, call)
        and _runs(function, call.to("cpu", ALL_DTYPES[usage["dtype"]]))
    ):
        usage["uniform"] = True
        notes.append(f"The trusted code refuses mixed dtypes, so all are cast to {usage['dtype']}.")
    _find_side_effects(function, call := function.call())

    floats = {path: x for path, x in call.tensors().items() if x.is_floating_point()}
    given = {path: x for path, x in floats.items() if path in Call(call.inputs).tensors()}
    wanted = [path for path, x in given.items() if x.requires_grad]
    if not wanted and any(x.dtype in FLOAT8_DTYPES for x in given.values()):
        # torch's float8 kernels have no derivatives, although their formulas do.
        notes.append("Beside float8 inputs, only inputs marked requires_grad are differentiated.")
    else:
        wanted = wanted or list(given)
    gradients = [path for path in wanted if _has_gradient(function, call, path)]
    if constant := ", ".join(path for path in wanted if path not in gradients):
        notes.append(f"The oracle has no gradient for {constant}, so none is checked.")
    usage["gradients"] = gradients + [
        p for p in call.state if p in floats and floats[p].requires_grad
    ]

    example = function.example
    deriver = Deriver(example, partial(_attempt, function))
    free = dict.fromkeys([*example.varied, *usage["gradients"]])
    constants = [p for p, x in floats.items() if p not in given and p not in call.state]
    usage["perturbed"] = [path for path in free if path not in example.masks] + constants
    usage["variations"] = deriver.variations(random=usage["random"], in_place=usage["in_place"])
    usage["many_rows"] = deriver.many_rows()
    return usage | {"axes": deriver.axes, "searched": example.varied, "notes": notes}


def declare_function(targets: Targets, usage: Usage, inputs: Inputs) -> FunctionRoutine:
    function, dtype = _Function(targets, inputs, usage), usage["dtype"]
    captured = Workload(
        "captured",
        partial(_captured, function),
        function.options,
        tuple(dict.fromkeys([dtype, *ALL_DTYPES])),
    )
    derived = [
        Workload(
            each["name"],
            partial(_derived, function, each),
            function.options,
            variations.dtypes_of(each, dtype),
            generated=True,
            calling=Calling(**each.get("calling", {})),
        )
        for each in filter(None, (*usage["variations"], usage["many_rows"]))
        if variations.dtypes_of(each, dtype)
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
        workloads=[replace(captured, dtypes=(dtype,))],
        hard=[captured, *derived, searched],
        from_example=FromExample(
            ordinary,
            partial(_rebuilt, function),
            usage["perturbed"],
            usage["random"],
            usage.get("missing", ()),
            targets.tolerance,
        ),
    )


def _resolved(variant: Variant) -> Any:
    load_or_refuse(variant)
    return variant.resolved()


def _captured(function: _Function, _: torch.Generator) -> Call:
    return function.example.call


def _derived(function: _Function, variation: Variation, generator: torch.Generator) -> Call:
    return variations.make(function.example, variation, generator)


def _small(function: _Function, rows: int, columns: int) -> Maker:
    """Return a maker of small inputs for the search.

    The first varied input's last axis gets `columns` elements, and every other axis `rows`.
    """
    example, first = function.example, function.usage["searched"][0]
    last: list[str | int] = [first, example.inputs[first].dim() - 1]
    sizes = [
        (axes, columns if last in map(list, axes) else rows) for axes in function.usage["axes"]
    ]
    return partial(example.resized, sizes)


def _repaired(function: _Function, tensors: Inputs) -> Inputs:
    return function.example.repaired(tensors)


def _rebuilt(function: _Function, tensors: Inputs) -> Call:
    return function.example.rebuilt(tensors)


def _share_state(function: _Function, subject: nn.Module, trusted: nn.Module) -> None:
    usage, given = function.usage, function.call()
    call = replace(given, kwargs={**given.kwargs, **function.options})
    reordered = {name: call.args[name] for name in usage["trusted_order"] or call.args}
    shared = modules.shared_tensors(subject, trusted, call, replace(call, args=reordered))
    usage["shared"], usage["missing"] = shared, modules.missing_parameters(trusted, shared)
    usage["differing"] = modules.differing_constants(subject, trusted, shared)


def _hint(function: _Function) -> str:
    given = len(function.usage["order"]) * (not function.usage["builds"])
    hints = [function.targets.differing_defaults(function.inputs, given)]
    if differing := ", ".join(function.usage.get("differing", ())):
        hints.append(
            f"The two modules hold other values in {differing}. Training does not change such a "
            "buffer, so each module keeps its own. If it was learned, load it into both."
        )
    return " ".join(filter(None, hints))


def _runs(function: _Function, call: Call) -> bool:
    with suppress(Exception), torch.no_grad():
        function.oracle(call.to("cpu")).forward()
        return True
    return False


def _find_side_effects(function: _Function, call: Call) -> None:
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


def _has_gradient(function: _Function, call: Call, path: str) -> bool:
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


def _attempt(function: _Function, variation: Variation) -> tuple[dict[str, Any], int] | None:
    calling = Calling(**variation.get("calling", {}))
    try:
        made = _derived(function, variation, torch.Generator().manual_seed(0))
        call = made.to("cpu", torch.float64)
        # A layout that the subject alone refuses is for the checks to report.
        if function.targets.against is not None:
            call = calling.lay_out(call)
        bound = function.oracle(call, function.usage["gradients"])
        with in_float64() as mode:
            results = bound.forward().results()
    except Exception:
        return None
    return (results, mode.work) if is_in_the_domain(call, results) else None
