"""The user's function, its trusted code and its example, as a worker has come to know them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypedDict

import torch
from torch import nn

from gradgauge.core.call import ALL_DTYPES, Call, Inputs
from gradgauge.core.errors import UsageError, explain
from gradgauge.core.tensors import computable
from gradgauge.declarations.variant import Variant
from gradgauge.declarations.workload import Calling
from gradgauge.subjects.function import modules, variations
from gradgauge.subjects.function.autodiff import Differentiator
from gradgauge.subjects.function.example import Axes, Example, with_moved_state
from gradgauge.subjects.function.options import Option, options_of
from gradgauge.subjects.function.recipes import Recipe, SizedExample
from gradgauge.subjects.function.signatures import variants_for
from gradgauge.subjects.function.variations import Setting, Variation
from gradgauge.subjects.targets import Target, Targets, label, resolved_or_refuse


class Usage(TypedDict, total=False):
    """How to call a function. It is plain data, since a worker finds it out."""

    builds: bool  # Whether the subject is a module's class, to be built from the options.
    order: Sequence[str]  # The inputs that go by position.
    # For each variant that has the same names in another order, that order.
    orders: Mapping[str, Sequence[str]]
    # For each variant that is a module, its own names of the tensors that all modules get.
    shared: Mapping[str, Mapping[str, str]]
    missing: Sequence[str]  # The parameters that only the trusted module has.
    differing: Sequence[str]  # The constant buffers whose values differ between the modules.
    dtype: str
    uniform: bool  # Whether every float is cast to that dtype.
    gradients: Sequence[str]
    in_place: Sequence[str]
    random: bool
    redraws: bool  # Whether the oracle accepts values that were drawn anew.
    perturbed: Sequence[str]
    structured: Sequence[str]
    axes: Sequence[Axes]
    searched: Sequence[str]
    variations: Sequence[Variation]
    swept: Sequence[Variation]
    notes: Sequence[str]


@dataclass(frozen=True)
class Function:
    """The code and the inputs that the user has given.

    The code is imported only when inputs are made, so that no parent process runs it.

    Args:
        targets: The implementations and their options.
        given: The inputs by name, or a function that makes them.
        valid: Tells whether it makes sense to call the function on some inputs.
        usage: What has been found out so far.
    """

    targets: Targets
    given: Inputs | Target
    valid: Target | None = None
    usage: Usage = field(default_factory=Usage)

    @cached_property
    def recipe(self) -> tuple[Recipe, dict[str, int]] | None:
        """The function that makes the inputs, and the sizes in it that had to be reduced."""
        if isinstance(self.given, dict):
            return None
        if not callable(function := resolved_or_refuse(self.given)):
            raise UsageError(f"{label(self.given)} must be a function that returns the inputs")
        return Recipe(function).within_the_limit()

    @cached_property
    def inputs(self) -> Inputs:
        if isinstance(self.given, dict):
            return self.given
        assert self.recipe is not None
        return self.recipe[0].inputs({})

    @property
    def options(self) -> Mapping[str, Any]:
        """The keyword arguments of each call."""
        return {} if self.usage.get("builds") else self.targets.options

    @property
    def variants(self) -> list[Variant]:
        usage = self.usage
        return variants_for(
            self.targets,
            self._constructor_arguments if usage.get("builds") else None,
            usage.get("order", ()),
            usage.get("orders", {}),
            usage.get("shared", {}),
        )

    def series_definition(self) -> object:
        """Return what the versions of stored series are made from. A change starts them anew."""
        return {"targets": self.targets, "call": self.call()}

    def call(self) -> Call:
        order = self.usage["order"]
        state = modules.state_of(self.variants) if "shared" in self.usage else {}
        kwargs = {name: value for name, value in self.inputs.items() if name not in order}
        return self._marked(Call({name: self.inputs[name] for name in order}, kwargs, state))

    @cached_property
    def example(self) -> Example:
        plain = {**self.inputs, **self.targets.options}
        ignore_index = plain.get("ignore_index", -100)
        ignore_index = ignore_index if isinstance(ignore_index, int) else -100
        if self.recipe and self.recipe[0].sizes:
            return SizedExample(self.call(), recipe=self.recipe[0])
        counts = [x for name, x in plain.items() if type(x) is int and "class" in name]
        return Example(self.call(), ignore_index, counts, self.usage.get("redraws", True))

    @cached_property
    def tried_options(self) -> tuple[list[Option], list[str]]:
        """The options that all implementations take, and the names of those that only some do."""
        variants, call = self.variants, self.call()
        sides = [variant.resolved() for variant in variants]
        found, lacking = options_of("argument", sides, call.args, {**call.kwargs, **self.options})
        if self.usage["builds"]:
            classes, options = (
                [each.resolved() for each in self.targets.variants()],
                self.targets.options,
            )
            given = {f"argument {n}": None for n, _ in enumerate(self._constructor_arguments())}
            more, others = options_of("constructor", classes, given, options)
            found, lacking = (
                found + [each for each in more if each.name not in given],
                lacking + others,
            )
        if all(isinstance(side, nn.Module) for side in sides):
            modes = {each.training for side in sides for each in side.modules()}
            found.insert(0, Option("mode", "mode", modes.pop() if len(modes) == 1 else None, bool))
        fixed = {*self.targets.subject_options, *self.targets.against_options}
        fixed |= {name for side in sides for name in getattr(side, "keywords", ())}
        return [each for each in found if each.name not in fixed], [*lacking, *sorted(fixed)]

    def derived(self, variation: Variation, generator: torch.Generator) -> Call:
        call, settings = (
            variations.make(self.example, variation, generator),
            variation.get("options", ()),
        )
        if built_with := self._values(settings, "constructor"):
            state = modules.state_of(self.variants, built_with)
            call = replace(call, state=state)
        call = call.replacing(call.inputs | self._values(settings, "argument"))
        if modes := self._values(settings, "mode"):
            call = replace(call, state={**call.state, modules.TRAINING: modes["mode"]})
        return with_moved_state(self._marked(call), generator)

    def why_invalid(self, call: Call) -> str:
        """Say why these inputs lie outside what the example or the user allows, if they do."""
        if reason := self.example.broken_rule(call):
            return reason
        if self.valid is None:
            return ""
        predicate, plain = resolved_or_refuse(self.valid), call.to("cpu")
        defaults = {each.name: each.value for each in self.tried_options[0]}
        given = defaults | dict(self.targets.options) | plain.inputs
        given |= call.state.get(modules.BUILT_WITH, {})
        try:
            with torch.no_grad():
                verdict = _call_with(predicate, given, list(plain.inputs.values()))
            holds = bool(
                computable(verdict).all() if isinstance(verdict, torch.Tensor) else verdict
            )
        except Exception as error:
            raise UsageError(f"the predicate `valid` raises {explain(error)}") from None
        return "" if holds else "the predicate `valid` drops these inputs"

    def oracle(
        self, call: Call, differentiated: Sequence[str] = (), calling: Calling | None = None
    ) -> Differentiator:
        torch.default_generator.manual_seed(0)
        load, in_place = self.variants[-1].load, self.usage.get("in_place", ())
        return Differentiator(load, call, self.options, differentiated, in_place, calling=calling)

    def _constructor_arguments(self) -> Sequence[Any]:
        return self.recipe[0].constructor_arguments() if self.recipe else ()

    def _marked(self, call: Call) -> Call:
        """Return a copy in the dtypes that the trusted code takes, with its gradients marked."""
        usage = self.usage
        call = call.to("cpu", ALL_DTYPES[usage["dtype"]] if usage.get("uniform") else None)
        for path, tensor in call.tensors().items() if "gradients" in usage else ():
            tensor.requires_grad_(path in usage["gradients"])
        return call

    def _values(self, settings: Sequence[Setting], place: str) -> dict[str, Any]:
        chosen = {name: stored for where, name, stored in settings if where == place}
        options = self.tried_options[0] if chosen else ()
        own = {each.name: each for each in options if each.place == place}
        return {name: own[name].restored(x) if name in own else x for name, x in chosen.items()}


def _call_with(predicate: Callable[..., Any], named: Mapping[str, Any], in_order: list[Any]) -> Any:
    """Give a predicate the arguments that it names, or else the inputs in order."""
    parameters = inspect.signature(predicate).parameters.values()
    own = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    if any(each.kind == each.VAR_POSITIONAL for each in parameters):
        return predicate(*in_order)
    if any(each.name not in named and each.default is each.empty for each in own):
        return predicate(*in_order[: len(own)])
    if len(own) < len(parameters):
        return predicate(**named)
    return predicate(**{each.name: named[each.name] for each in own if each.name in named})
