"""Letting the twins of several ranks exchange their values, as the real runs do."""

from datetime import timedelta
from typing import Any

import torch.distributed as distributed

from gradgauge.core.torch_internals import leaves, map_leaves, unboxed

_PATIENCE = timedelta(minutes=2)


def ranks() -> int:
    started = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if started else 1


def wait_for(result: Any) -> None:
    """Wait until a collective operation has written its results."""
    for each in map(unboxed, leaves(result)):
        if isinstance(each, distributed.Work):
            each.wait()


class Collectives:
    """The twins are on the CPU, so they talk through a Gloo group beside each real group."""

    def __init__(self) -> None:
        self._groups: dict[tuple[int, ...], Any] = {}
        self.failed = False

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.failed:
            raise RuntimeError("another rank does not take part")
        try:
            result = func(*map_leaves(self._beside, args), **kwargs)
            wait_for(result)
        except Exception:
            self.failed = True
            raise
        return result

    def _beside(self, value: Any) -> Any:
        if not isinstance(group := unboxed(value), distributed.ProcessGroup):
            return value
        members = tuple(distributed.get_process_group_ranks(group))
        if members not in self._groups:
            self._groups[members] = distributed.new_group(
                list(members), _PATIENCE, "gloo", use_local_synchronization=True
            )
        return self._groups[members].boxed()
