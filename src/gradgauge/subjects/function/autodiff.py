"""Calling a function or module, and differentiating whatever it returns."""

import re
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgauge.core.call import Call, named_leaves
from gradgauge.core.layouts import lay_out
from gradgauge.core.tensors import all_finite, computable, identical
from gradgauge.core.torch_internals import map_tensors, without_modes
from gradgauge.declarations.workload import Calling

# How torch and authors say that there is no double backward. Any other error there is a fault.
_REFUSAL = re.compile(
    r"once_differentiable|differentiate twice|not (\w+ )?(implement|support)|n't support|"
    r"unsupported|no autograd formula|double.backward|(second|higher).(order|deriv)|"
    r"create_graph|Can't call numpy",
    re.IGNORECASE,
)


class Outcome(NamedTuple):
    value: Any
    mutated: dict[str, Tensor]  # The overwritten inputs and a module's buffers, after the call.
    gradients: dict[str, Tensor]

    def results(self) -> dict[str, Any]:
        after = {f"{name} after the call": tensor for name, tensor in self.mutated.items()}
        return named_leaves("value", self.value) | after

    def quantities(self) -> dict[str, Any]:
        """Return the results and the gradients, by the names of their checks."""
        return self.results() | {f"gradient of {name}": x for name, x in self.gradients.items()}

    def snapshot(self) -> "Outcome":
        """Return a copy on the CPU, which no later call can overwrite."""
        copy: Outcome = map_tensors(lambda x: x.detach().to("cpu", copy=True), self)
        return copy


