"""Taking a card's free choices away, so that its results can be compared with the CPU's.

A card draws other random numbers than the CPU, and `topk(sorted=False)` may return any order.
"""

import re
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.torch_internals import TorchDispatchMode, leaves, map_leaves

_PLAIN_DRAW = re.compile(
    r"aten\._?(rand|normal|uniform|bernoulli|multinomial|exponential|poisson|geometric|cauchy|"
    r"log_normal|standard_gamma|sample_dirichlet|binomial)"
)
_DROPOUTS = ("aten.native_dropout.default", "npu._npu_dropout.default")
_THEIR_BACKWARDS = ("aten.native_dropout_backward.default", "npu.npu_dropout_backward.default")


class Settled(TorchDispatchMode):
    """Draws random numbers on the CPU, and sorts. `mattered` tells whether it has had to."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.mattered = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_a_fused_dropout(func, args):
            with self:
                return plain_dropout(func, args)
        if func is torch.ops.aten.topk.default and args[4:] == (False,):
            self.mattered, args = True, args[:4]
        self.mattered |= bool(_PLAIN_DRAW.match(str(func)))
        return drawn_on_the_host(func, args, kwargs)


def is_a_fused_dropout(func: Any, args: Any) -> bool:
    """Tell whether `plain_dropout` takes the place of this call."""
    if func.overloadpacket.__name__.endswith("dropout_backward"):
        return str(func) in _THEIR_BACKWARDS and args[1].dtype == torch.bool
    return "dropout" in func.__name__ and str(func) in _DROPOUTS and args[2:] != (False,)


def plain_dropout(func: Any, args: Any) -> Any:
    """Make a card's dropout, or its backward pass, from the operations that the CPU uses."""
    if str(func) in _DROPOUTS:
        mask = torch.empty_like(args[0], dtype=torch.bool).bernoulli_(1 - args[1])
        return args[0] * mask * _scale(args[1]), mask
    return args[0] * args[1] * (args[2] if func.namespace == "aten" else _scale(args[2]))


def drawn_on_the_host(func: Any, args: Any, kwargs: Any) -> Any:
    """Run an operation. If it is a plain draw on a card, it uses the CPU's generator."""
    given = leaves((args, kwargs)) if _PLAIN_DRAW.match(str(func)) else []
    places = [getattr(x, "device", x) for x in given if isinstance(x, Tensor | torch.device)]
    card = next((place for place in places if place.type not in ("cpu", "meta")), None)
    if card is None or any(
        isinstance(x, torch.Generator) and x.device.type != "cpu" for x in given
    ):
        return func(*args, **kwargs)
    originals: dict[int, Tensor] = {}

    def to_host(x: Any) -> Any:
        if isinstance(x, Tensor):
            originals[id(copy := x.cpu())] = x
            return copy
        return torch.device("cpu") if isinstance(x, torch.device) else x

    args, kwargs = map_leaves(to_host, (args, kwargs))
    drawn = func(*args, **kwargs)
    if (target := originals.get(id(drawn))) is None:
        return drawn.to(card)
    return (target if target.shape == drawn.shape else target.resize_(drawn.shape)).copy_(drawn)


def _scale(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0
