"""Every private torch interface that the routines use, but for the foreach operations."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from operator import or_

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._C._functorch import is_functorch_wrapped_tensor, is_legacy_batchedtensor
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad

# Unlike `torch.compiler.disable`, this does not import the compiler.
disable_compiler = _disable_dynamo


def _bits(*names: str) -> int:
    sets = (DispatchKeySet(getattr(DispatchKey, name)) for name in names)
    return int(reduce(or_, sets).raw_repr())


# Every feature of a tensor is a dispatch key, so one that torch adds later is refused as well.
_LAZY = _bits("Negative", "ZeroTensor")
_ORDINARY = {
    kind: _bits(key, f"Autograd{key}", f"Autocast{key}", "ADInplaceOrView")
    for kind, key in {"cpu": "CPU", "cuda": "CUDA", "npu": "PrivateUse1"}.items()
}


def is_ordinary_tensor(tensor: Tensor, kind: str = "cpu") -> bool:
    """Whether it is dense, on this kind of device, and has no feature but those of `is_lazy`."""
    return not torch._C._dispatch_keys(tensor).raw_repr() & ~(_ORDINARY.get(kind, 0) | _LAZY)


def is_eager_tensor(tensor: Tensor, kind: str = "cpu") -> bool:
    """Whether it is ordinary and not lazy."""
    return not torch._C._dispatch_keys(tensor).raw_repr() & ~_ORDINARY.get(kind, 0)


def is_lazy(tensor: Tensor) -> bool:
    """Whether it stands for zeros, or for the negative of what its memory holds."""
    return tensor.is_neg() or is_zero_tensor(tensor)


def owns_memory(tensor: Tensor) -> bool:
    """Whether its shape and strides describe a storage of its own, on any device."""
    return is_eager_tensor(tensor) or (
        torch._C._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_meta or is_zero_tensor(tensor))
        and not torch._is_functional_tensor(tensor)
        and not torch._C._dispatch_keys(tensor).has(DispatchKey.Python)
    )


def is_recording() -> bool:
    """Whether a graph is being traced, or tensors are fakes, so that a kernel would be missed."""
    modes = torch._C._TorchDispatchModeKey
    return bool(torch._C._is_tracing()) or (
        torch._C._len_torch_dispatch_stack() > 0
        and any(map(torch._C._get_dispatch_mode, (modes.PROXY, modes.FAKE, modes.FUNCTIONAL)))
    )


def untracked(tensor: Tensor) -> AbstractContextManager[object]:
    """Spares each operation autograd's records. Write only to tensors that are made inside."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or is_transforming():
        return nullcontext()
    return torch._C._AutoDispatchBelowADInplaceOrView()


def any_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def any_true(mask: Tensor) -> Tensor:
    """Unlike `any`, this gives one answer for a whole batch under vmap."""
    return torch._is_any_true(mask)


def is_transforming() -> bool:
    """Whether torch.func or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched(tensor: Tensor) -> bool:
    return is_legacy_batchedtensor(tensor) or is_functorch_wrapped_tensor(tensor)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it stands for zeros, with no memory behind it."""
    return tensor._is_zerotensor()


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that tensors have the class, device, dtype, shape and strides that these have."""
    # The check behind torch.compile's guards. In Python it would cost more than a kernel.
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    return guards.check