class Differentiator:
    """Runs one function, forward and backward, on its own copy of the inputs."""

    def __init__(
        self,
        load: Callable[[Mapping[str, Any]], Callable[..., Any]],
        call: Call,
        options: Mapping[str, Any],
        differentiated: Collection[str],
        in_place: Collection[str] = (),
        seed: int = 0,
        calling: Calling | None = None,
    ) -> None:
        self.call, self._in_place, self._seed = call, in_place, seed
        self._calling = calling or Calling()
        self._function = partial(load(call.state), **options)
        self._forward = partial(self._function, *call.args.values(), **call.kwargs)
        state = call.state.items()  # A module's constants are nested, and are no results.
        self._buffers = [n for n, x in state if isinstance(x, Tensor) and not x.requires_grad]
        tensors = call.tensors().items()
        marked = {name: x.requires_grad_(name in differentiated) for name, x in tensors}
        self.leaves = {name: x for name, x in marked.items() if name in differentiated}
        self.upstream: dict[str, Tensor] = {}  # For each result. Missing ones are made when needed.
        self.perturb: Callable[[Tensor], Tensor] = lambda x: x  # A noisy run moves them too.

    def forward(self) -> Outcome:
        mutated: dict[str, Tensor] = {}
        if self._in_place:  # Autograd forbids overwriting a leaf, and a timed call must repeat.
            copies = {name: map_tensors(_copy, self.call.inputs[name]) for name in self._in_place}
            call, mutated = self.call.replacing(self.call.inputs | copies), Call(copies).tensors()
            value = self._function(*call.args.values(), **call.kwargs)
        else:
            value = self._forward()
        return Outcome(value, mutated | {name: self.call.state[name] for name in self._buffers}, {})

    def run(self, **keeping: bool) -> Outcome:
        return self.backward(self.forward(), **keeping)

    def backward(self, outcome: Outcome, **keeping: bool) -> Outcome:
        if not self.leaves and type(outcome.value) is Tensor:
            return outcome
        if not self.leaves:  # A subclass may put its work off until it is used.
            used: Outcome = map_tensors(lambda x: x if type(x) is Tensor else x.clone(), outcome)
            return used
        results, only = outcome.results().items(), self._calling.used
        outputs = {name: x for name, x in results if getattr(x, "requires_grad", False)}
        if not (outputs := {name: x for name, x in outputs.items() if only in (None, name)}):
            raise RuntimeError(
                f"{only or 'the result'} does not require grad, although an input does"
            )
        for name in (name for name in outputs if name not in self.upstream):
            with without_modes():  # Making it is no part of the computation.
                self.upstream[name] = self.perturb(self._upstream_for(outputs[name], name))
        gradients = torch.autograd.grad(
            list(outputs.values()),
            list(self.leaves.values()),
            [self.upstream[name] for name in outputs],
            materialize_grads=True,
            **keeping,
        )
        return Outcome(*outcome[:2], dict(zip(self.leaves, gradients, strict=True)))

    def kept_its_upstream(self) -> bool:
        held = self.upstream.items()
        return all(identical(x, self._upstream_for(x, name)) for name, x in held)

    def refill(self, values: Call) -> None:
        """Put other values into the same tensors."""
        with torch.no_grad():
            new = values.tensors()
            for name, tensor in self.call.tensors().items():
                tensor.copy_(new[name])

    def hessian_product(self) -> dict[str, Tensor] | None:
        """Return the Hessian times a seeded direction, or None if the gradients have no graph."""
        gradients = self.run(create_graph=True).gradients.values()
        with without_modes():
            directions = [self._weights(each).to(each.device) for each in gradients]
        pairs = zip(gradients, directions, strict=True)
        along: Any = sum((computable(x) * computable(way.to(x.dtype))).sum() for x, way in pairs)
        if not along.requires_grad:
            return None
        products = torch.autograd.grad(along, list(self.leaves.values()), materialize_grads=True)
        return dict(zip(self.leaves, products, strict=True))

    def is_once_differentiable(self) -> bool:
        """Tell whether any backward pass in the graph is marked `once_differentiable`.

        Inside a larger function, that decorator drops terms where it is meant to raise.
        """
        outcome = self.run(retain_graph=True)
        self.upstream = {name: x.detach().requires_grad_() for name, x in self.upstream.items()}
        gradients = self.backward(outcome, create_graph=True).gradients.values()
        return any(node.name().endswith("::Error") for node in _graph(gradients))

    def _upstream_for(self, like: Tensor, name: str) -> Tensor:
        weights, calling = self._weights(like, name), self._calling
        if calling.upstream == "ones":
            weights = torch.ones_like(weights)
        elif calling.upstream == "rows" and weights.dim():
            weights = weights[:1].expand_as(weights)
        elif calling.upstream == "sparse" and weights.dim():
            weights = weights * (weights.abs() > 0.75)
            weights[: len(weights) // 4] = 0
        scaled = (weights * calling.loss_scale).to(like.dtype).to(like.device)
        return lay_out(scaled, calling.upstream_layout)

    def _weights(self, like: Tensor, name: str = "value") -> Tensor:
        """Return an upstream gradient. Ones would hide a backward pass that ignores or mixes it."""
        offset = zlib.crc32(name.removeprefix("value").encode())
        return _eighths(like.shape, self._seed + 1 + offset).float() / 8


@lru_cache(maxsize=8)  # Every noisy run needs the same ones.
def _eighths(shape: torch.Size, seed: int) -> Tensor:
    """Draw signed eighths from 1/2 to 1, which are exact in every dtype. A lone one is not 1."""
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.randint(4, 9 if shape.numel() > 1 else 8, shape, generator=generator)
    signs = torch.randint(2, shape, generator=generator) * 2 - 1
    return (sizes * signs).to(torch.int8)


def has_custom_backward(results: Iterable[Tensor]) -> bool:
    """Return whether anyone has written a backward pass by hand on the way to these results."""
    by_hand = torch.autograd.function.BackwardCFunction
    return any(isinstance(node, by_hand) or "CppNode" in node.name() for node in _graph(results))


def _graph(results: Iterable[Tensor]) -> set[Any]:
    waiting, seen = [x.grad_fn for x in results], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def refuses_second_derivatives(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or bool(_REFUSAL.search(str(error)))


def is_in_the_domain(call: Call, results: dict[str, Any]) -> bool:
    """Tell whether the results are finite, except where they hand on a mask of the inputs."""
    for x in (x for x in results.values() if isinstance(x, Tensor) and not all_finite([x])):
        alike = (each for each in call.tensors().values() if each.shape == x.shape)
        masks = (computable(each).isinf() for each in alike)
        if x.isnan().any() or not any((mask | x.isfinite()).all() for mask in masks):
            return False
    return True


def other_values(call: Call) -> Call:
    """Return inputs of the same kind on which any function should give another answer."""

    def other(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        values = computable(x.detach())
        rolled = values.roll(1, 0) if x.dim() else values
        return (0.75 * rolled).to(x.dtype).requires_grad_(x.requires_grad)

    return call.with_tensors(map(other, call.tensors().values()))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
