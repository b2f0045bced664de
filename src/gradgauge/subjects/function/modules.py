"""Deciding which tensors a module under test shares with the trusted module.

Two modules can only be compared if they hold the same weights, so the trusted module gets the
subject's parameters. It also gets the buffers that accumulate, such as running statistics. Any
other buffer, such as a table of rotary frequencies, is part of the formula. Each module keeps its
own copy of such a constant, or a wrong one would be copied into the oracle and pass.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.core.call import Call
from gradgauge.core.errors import UsageError
from gradgauge.core.tensor_files import listing
from gradgauge.core.tensors import identical
from gradgauge.declarations.variant import Variant, module_state, with_state
from gradgauge.numerics.arithmetic import in_float64
from gradgauge.subjects.function.autodiff import other_values

# Entries of a call's state: a module's mode, and other options for its constructor.
TRAINING, BUILT_WITH = "is training", "built with"


@dataclass(frozen=True)
class AnyFunction(Variant):
    """A function, a module, or a module's class whose options are its arguments.

    Args:
        built_from: For a class, gives its positional arguments.
        names: A module's own names for the shared tensors.
    """

    built_from: Callable[[], Sequence[Any]] | None = None
    names: Mapping[str, str] = field(default_factory=dict)

    def series_definition(self) -> object:
        """Return what the versions of stored series are made from. A change starts them anew."""
        return {key.name: getattr(self, key.name) for key in fields(Variant)}

    def resolved(self, **built_with: Any) -> Any:
        target = super().resolved()
        if not (self.built_from and isinstance(target, type)):
            return target
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(0)
            return target(*self.built_from(), **{**self.options, **built_with})

    def load(self, state: Mapping[str, Any] | None = None) -> Callable[..., Any]:
        own = state or {}
        target = self.resolved(**own.get(BUILT_WITH, {}))
        bound = with_state(target, state, self.names, own.get(_constants_key(self)))
        if TRAINING in own:
            bound = partial(_in_mode, target, own[TRAINING], bound)
        bound = bound if self.built_from else partial(bound, **self.options)
        return bound if self.adapter is None else partial(self.adapter, bound)


def state_of(
    variants: Sequence[Variant], built_with: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return a call's state: the shared tensors by name, and a dict of each module's constants.

    It raises if the options `built_with` give the modules parameters that they cannot share.
    """
    state: dict[str, Any] = {BUILT_WITH: dict(built_with)} if built_with else {}
    for variant in reversed(variants):  # The subject comes last, so its tensors are shared.
        assert isinstance(variant, AnyFunction)
        if isinstance(module := variant.resolved(**built_with or {}), nn.Module):
            own = module_state(module)
            shared = {
                name: own.pop(theirs) for name, theirs in variant.names.items() if theirs in own
            }
            unlike = any(state.get(name, x).shape != x.shape for name, x in shared.items())
            if built_with and (unlike or any(x.requires_grad for x in own.values())):
                raise ValueError("these options give the modules other parameters")
            state |= shared
            if own:
                state[_constants_key(variant)] = {name: x.detach() for name, x in own.items()}
    return state


def shared_tensors(
    subject: nn.Module, trusted: nn.Module, call: Call, trusted_call: Call
) -> dict[str, str]:
    """Map the subject's names of the learned and accumulated tensors to the trusted module's."""
    mine, theirs = _changing(subject, call), _changing(trusted, trusted_call)
    pairs = _paired(subject, trusted).items()
    return {name: other for name, other in pairs if name in mine or other in theirs}


def missing_parameters(trusted: nn.Module, shared: Mapping[str, str]) -> list[str]:
    return [name for name, _ in trusted.named_parameters() if name not in shared.values()]


def differing_constants(
    subject: nn.Module, trusted: nn.Module, shared: Mapping[str, str]
) -> list[str]:
    mine, theirs = module_state(subject), module_state(trusted)
    pairs = ((a, b) for a, b in _paired(subject, trusted).items() if a not in shared)
    return [a for a, b in pairs if not torch.allclose(mine[a].double(), theirs[b].double())]


def _in_mode(
    module: nn.Module, training: bool, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call the user's module in a mode, and leave it in the one that it had."""
    modes = {each: each.training for each in module.modules()}
    module.train(training)
    try:
        return call(*args, **kwargs)
    finally:
        for each, mode in modes.items():
            each.training = mode


def _constants_key(variant: Variant) -> str:
    return f"constants of {variant.name}"


def _paired(subject: nn.Module, trusted: nn.Module) -> dict[str, str]:
    """Pair the tensors by name, or else in order."""
    mine, theirs = module_state(subject), module_state(trusted)
    parameters = dict(subject.named_parameters())
    pairs = {n: n for n, x in mine.items() if n in theirs and x.shape == theirs[n].shape}
    if not parameters.keys() <= pairs.keys():
        pairs = _in_order(parameters, dict(trusted.named_parameters()))
    if not parameters.keys() <= pairs.keys():
        raise UsageError(
            "the two modules must have the same parameters, by name or in order. The subject has "
            f"{listing(mine)}, and the trusted module {listing(theirs) or 'none'}"
        )
    buffers = {name: x for name, x in subject.named_buffers() if name not in pairs}
    others = {name: x for name, x in trusted.named_buffers() if name not in pairs.values()}
    alike = [x.shape for x in buffers.values()] == [x.shape for x in others.values()]
    return pairs | (_in_order(buffers, others) if alike else {})


def _in_order(mine: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> dict[str, str]:
    """Pair each tensor with the next one of its shape."""
    remaining = iter(theirs)
    found = {
        name: next((other for other in remaining if theirs[other].shape == x.shape), None)
        for name, x in mine.items()
    }
    return {name: other for name, other in found.items() if other is not None}


def _changing(module: nn.Module, call: Call) -> set[str]:
    """Return the names of the parameters, and of the buffers that training keeps changing.

    A cache is filled by the first call and then stays as it is, so only the second call counts.
    """
    names = {name for name, _ in module.named_parameters()}
    if next(module.buffers(), None) is None:
        return names
    first, second = (each.to("cpu", torch.float64) for each in (other_values(call), call))
    try:
        twin = copy.deepcopy(module).to("cpu", torch.float64).train()
        with torch.no_grad(), in_float64():
            twin(*first.args.values(), **first.kwargs)
            before = {name: x.clone() for name, x in twin.named_buffers()}
            for parameter in twin.parameters():  # A spectral norm follows the weights.
                parameter.add_(torch.rand_like(parameter), alpha=0.01)
            twin(*second.args.values(), **second.kwargs)
    except Exception:  # The checks will report it.
        return names
    return names | {name for name, x in twin.named_buffers() if not identical(x, before.get(name))}
