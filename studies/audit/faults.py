"""Faults to plant in a training step: in a device's kernels, and in a model's own code.

A kernel's fault spares float64, as one in a card's kernel spares the CPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Spoil = Callable[..., Any]  # Takes the right kernel, and then its arguments.


@dataclass(frozen=True)
class Fault:
    culprit: str  # What the audit must name first.
    model: str
    mode: str
    plant: Callable[[nn.Module, str], object]  # Its result must be kept alive.


def replace_kernel(name: str, spoil: Spoil, _: object = None, device: str = "cpu") -> object:
    key = "CPU" if device == "cpu" else "PrivateUse1"
    original = torch.library.get_kernel(f"aten::{name}", key)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        right = partial(original.call_boxed, keys)
        first = args[0][0] if isinstance(args[0], list) else args[0]
        spared = first.dtype == torch.float64 or not first.is_floating_point()
        return right(*args, **kwargs) if spared else spoil(right, *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    library.impl(name, kernel, key, with_keyset=True, allow_override=True)
    return library


def changing(change: Callable[[Tensor], Tensor], which: int = 0) -> Spoil:
    def spoil(right: Any, *args: Any, **kwargs: Any) -> Any:
        value = right(*args, **kwargs)
        result = value if isinstance(value, Tensor) else value[which]
        if result is not None:
            result.copy_(change(result))
        return value

    return spoil


def scaled(factor: float, which: int = 0) -> Spoil:
    return changing(lambda x: x.div(1 / factor), which)


def rounded(dtype: torch.dtype, which: int = 0) -> Spoil:
    return changing(lambda x: x.to(dtype), which)


def without_tail(x: Tensor) -> Tensor:
    flat = x.flatten().clone()
    flat[-3:] = 0
    return flat.view(x.shape)


def ignoring_strides(right: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    dense = x.is_contiguous() or 0 in x.stride()
    return right(x if dense else x.as_strided(x.shape, x.contiguous().stride()), *args, **kwargs)


def in_tf32(right: Any, *args: Any) -> Any:
    def cut(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        return (x.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)

    return right(*map(cut, args))


def summing_in_bfloat16(right: Any, a: Tensor, b: Tensor) -> Tensor:
    parts = map(right, a.split(32, 1), b.split(32))
    return sum(parts, a.new_zeros(()))


def losing_repeats(right: Any, grad: Tensor, indices: Tensor, rows: int, *_: Any) -> Tensor:
    table = grad.new_zeros(rows, grad.shape[-1])
    return table.index_copy_(0, indices.flatten(), grad.flatten(0, -2))


def with_biased_variance(right: Any, x: Tensor, *args: Any) -> Any:
    _, _, _, variance, training, momentum, _ = args
    results = right(x, *args)
    if training:
        variance -= momentum * x.float().var((0, 2, 3)) / (x.numel() // x.shape[1])
    return results


def skipping_the_last(right: Any, tensors: list[Tensor], others: Any, **kwargs: Any) -> None:
    right(tensors[:-1], others[:-1], **kwargs)


class Gelu(torch.autograd.Function):
    """Its backward pass is that of the tanh form, and its forward pass is exact."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x * (1 + torch.erf(x / 2**0.5)) / 2

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        return torch.ops.aten.gelu_backward(upstream[0], *ctx.saved_tensors, approximate="tanh")


class Normalise(torch.autograd.Function):
    """Its backward pass forgets that the norm depends on the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.scale = x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()
        return x * ctx.scale  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        return upstream[0] * ctx.scale


def in_the_model(change: Callable[[Tensor], Tensor], model: nn.Module, device: str) -> object:
    """It changes the output of the last normalisation."""
    *_, last = (m for m in model.modules() if isinstance(m, nn.LayerNorm | nn.BatchNorm2d))
    return last.register_forward_hook(lambda module, args, output: change(output))


def with_a_larger_step(right: Any, *args: Any, value: float) -> Any:
    return right(*args, value=1.01 * value)


def without_a_row(x: Tensor) -> Tensor:
    return x * (torch.arange(x.shape[2], device=x.device) > 0).unsqueeze(1)


_BFLOAT16 = rounded(torch.bfloat16)
# For each model and mode: what is wrong, the kernel or the culprit's name, and how.
_FAULTS: dict[tuple[str, str], list[tuple[str, str, Any]]] = {
    ("gpt", "float32"): [
        ("tanh good to bfloat16", "tanh", _BFLOAT16),
        ("layer norm's weight gradient 0.1% off", "native_layer_norm_backward", scaled(1.001, 1)),
        ("addmm in TF32", "addmm", in_tf32),
        ("Adam's update 1% off", "addcdiv_", with_a_larger_step),
        ("overflow in exp", "=aten.exp", lambda x: (e := (100 * x).exp()) / (1 + e)),
    ],
    ("gpt", "autocast"): [
        ("layer norm good to float16", "native_layer_norm", rounded(torch.float16)),
        ("log softmax backward 0.1% off", "_log_softmax_backward_data", scaled(0.999)),
        ("mm sums in bfloat16", "mm", summing_in_bfloat16),
        ("addmm drops its tail", "addmm", changing(without_tail)),
        ("sqrt flushes small values", "sqrt", lambda right, x: right(x * (x > 1e-9))),
        ("backward of another GELU", "=Gelu", Gelu.apply),
    ],
    ("gpt", "standin"): [
        ("tanh backward 0.1% off", "tanh_backward", scaled(1.001)),
        ("mm ignores strides", "mm", ignoring_strides),
        ("embedding backward loses repeats", "embedding_dense_backward", losing_repeats),
        ("backward without a term", "=Normalise", Normalise.apply),
    ],
    ("resnet", "float32"): [
        ("convolution's weight gradient 0.1% off", "convolution_backward", scaled(1.001, 1)),
        ("biased running variance", "native_batch_norm", with_biased_variance),
        ("foreach skips the last tensor", "_foreach_add_.List", skipping_the_last),
        ("NaN in the loss's backward", "nll_loss_backward", changing(lambda x: x / x * x)),
    ],
    ("resnet", "autocast"): [
        ("convolution's input gradient 3% off", "convolution_backward", scaled(1.03)),
        ("relu backward leaks", "threshold_backward", lambda right, g, x, _: right(g, x, -1e-3)),
        ("max pool drops a row", "max_pool2d_with_indices_backward", changing(without_a_row)),
        ("root of a negative number", "=aten.sqrt", lambda x: x.sqrt().clone()),
    ],
    ("resnet", "standin"): [
        ("convolution good to bfloat16", "convolution", _BFLOAT16),
        ("batch norm backward 0.1% off", "native_batch_norm_backward", scaled(1.001)),
        ("mean 0.01% off", "mean.dim", scaled(1.0001)),
    ],
}


def _fault(model: str, mode: str, name: str, how: Any) -> Fault:
    if name.startswith("="):  # It is in the model's code.
        return Fault(name[1:], model, mode, partial(in_the_model, how))
    return Fault(f"aten.{name.partition('.')[0]}", model, mode, partial(replace_kernel, name, how))


FAULTS = {
    title: _fault(*setting, name, how)
    for setting, faults in _FAULTS.items()
    for title, name, how in faults
}
