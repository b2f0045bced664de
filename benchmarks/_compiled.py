"""torch.compile of a plain form, as a peer. Its first call holds the time to compile."""

import os
import shutil
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gradgauge import Unavailable, Variant


def compiled_function(plain: Callable[..., Any], workload: str) -> Variant:
    return _peer(lambda **arguments: _compile(plain)(**arguments), workload)


def compiled_optimizer(update: Callable[..., None], workload: str) -> Variant:
    """`update(weights, grads, state, t, **options)` works in place; `state` starts at 0."""
    return _peer(partial(_Packed, update), workload)


def _peer(target: Callable[..., Any], workload: str) -> Variant:
    return Variant(
        "torch_compile",
        target,
        devices=("cpu",),
        dtypes=("float32",),
        workloads=(workload,),
        slow=True,
    )


@cache
def _compile(plain: Callable[..., Any]) -> Callable[..., Any]:
    if not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++", "cl"))):
        raise Unavailable("torch.compile needs a C++ compiler")
    # A pool of compiling processes would still be starting up during the timing.
    return torch.compile(plain, dynamic=False, options={"compile_threads": 1})


class _Packed(torch.optim.Optimizer):
    """All tensors in one flat buffer, which is the compiler's best case."""

    def __init__(self, update: Callable[..., None], params: list[Tensor], **options: Any) -> None:
        super().__init__(params, options)
        self._update, self._options = _compile(update), options
        self._flat: list[Tensor] = []
        self._t = torch.zeros(())

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        if not self._flat:
            params = self.param_groups[0]["params"]
            self._flat = [_pack(params), _pack([param.grad for param in params])]
            self._flat.append(torch.zeros_like(self._flat[0]))
            self.state[params[0]]["flat"] = self._flat[-1]
        self._update(*self._flat, self._t.add_(1), **self._options)


def _pack(tensors: list[Tensor]) -> Tensor:
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.data = part.view_as(tensor)
    return flat
