"""A torch back end whose tensors live in host memory and run the CPU's kernels.

To torch its type is "npu", so that code written for Ascend takes its usual branches. It cannot be
removed from a process.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gradgauge.core import torch_internals
from gradgauge.core.torch_internals import CPU_KEYS

PLACE = "npu:0"

_aten = torch.ops.aten
_POINT_AT_STORAGE = _aten.set_.source_Storage_storage_offset
# These only rearrange a tensor's description, which the CPU's code does for any device.
_METADATA_OPERATIONS = (
    _aten.as_strided.default,
    _aten.view.default,
    _aten._reshape_alias.default,
    _aten.unfold.default,
    _aten.view_as_real.default,
    _aten.view_as_complex.default,
    _aten.is_set_to.default,
    _aten.set_.source_Tensor,
    _aten.set_.source_Storage,
    _POINT_AT_STORAGE,
)
# A fallback would not do: convolutions go to a hook that only C++ can fill, and torch.tensor
# looks the allocations up by name while a dispatch mode is on.
_REGISTERED_BY_NAME = (
    _aten.convolution.default,
    _aten.convolution_backward.default,
    _aten.empty.memory_format,
    _aten.empty_strided.default,
)

_libraries: list[torch.library.Library] = []  # A registration lasts as long as its library.
_recordings: list[list[str]] = []


def install() -> None:
    torch_internals.register_backend("npu", _module())
    anything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([anything, aten])
    anything.fallback(_run_on_host, "PrivateUse1")
    aten.impl("_copy_from", _copy, "PrivateUse1")
    for operation in _METADATA_OPERATIONS:
        aten.impl(operation, partial(operation.redispatch, CPU_KEYS), "PrivateUse1")
    for operation in _REGISTERED_BY_NAME:
        aten.impl(operation, partial(_run_on_host, operation), "PrivateUse1")
    # torch would break these into an allocation and a call with out=, each a trip through Python.
    for name in torch_internals.operation_names():
        if name.startswith("aten::") and is_structured(name):
            base, _, overload = name.removeprefix("aten::").partition(".")
            operation = getattr(getattr(_aten, base), overload or "default")
            aten.impl(operation, partial(_run_on_host, operation), "PrivateUse1")
    _spare_the_missing_allocator()


def is_structured(name: str) -> bool:
    """Tell whether torch derives the operation from its `out=` form, if a back end has that."""
    keys = ("CPU", "CompositeExplicitAutogradNonFunctional")
    return all(torch_internals.has_kernel(name, key) for key in keys)


@contextmanager
def recording() -> Iterator[list[str]]:
    """Collect the names of the kernels that run in the block."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def _module() -> ModuleType:
    module = ModuleType("torch.npu")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        get_device_name=lambda device=None: "stand-in",
        manual_seed_all=lambda seed: None,  # It draws from the CPU's generator.
        get_amp_supported_dtype=list,  # It has no autocast, so torch warns and turns that off.
        _is_in_bad_fork=lambda: False,
        # Reading a value makes the wait visible to whoever counts them.
        synchronize=lambda device=None: torch.empty((), device=PLACE).item() and None,
    )
    return module


def _spare_the_missing_allocator() -> None:
    """Patch deepcopy and repr. One would allocate a raw storage, and the other cast to float64."""
    clone: Any = torch.UntypedStorage.clone
    show: Any = Tensor.__repr__

    def clone_storage(storage: Any) -> Any:
        return (
            _as_device_storage(storage.host.clone()) if hasattr(storage, "host") else clone(storage)
        )

    def show_tensor(tensor: Tensor, **options: Any) -> str:
        return f"stand-in {show(_on_host(tensor))}" if _is_ours(tensor) else show(tensor, **options)

    setattr(torch.UntypedStorage, "clone", clone_storage)  # noqa: B010
    setattr(Tensor, "__repr__", show_tensor)  # noqa: B010


def _run_on_host(operation: Any, *args: Any, **kwargs: Any) -> Any:
    name, parameters, written = _signature(operation)
    for names in _recordings:
        names.append(name)
    twins: dict[int, tuple[Tensor, Tensor]] = {}

    def to_host(parameter: str, value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor):
            return value
        if _is_ours(value):
            twin = _on_host(value)
            twins[id(twin)] = twin, value
            return twin
        indexes = parameter == "indices" and name.startswith(("index.", "_index_put"))
        if parameter in written or (value.dim() and not indexes):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} got its {parameter} "
                f"on {value.device} and others on the stand-in"
            )
        return value

    def to_device(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return twins[id(value)][1] if id(value) in twins else _on_device(value)

    result = operation(
        *(
            _each(partial(to_host, key), value)
            for key, value in zip(parameters, args, strict=False)
        ),
        **{key: _each(partial(to_host, key), value) for key, value in kwargs.items()},
    )
    for twin, tensor in twins.values() if written else ():
        if (twin.shape, twin.stride()) != (tensor.shape, tensor.stride()):  # It was resized.
            _point_at(tensor, twin)
    return _each(to_device, result)


def _copy(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    into, out_of = (_on_host(side) if _is_ours(side) else side for side in (target, source))
    into.copy_(out_of)
    return target


@cache
def _signature(operation: Any) -> tuple[str, list[str], set[str]]:
    arguments = operation._schema.arguments
    written = {each.name for each in arguments if each.alias_info and each.alias_info.is_write}
    return operation.name().removeprefix("aten::"), [each.name for each in arguments], written


def _each(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_each(change, item) for item in value)
    return change(value)


def _is_ours(tensor: Tensor) -> bool:
    return not tensor.is_cpu and tensor.device.type == "npu"


def _on_host(tensor: Tensor) -> Tensor:
    """Return a CPU tensor over the same bytes."""
    storage: Any = tensor.untyped_storage()
    twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return twin.set_(storage.host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_device(twin: Tensor) -> Tensor:
    if twin.dtype in (torch.float64, torch.complex128):
        raise TypeError(f"the stand-in refuses {twin.dtype}, which Ascend cards lack")
    return _point_at(torch_internals.empty_backend_tensor(twin.dtype), twin)


def _point_at(tensor: Tensor, twin: Tensor) -> Tensor:
    storage = _as_device_storage(twin.untyped_storage())
    layout = twin.storage_offset(), twin.shape, twin.stride()
    _POINT_AT_STORAGE.redispatch(CPU_KEYS, tensor, storage, *layout)
    return tensor


def _as_device_storage(host: Any) -> Any:
    storage = torch_internals.storage_at(host.data_ptr(), PLACE, host.nbytes())
    storage.host = host  # Owns the bytes.
    return storage
