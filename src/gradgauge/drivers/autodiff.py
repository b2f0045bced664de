"""Calling a function or module, and differentiating whatever it returns."""

import re
import zlib
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgauge.inputs.call import Call, named_leaves
from gradgauge.torch_internals import map_tensors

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


class Differentiator:
    """One function on one copy of the inputs."""

    def __init__(
        self,
        load: Callable[[Mapping[str, Any]], Callable[..., Any]],
        call: Call,
        options: Mapping[str, Any],
        differentiated: Collection[str],
        in_place: Collection[str],
        seed: int,
    ) -> None:
        self.call, self._in_place, self._seed = call, in_place, seed
        self._function = partial(load(call.state), **options)
        self._forward = partial(self._function, *call.args.values(), **call.kwargs)
        tensors = call.tensors().items()
        self.leaves = {name: x.requires_grad_() for name, x in tensors if name in differentiated}
        self._buffers = [name for name in call.state if name not in differentiated]
        self.upstream: dict[str, Tensor] = {}  # For each result. Missing ones are made when needed.

    def forward(self) -> Outcome:
        mutated: dict[str, Tensor] = {}
        if self._in_place:  # Autograd forbids overwriting a leaf, and a timed call must repeat.
            copies = {name: map_tensors(_copy, self.call.inputs[name]) for name in self._in_place}
            call, mutated = self.call.replacing(self.call.inputs | copies), Call(copies).tensors()
            value = self._function(*call.args.values(), **call.kwargs)
        else:
            value = self._forward()
        return Outcome(value, mutated | {name: self.call.state[name] for name in self._buffers}, {})

    def run(self, *, create_graph: bool = False) -> Outcome:
        outcome = self.forward()
        if self.leaves:
            outcome.gradients.update(self.backward(outcome.results(), create_graph=create_graph))
        return outcome

    def backward(self, results: dict[str, Any], **keeping: bool) -> dict[str, Tensor]:
        outputs = {name: x for name, x in results.items() if getattr(x, "requires_grad", False)}
        if not outputs:
            raise RuntimeError("no result requires grad, although the inputs do")
        for name in outputs.keys() - self.upstream.keys():
            self.upstream[name] = self._weights(outputs[name], name)
        gradients = torch.autograd.grad(
            list(outputs.values()),
            list(self.leaves.values()),
            [self.upstream[name] for name in outputs],
            materialize_grads=True,
            **keeping,
        )
        return dict(zip(self.leaves, gradients, strict=True))

    def hessian_product(self) -> dict[str, Tensor] | None:
        """Along a seeded direction. It is None if the gradients have no graph."""
        gradients = self.run(create_graph=True).gradients.values()
        along: Any = sum((each * self._weights(each)).sum() for each in gradients)
        if not along.requires_grad:
            return None
        products = torch.autograd.grad(along, list(self.leaves.values()), materialize_grads=True)
        return dict(zip(self.leaves, products, strict=True))

    def _weights(self, like: Tensor, name: str = "value") -> Tensor:
        """An upstream gradient. Ones would hide a backward pass that ignores or mixes it."""
        offset = zlib.crc32(name.removeprefix("value").encode())
        generator = torch.Generator().manual_seed(self._seed + 1 + offset)
        # Sixteenths from 1/2 to 1 are exact in every dtype.
        sizes = torch.randint(8, 17, like.shape, generator=generator) / 16
        signs = torch.randint(2, like.shape, generator=generator) * 2 - 1
        return (sizes * signs).to(like.dtype).to(like.device)


def refuses_second_derivatives(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or bool(_REFUSAL.search(str(error)))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
