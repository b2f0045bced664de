"""Every private torch interface that the harness uses. Each has a test."""

from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._C._profiler import _EventType
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# Optimizers import this on first use, which takes over a second.
SLOW_IMPORT = "torch._dynamo"
leaves = _pytree.tree_leaves
negate_all = torch._foreach_neg_
operation_names = torch._C._dispatch_get_all_op_names
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
custom_backend_name = torch._C._get_privateuse1_backend_name
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, tree)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    return _pytree.tree_map(function, tree)


def version(tensor: Tensor) -> int:
    """How often it has been overwritten."""
    return tensor._version


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """Those with storage of their own behind a sparse or quantised tensor, or else itself."""
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        return [inner for name in flatten()[0] for inner in inner_tensors(getattr(tensor, name))]
    return [tensor._indices(), tensor._values()] if tensor.is_sparse else [tensor]


def operator_arguments(target: Any) -> list[str] | None:
    """The names of a `torch.library` operator's arguments. It is None for any other callable."""
    operator = getattr(target, "_opoverload", target)
    if isinstance(operator, torch._ops.OpOverloadPacket):
        operator = getattr(operator, operator.overloads()[0])
    if not isinstance(operator, torch._ops.OpOverload) or operator.namespace == "aten":
        return None
    return [argument.name for argument in operator._schema.arguments]


def written_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    declared = operation._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return [
        given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write
    ]


def allocations(profile: Any) -> list[tuple[int, int]]:
    """The address and size of each block, in time order. A freed block has a negative size."""

    def within(events: Iterable[Any]) -> Iterator[Any]:
        for event in events:
            if event.tag == _EventType.Allocation:
                yield event
            yield from within(event.children)

    events = within(profile.kineto_results.experimental_event_tree())
    ordered = sorted(events, key=lambda event: event.start_time_ns)
    return [(event.extra_fields.ptr, event.extra_fields.alloc_size) for event in ordered]


def register_backend(name: str, module: ModuleType) -> None:
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend(name, backend_module=module)


def empty_backend_tensor(dtype: torch.dtype) -> Tensor:
    return torch._C._acc.create_empty_tensor((0,), dtype)


def storage_at(address: int, device: str, size: int) -> Any:
    return torch._C._construct_storage_from_data_pointer(address, torch.device(device), size)
