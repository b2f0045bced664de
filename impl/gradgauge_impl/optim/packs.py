"""The state of small tensors in flat buffers, of which the optimizer's `state` holds views.

One operation on a buffer then does the work of a launch for every few tensors. The weights and
gradients stay where the user has them.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from gradgauge_impl._boundary import ViewTable, is_addressable
from gradgauge_impl.optim.chunks import GRAD, WEIGHT, Chunk, chunk_size

_FEWEST_IN_A_CHUNK = 32  # Larger tensors gain less than gathering them costs.


def is_packable(weight: Tensor, grad: Tensor, *buffers: Tensor) -> bool:
    kind = weight.device.type
    return (
        0 < weight.numel() <= chunk_size(weight.device) // _FEWEST_IN_A_CHUNK
        and weight.is_contiguous()
        and grad.dtype == weight.dtype
        and all(is_addressable(each, kind) for each in (weight, grad, *buffers))
        and not torch.is_inference_mode_enabled()
    )


class Pack:
    def __init__(
        self, names: tuple[str, ...], states: list[dict[str, Any]], weights: list[Tensor]
    ) -> None:
        self._kinds, self._flat = [(x.shape, x.dtype) for x in weights], dict[str, Tensor]()
        self._all_vectors = all(each.dim() == 1 for each in weights)
        self._runs: list[tuple[slice, dict[str, Tensor], list[Tensor]]] = []
        moved = set[int]()
        for name in names:
            buffers = [state[name] for state in states]
            flat = self._flat[name] = torch.cat([each.reshape(-1) for each in buffers])
            for state, buffer, view in zip(states, buffers, _views(flat, buffers), strict=True):
                if id(buffer) in moved:
                    state[name] = view
                else:  # Whoever holds this tensor goes on seeing the state.
                    buffer.data = view
                    moved.add(id(buffer))
        self.tables = {n: ViewTable(self._flat[n], [each[n] for each in states]) for n in names}

    def holds(self, tensors: dict[str, list[Tensor]]) -> bool:
        return (
            tensors.keys() == {WEIGHT, GRAD, *self.tables}
            and self._kinds == [(x.shape, x.dtype) for x in tensors[WEIGHT]]
            and all(table.update(tensors[n], may_move=False) for n, table in self.tables.items())
        )

    def chunks(self, weights: list[Tensor], grads: list[Tensor], reads: bool) -> Iterator[Chunk]:
        """Yield runs of tensors as one flat tensor each, and write each run's weights back."""
        self._runs = self._runs or list(self._cut(weights))
        for members, flat, views in self._runs:
            scratch = flat[WEIGHT]
            if self._all_vectors:  # Joining them is three times as fast as copying.
                gradient = torch.cat(grads[members])
                if reads:
                    torch.cat(weights[members], out=scratch)
            else:
                torch._foreach_copy_(views, grads[members])
                gradient = scratch.clone()
                if reads:
                    torch._foreach_copy_(views, weights[members])
            yield Chunk({GRAD: [gradient]} | {n: [x] for n, x in flat.items()}, [members.start])
            torch._foreach_copy_(weights[members], views)

    def release(self) -> None:
        """Copy out what still lies here, or one idle parameter would keep a whole buffer alive."""
        for table in self.tables.values():
            for view in table.remaining():
                view.data = view.clone()

    def _cut(
        self, weights: list[Tensor]
    ) -> Iterator[tuple[slice, dict[str, Tensor], list[Tensor]]]:
        offsets = [0, *accumulate(map(Tensor.numel, weights))]
        limit, starts = chunk_size(weights[0].device), [0]
        for index, end in enumerate(offsets[1:]):
            if end - offsets[starts[-1]] > limit:
                starts.append(index)
        runs = list(pairwise([*starts, len(weights)]))
        scratch = weights[0].new_empty(max(offsets[stop] - offsets[start] for start, stop in runs))
        for start, stop in runs:
            flat = {name: x[offsets[start] : offsets[stop]] for name, x in self._flat.items()}
            flat[WEIGHT] = scratch[: offsets[stop] - offsets[start]]
            yield slice(start, stop), flat, _views(flat[WEIGHT], weights[start:stop])


def _views(flat: Tensor, models: list[Tensor]) -> list[Tensor]:
    parts = flat.split_with_sizes([each.numel() for each in models])
    return [part.view(model.shape) for part, model in zip(parts, models, strict=True)]
