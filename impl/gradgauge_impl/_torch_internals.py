"""Every private torch interface that the routines use, but for the foreach operations."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor, is_legacy_batchedtensor
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad

# Unlike `torch.compiler.disable`, this does not import the compiler.
disable_compiler = _disable_dynamo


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


def layout_guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """A test that tensors have the class, device, dtype, shape and strides that these have."""
    # The check behind torch.compile's guards. In Python it would cost more than a kernel.
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    return guards.check
