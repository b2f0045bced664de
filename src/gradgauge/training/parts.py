"""A foreach call as one call for each tensor, so that no large tensor hides a small one."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Call
from gradgauge.core.snapshots import snapshot
from gradgauge.core.torch_internals import map_tensors

_FOR_EACH = re.compile(r"aten\._(foreach_|fused_(adam|sgd|adagrad))")
_KEPT_OF_EACH = 256


@dataclass
class Part:
    """A call, or a foreach call's share for one tensor."""

    live: Call
    index: int | None
    replayed: bool
    copies: dict[str, Tensor]  # From before the call, by path, and on the CPU.
    signature: Hashable = None  # What it shares with the calls that may stand for it.

    def before(self) -> Call:
        return self.live.with_tensors(self.copies.get(p, x) for p, x in self.live.tensors().items())

    def on_host(self) -> Call:
        call = self.before()
        return call if self.replayed else call.with_tensors(map(snapshot, call.tensors().values()))

    def share_of(self, value: Any) -> Any:
        if self.index is None or not value:
            return value
        if isinstance(value[0], Tensor):
            return value[self.index : self.index + 1]
        return list(map(self.share_of, value))


def split(operation: Any, call: Call) -> list[tuple[int | None, Call]]:
    first = next(iter(call.args.values()), None)
    if not (isinstance(first, list | tuple) and _FOR_EACH.match(str(operation))):
        return [(None, call)]

    def share(name: str, value: Any, index: int) -> Any:
        return value[index : index + 1] if _is_listed(name, value) else value

    return [
        (index, call.replacing({name: share(name, x, index) for name, x in call.inputs.items()}))
        for index in range(len(first))
    ]


def in_brief(parts: Sequence[Part]) -> Call:
    """The whole call with a little of each tensor, for a fault that needs the whole list."""

    def brief(x: Tensor) -> Tensor:
        return snapshot(x.flatten()[:_KEPT_OF_EACH] if x.dim() else x)

    shares = [map_tensors(brief, part.before().inputs) for part in parts]
    joined = dict(shares[0])
    for name in (name for name, value in shares[0].items() if _is_listed(name, value)):
        each = [share[name] for share in shares]
        joined[name] = (
            torch.cat(each) if isinstance(each[0], Tensor) else [x for y in each for x in y]
        )
    return parts[0].live.replacing(joined)


def _is_listed(name: str, value: Any) -> bool:
    return isinstance(value, list | tuple) or name == "scalars"
