"""DTensors. An elementwise optimizer needs only each process's own part of them."""

import sys
from typing import Any

from torch import Tensor, distributed


def is_distributed(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import.
    return module is not None and isinstance(tensor, module.DTensor)


def may_be_replicated(tensor: Tensor) -> bool:
    """Whether other processes may hold copies of it that torch does not know of, as under DDP."""
    running = distributed.is_available() and distributed.is_initialized()
    return running and distributed.get_world_size() > 1 and not is_distributed(tensor)


def same_placements(first: Any, second: Any) -> bool:
    placements = [each.placements if is_distributed(each) else None for each in (first, second)]
    return bool(placements[0] == placements[1])


def local_part(tensor: Any, param: Any) -> Tensor:
    """The elements of a parameter, its gradient or its state that go with the parameter's own."""
    if not is_distributed(tensor):
        return tensor  # type: ignore[no-any-return]
    if tensor.placements != param.placements:  # Such as a gradient that is still a partial sum.
        tensor = tensor.redistribute(placements=param.placements)
    part = tensor.to_local()
    return part.wait() if hasattr(part, "wait") else part  # type: ignore[no-any-return]


def distributed_like(whole: Tensor, param: Any) -> Tensor:
    """The first process's `whole`, spread over the processes as the parameter is."""
    if not is_distributed(param):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, param.device_mesh, param.placements)


def gathered(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_distributed(tensor) else tensor  # type: ignore[no-any-return]
