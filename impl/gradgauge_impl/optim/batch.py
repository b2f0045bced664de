"""Sorting a group's parameters into batches that one kernel or foreach call can update.

A step works on the tensors that the parameters, gradients and state hold at that moment, so it
cannot see stale data. The sorting and the packing of small states are remembered, behind a guard.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradgauge_impl._backend import Form
from gradgauge_impl._boundary import AddressTable, is_addressable, place
from gradgauge_impl.optim.chunks import GRAD, WEIGHT, Chunk, chunks
from gradgauge_impl.optim.packs import Pack, is_packable
from gradgauge_impl.optim.shards import is_distributed, local_part

State = dict[str, Any]
BufferNames = Callable[[torch.dtype], tuple[str, ...]]


class Kind(NamedTuple):
    """What the parameters of a batch have in common."""

    device: torch.device
    dtype: torch.dtype
    form: Form
    # Whether weight, gradient and state lie in their own memory without gaps, in the same order.
    aligned: bool
    # Parameters that share memory take turns, in separate batches.
    turn: int
    distributed: bool
    small: bool


@dataclass(frozen=True, slots=True)
class Batch:
    kind: Kind
    params: list[Tensor]
    states: list[State]
    # The weights, the gradients and each state tensor; of a DTensor, this process's part.
    tensors: dict[str, list[Tensor]]
    # Where each tensor would start, and the last one end, if they were laid end to end.
    offsets: NDArray[np.int64]
    tables: dict[str, AddressTable]
    uploads: dict[str, Any]  # What a Triton kernel has on the device. It lasts as the plan does.
    pack: Pack | None

    def chunks(self, *, reads_weights: bool = True, as_one: bool = True) -> Iterator[Chunk]:
        """For a portable step. `as_one` is whether the same numbers apply to every member."""
        if self.pack and as_one:
            return self.pack.chunks(self.tensors[WEIGHT], self.tensors[GRAD], reads_weights)
        return chunks(self.tensors, int(self.offsets[-1]))


class Plan:
    """The batches of one group, valid while no tensor changes its shape, strides or type."""

    def __init__(
        self,
        params: list[Tensor],
        grads: list[Tensor],
        states: list[State],
        names: BufferNames,
        choose: Callable[..., Form],
        earlier: "Plan | None",
    ) -> None:
        indices: defaultdict[Kind, list[int]] = defaultdict(list)
        turns: Counter[int] = Counter()
        for index, (param, grad, state) in enumerate(zip(params, grads, states, strict=True)):
            given = param, grad, *(state[name] for name in names(param.dtype))
            weight, *others = (local_part(tensor, param) for tensor in given)
            form = choose(weight, *others, obstacle=_obstacle(weight, others[0]))
            aligned = form != "portable" and all(
                is_addressable(each, weight.device.type) and same_order(each, others[-1])
                for each in (weight, *others)
            )
            start, distributed = place(weight), is_distributed(param)
            # A Triton kernel is quicker if each tensor starts at a multiple of 16 bytes.
            small = form != "triton" and not distributed and is_packable(weight, *others)
            kind = Kind(weight.device, param.dtype, form, aligned, turns[start], distributed, small)
            indices[kind].append(index)
            turns[start] += start != 0
        self._count = len(params)
        old = earlier.packs if earlier else []
        self._parts = [
            _Part(kind, own, names(kind.dtype), (params, grads, states), old)
            for kind, own in indices.items()
        ]
        self.packs: list[Pack] = [part.pack for part in self._parts if part.pack]
        for pack in (pack for pack in old if pack not in self.packs):
            pack.release()

    def batches(
        self, params: list[Tensor], grads: list[Tensor], states: list[State], names: BufferNames
    ) -> list[Batch] | None:
        """None once the plan no longer fits."""
        if len(params) != self._count or any(p.names != names(p.kind.dtype) for p in self._parts):
            return None
        batches = []
        for part in self._parts:
            try:
                batch = part.batch(params, grads, states)
            except KeyError:  # The state was cleared.
                return None
            if batch is None:
                return None
            batches.append(batch)
        return batches


class _Part:
    """The members of one batch, and what their tensors were like."""

    def __init__(
        self,
        kind: Kind,
        indices: list[int],
        names: tuple[str, ...],
        group: tuple[list[Tensor], list[Tensor], list[State]],
        packs: list[Pack],
    ) -> None:
        self.kind, self.names, self._indices = kind, names, indices
        self._uploads: dict[str, Any] = {}
        params, grads, states = self._take(group[0]), self._take(group[1]), self._take(group[2])
        tensors, self.pack = self._tensors(params, grads, states), None
        self._offsets = np.cumsum([0, *map(Tensor.numel, tensors[WEIGHT])], dtype=np.int64)
        if kind.small and len(indices) > 1:
            kept = next((pack for pack in packs if pack.holds(tensors)), None)
            self.pack = kept or Pack(names, states, params)
        own: Any = self.pack.tables if self.pack else {}
        self._tables = {n: own.get(n) or AddressTable(f"a {n}", x) for n, x in tensors.items()}

    def batch(self, params: list[Tensor], grads: list[Tensor], states: list[State]) -> Batch | None:
        params, states = self._take(params), self._take(states)
        tensors = self._tensors(params, self._take(grads), states)
        for name, table in self._tables.items():
            # A weight that has moved may now share its memory with another.
            if not table.update(tensors[name], may_move=name != WEIGHT):
                return None
        lasting = self._offsets, self._tables, self._uploads, self.pack
        return Batch(self.kind, params, states, tensors, *lasting)

    def _take(self, items: list[Any]) -> list[Any]:
        return items if len(self._indices) == len(items) else [items[i] for i in self._indices]

    def _tensors(
        self, params: list[Tensor], grads: list[Tensor], states: list[State]
    ) -> dict[str, list[Tensor]]:
        tensors = {WEIGHT: params, GRAD: grads}
        tensors |= {name: list(map(itemgetter(name), states)) for name in self.names}
        if not self.kind.distributed:
            return tensors
        return {name: list(map(local_part, each, params)) for name, each in tensors.items()}


def same_order(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors of one shape keep their elements at the same offsets."""
    axes = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(size <= 1 or left == right for size, left, right in axes)


def _obstacle(weight: Tensor, grad: Tensor) -> str | None:
    same = grad.dtype == weight.dtype
    return None if same else f"a {weight.dtype} parameter has a {grad.dtype} gradient"
