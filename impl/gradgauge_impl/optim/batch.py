"""Sorting a group's parameters into batches that one kernel or foreach call can update.

Nothing is packed. A step works on the tensors that the parameters, gradients and state hold at
that moment, so it cannot see stale data. Only the sorting is remembered, behind a guard.
"""

import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradgauge_impl._backend import Backend, use_fused
from gradgauge_impl._torch_internals import layout_guard

State = dict[str, Any]
BufferNames = Callable[[torch.dtype], tuple[str, ...]]


class Kind(NamedTuple):
    """What the parameters of a batch have in common."""

    device: torch.device
    dtype: torch.dtype
    fused: bool
    # Whether weight, gradient and state lie in memory without gaps and in the same order.
    aligned: bool
    # Parameters that share memory take turns, in separate batches.
    turn: int


@dataclass(frozen=True, slots=True)
class Batch:
    kind: Kind
    params: list[Tensor]
    grads: list[Tensor]
    states: list[State]
    buffers: dict[str, list[Tensor]]
    # Where each tensor would start, and the last one end, if they were laid end to end.
    offsets: NDArray[np.int64]
    addresses: NDArray[np.int64]  # Of the parameters.

    def tensors(self) -> list[Tensor]:
        return [*self.params, *self.grads, *chain.from_iterable(self.buffers.values())]


class Plan:
    """The batches of one group, valid while no tensor changes its shape, strides or type."""

    def __init__(
        self,
        params: list[Tensor],
        grads: list[Tensor],
        states: list[State],
        names: BufferNames,
        backend: Backend,
    ) -> None:
        self._addresses = addresses(params)
        members: defaultdict[Kind, list[int]] = defaultdict(list)
        turns: Counter[int] = Counter()
        for index, (param, grad, state) in enumerate(zip(params, grads, states, strict=True)):
            fused = _fuses(backend, param, grad)
            buffer = state[names(param.dtype)[0]]
            aligned = fused and same_order(param, buffer) and same_order(grad, buffer)
            address = param.data_ptr()
            members[Kind(param.device, param.dtype, fused, aligned, turns[address])].append(index)
            turns[address] += address != 0
        self._members = {
            kind: (indices, np.cumsum([0, *(params[i].numel() for i in indices)], dtype=np.int64))
            for kind, indices in members.items()
        }
        self._names = [names(kind.dtype) for kind in members]
        self._guards = [
            layout_guard(batch.tensors()) for batch in self.batches(params, grads, states)
        ]

    def batches(
        self, params: list[Tensor], grads: list[Tensor], states: list[State]
    ) -> list[Batch]:
        batches = []
        for names, (kind, (indices, offsets)) in zip(
            self._names, self._members.items(), strict=True
        ):
            own_states = _take(states, indices)
            buffers = {name: [state[name] for state in own_states] for name in names}
            own_params, own_grads = _take(params, indices), _take(grads, indices)
            places = (
                self._addresses
                if len(indices) == len(params)
                else _frozen(self._addresses[indices])
            )
            batches.append(Batch(kind, own_params, own_grads, own_states, buffers, offsets, places))
        return batches

    def batches_if_valid(
        self, params: list[Tensor], grads: list[Tensor], states: list[State], names: BufferNames
    ) -> list[Batch] | None:
        if addresses(params).tobytes() != self._addresses.tobytes():
            return None
        if [names(kind.dtype) for kind in self._members] != self._names:
            return None
        try:
            batches = self.batches(params, grads, states)
        except KeyError:  # The state was cleared.
            return None
        guarded = zip(self._guards, batches, strict=True)
        return batches if all(guard(*batch.tensors()) for guard, batch in guarded) else None


def addresses(tensors: Sequence[Tensor]) -> NDArray[np.int64]:
    return np.frombuffer(struct.pack(f"{len(tensors)}q", *map(Tensor.data_ptr, tensors)), np.int64)


def same_order(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors of one shape keep their elements at the same offsets."""
    axes = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(size <= 1 or left == right for size, left, right in axes)


def _frozen(array: NDArray[np.int64]) -> NDArray[np.int64]:
    array.flags.writeable = False  # As `addresses` gives them, or Numba would compile again.
    return array


def _take(items: list[Any], indices: list[int]) -> list[Any]:
    return items if len(indices) == len(items) else [items[i] for i in indices]


def _fuses(backend: Backend, param: Tensor, grad: Tensor) -> bool:
    obstacle = None
    if grad.dtype != param.dtype:
        obstacle = f"a {param.dtype} parameter has a {grad.dtype} gradient"
    elif param.is_neg() or grad.is_neg():
        obstacle = "a parameter or its gradient is a negated view"
    return use_fused(backend, param, grad, obstacle=obstacle)
