"""The two kinds of input that the shrinker can cut: declared forms and recorded calls."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Call, Inputs
from gradgauge.core.snapshots import laid_out
from gradgauge.core.torch_internals import leaves, map_tensors
from gradgauge.declarations.hard import HardInputs
from gradgauge.reproducing.recorded import RecordedCall
from gradgauge.reproducing.shrinking import Axis, Cut, without

_SEEDS_TRIED = 8
_MASKED = -1e8


@dataclass(frozen=True)
class DeclaredInput:
    """Inputs of a declared form, in which the varied tensors hold chosen values.

    The form makes the other inputs anew for each size, so they always fit.
    """

    form: HardInputs
    rows: int
    columns: int
    seed: int
    values: Sequence[Tensor] = ()

    def ordinary(self) -> Inputs:
        make = self.form.sized(self.rows, self.columns)
        return dict(make(torch.Generator().manual_seed(self.seed)))

    def shapes(self) -> list[torch.Size]:
        """Return the shapes that `values` must have."""
        inputs = self.ordinary()
        varied = leaves([inputs[name] for name in self.form.vary])
        return [leaf.shape for leaf in varied if isinstance(leaf, Tensor)]

    def inputs(self) -> Inputs:
        inputs = self.ordinary()
        # A row with every class masked has no right answer to compare with.
        values = (x.where((x > _MASKED).any(-1, keepdim=True), 0) for x in self.values)
        for name in self.form.vary:
            inputs[name] = map_tensors(lambda _: next(values), inputs[name])
        return self.form.repair(inputs)

    def with_values(self, values: Sequence[Tensor]) -> "DeclaredInput":
        return replace(self, values=tuple(values))

    def axes(self) -> list[Axis]:
        return [Axis("rows", self.rows), Axis("columns", self.columns, self.form.fewest_columns)]

    def cut(self, cut: Cut) -> "DeclaredInput | None":
        smaller = self
        for axis, places in cut.items():
            size: dict[str, Any] = {str(axis.name): axis.size - len(places)}
            smaller = replace(smaller, **size)
            shapes = smaller.shapes()
            if len(shapes) != len(self.values) or not all(map(_holds, smaller.values, shapes)):
                return None
            pairs = zip(smaller.values, shapes, strict=True)
            smaller = smaller.with_values([_cut_to(shape, x, places) for x, shape in pairs])
        return smaller

    def redrawn(self) -> Iterator["DeclaredInput"]:
        if set(self.ordinary()) != set(self.form.vary):
            yield from (replace(self, seed=self.seed + step) for step in range(1, _SEEDS_TRIED))


@dataclass(frozen=True)
class RecordedInput:
    """A recorded call. Nothing is known of its axes, so all those of one size are cut alike.

    A list of tensors, as a foreach operation takes, counts as one more axis.
    """

    case: RecordedCall

    @property
    def values(self) -> list[Tensor]:
        return list(self.case.call.tensors().values())

    def with_values(self, values: Sequence[Tensor]) -> "RecordedInput":
        call = self.case.call.with_tensors(map(_laid_out_like, values, self.values))
        return RecordedInput(replace(self.case, call=call))

    def axes(self) -> list[Axis]:
        lists = (x for x in self.case.call.inputs.values() if isinstance(x, list | tuple) and x)
        counts = {len(x) for x in lists if isinstance(x[0], Tensor)}
        sizes = {size for x in self.values for size in x.shape}
        return [Axis("list", n) for n in sorted(counts)] + [Axis("size", n) for n in sorted(sizes)]

    def cut(self, cut: Cut) -> "RecordedInput | None":
        call = self.case.call
        for axis, places in cut.items():
            if axis.name == "list":
                call = _with_shorter_lists(call, axis.size, places)
        if sizes := {axis.size: places for axis, places in cut.items() if axis.name == "size"}:
            call = _with_smaller_tensors(call, sizes)
        smaller = replace(self.case, call=call)
        return RecordedInput(smaller) if _shapes_fit(smaller) else None

    def redrawn(self) -> Iterator["RecordedInput"]:
        return iter(())


def _holds(x: Tensor, shape: torch.Size) -> bool:
    return x.dim() == len(shape) and all(a >= b for a, b in zip(x.shape, shape, strict=True))


def _cut_to(shape: torch.Size, x: Tensor, places: range) -> Tensor:
    """One row or column of the form may take several places of a tensor's axis."""
    for axis, size in enumerate(shape):
        excess = x.shape[axis] - size
        start = min(places.start * excess // len(places), size)
        x = without(x, axis, range(start, start + excess))
    return x


def _shapes_fit(case: RecordedCall) -> bool:
    """Kernels of the backward pass trust their shapes, and only torch's meta kernels test them."""
    operation = case.find()
    if case.kind != "operation":
        return True
    call = case.call.with_tensors(x.to("meta") for x in case.call.tensors().values())
    try:
        operation(*call.args.values(), **call.kwargs)
    except Exception as error:
        return isinstance(error, NotImplementedError) or operation.namespace != "aten"
    return True


def _with_shorter_lists(call: Call, count: int, places: range) -> Call:
    shorter = {
        name: x[: places.start] + x[places.stop :]  # type: ignore[operator]
        for name, x in call.inputs.items()
        if isinstance(x, list | tuple) and len(x) == count
    }
    return call.replacing(call.inputs | shorter)


def _with_smaller_tensors(call: Call, cut: dict[int, range]) -> Call:
    kept = {size: size - len(places) for size, places in cut.items()}
    fewest = min(kept.values())

    def of_tensor(x: Tensor) -> Tensor:
        part = x.detach()
        for axis, size in enumerate(x.shape):
            part = without(part, axis, cut[size]) if size in cut else part
        if x.dtype in (torch.int64, torch.int32):  # It may index a cut axis, unchecked.
            part = part.clamp(-fewest if x.numel() and x.min() > -100 else None, fewest - 1)
        return _laid_out_like(part, x)

    def of_value(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(of_value, value))
        # Small numbers are more often axes, strides or paddings than sizes.
        return kept[value] if type(value) is int and value in kept and value > 4 else value

    call = call.replacing({name: of_value(value) for name, value in call.inputs.items()})
    return call.with_tensors(map(of_tensor, call.tensors().values()))


def _laid_out_like(values: Tensor, like: Tensor) -> Tensor:
    """Give `values` the order of axes that `like` has, and its gaps and repeats."""
    strides, old_span, span = [0] * like.dim(), 1, 1
    for stride, axis in sorted(
        (stride, axis) for axis, stride in enumerate(like.stride()) if stride
    ):
        strides[axis] = span * (2 if stride > old_span and like.shape[axis] > 1 else 1)
        old_span, span = stride * like.shape[axis], strides[axis] * max(values.shape[axis], 1)
    offset = min(int(like.storage_offset()), math.prod(values.shape))
    copy = laid_out(values.detach(), tuple(strides), offset, "cpu")
    return copy.requires_grad_(like.requires_grad)
