"""Taking an optimizer's own randomness in hand."""

from typing import Any

import torch

from gradgauge.core.torch_internals import TorchDispatchMode


class GlobalGenerator(TorchDispatchMode):
    """Makes code that has a generator of its own draw from the global one, which can be seeded."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.draws = self.used = False  # Whether it drew at all, and from such a generator.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.draws |= torch.Tag.nondeterministic_seeded in func.tags
        if kwargs and kwargs.get("generator") is not None:
            self.used, kwargs = True, kwargs | {"generator": None}
        return func(*args, **(kwargs or {}))
