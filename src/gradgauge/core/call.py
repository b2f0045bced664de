"""The arguments of one call, and copying them to a dtype and a device."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.tensors import raw_bytes
from gradgauge.core.torch_internals import leaves, map_tensors

# Inputs by name. Each is a tensor, or a pytree of tensors and plain values.
Inputs = dict[str, Any]
DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float64": torch.float64,
}
# Few functions take these, so they are tested only where the inputs have them or they are named.
ALL_DTYPES = DTYPES | {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}


@dataclass(frozen=True)
class Call:
    """The inputs of one call, exactly as real code would pass them.

    A workload may make one of these in place of a dict. Each tensor then keeps its own dtype and
    strides, and those marked `requires_grad` are differentiated. All values are pytrees.

    Args:
        args: The positional arguments, in order, under the names that reports give them.
        kwargs: The keyword arguments.
        state: A module's parameters and buffers by name. For an optimizer, "param_groups": a
            list of dicts with the indices of their weights under "params", and their options.

    >>> x = torch.randn(8, 4).bfloat16().requires_grad_()
    >>> list(Call({"x": x}, {"weight": torch.ones(4), "eps": 1e-6}).tensors())
    ['x', 'weight']
    """

    args: Mapping[str, Any] = field(default_factory=dict)
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    state: Mapping[str, Any] = field(default_factory=dict)

    @property
    def inputs(self) -> Inputs:
        """All the arguments by name."""
        return {**self.args, **self.kwargs}

    def tensors(self) -> dict[str, Tensor]:
        """Return every tensor of the arguments and the state, by a path such as `x[0]`."""
        return {
            path: leaf
            for name, value in (*self.inputs.items(), *self.state.items())
            for path, leaf in named_leaves(name, value).items()
            if isinstance(leaf, Tensor)
        }

    @property
    def elements(self) -> int:
        return sum(map(Tensor.numel, self.tensors().values()))

    def replacing(self, inputs: Inputs) -> "Call":
        """Return the same call with these arguments."""
        args = {name: inputs[name] for name in self.args}
        return Call(args, {k: v for k, v in inputs.items() if k not in args}, self.state)

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Call":
        """Return the same call with other tensors, which are given in the order of `tensors()`."""
        parts, remaining = [dict(self.args), dict(self.kwargs), dict(self.state)], iter(tensors)
        return Call(*map_tensors(lambda _: next(remaining), parts))

    def to(
        self, device: str, dtype: torch.dtype | Callable[[torch.dtype], torch.dtype] | None = None
    ) -> "Call":
        """Return a copy on the device.

        `dtype` is the new dtype of all floats, or a function from each one's old dtype to its new.
        """

        def copy(tensor: Tensor) -> Tensor:
            wanted = dtype(tensor.dtype) if callable(dtype) else dtype or tensor.dtype
            return copy_to(tensor, wanted, device).requires_grad_(tensor.requires_grad)

        return Call(*map_tensors(copy, [dict(self.args), dict(self.kwargs), dict(self.state)]))

    def summary(self) -> dict[str, Any]:
        """Return the size, and a checksum that shows whether two runs had the same inputs."""
        tensors, checksum = self.tensors().values(), 0
        for tensor in tensors:
            checksum = zlib.crc32(raw_bytes(tensor), checksum) if tensor.numel() else checksum
        return {"elements": self.elements, "checksum": f"{checksum:08x}"}


def in_dtype(call: Call, dtype: torch.dtype) -> Call:
    """Return a copy of a call of mixed precision, for a test in `dtype`.

    Its narrowest floats take that dtype. Wider ones keep their own, unless `dtype` is wider still.
    """
    narrowest = ALL_DTYPES[narrowest_dtype(call.tensors())]

    def chosen(own: torch.dtype) -> torch.dtype:
        if own == narrowest or own.itemsize < dtype.itemsize:
            return dtype
        # Neither half type holds the other's values.
        return (
            torch.float32 if own != dtype != narrowest and own.itemsize == dtype.itemsize else own
        )

    return call.to("cpu", chosen)


def copy_to(tensor: Tensor, dtype: torch.dtype, device: str) -> Tensor:
    """Return a copy with the same strides. Integers and masks keep their dtype."""
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    # Cast on the CPU, so that every device gets the same bits and none needs float64.
    source = tensor.detach().cpu()
    source = source.contiguous() if 0 in source.stride() else source
    copy = torch.empty_strided(source.shape, source.stride(), dtype=dtype, device=device)
    return copy.copy_(source if device == "cpu" else source.to(dtype))


def named_leaves(name: str, tree: Any) -> dict[str, Any]:
    """Return the leaves of nested sequences and mappings, each by its path.

    >>> named_leaves("x", [1, {"a": 2}])
    {'x[0]': 1, "x[1]['a']": 2}
    """
    if not isinstance(tree, Mapping | list | tuple):
        return {name: tree}
    return {
        path: leaf
        for key, branch in (tree.items() if isinstance(tree, Mapping) else enumerate(tree))
        for path, leaf in named_leaves(f"{name}[{key!r}]", branch).items()
    }


def on_host(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().cpu(), tree)


def narrowest_dtype(tree: Any) -> str:
    """Return the name of the narrowest float dtype in a pytree, or "float32" if it has none."""
    present = {leaf.dtype for leaf in leaves(tree) if isinstance(leaf, Tensor)}
    names = (name for name, dtype in ALL_DTYPES.items() if dtype in present)
    return min(names, key=lambda name: ALL_DTYPES[name].itemsize, default="float32")
