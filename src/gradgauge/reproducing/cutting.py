"""Shrinking a recorded call. Nothing is known of its axes, so those of one size are cut alike."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradgauge.core.call import Call
from gradgauge.core.snapshots import laid_out
from gradgauge.core.torch_internals import map_tensors
from gradgauge.numerics.checks import Check
from gradgauge.reproducing.recorded import RecordedCall
from gradgauge.results.records import Result

_SEVERITY_KEPT = 0.1
_VECTOR_WIDTH = 64  # A fault in a kernel's tail depends on the size beyond a multiple of this.
_MOST_ROUNDED = 256
Cut = dict[int, tuple[int, int]]  # For the axes of one size: the first element kept, and how many.


def shrink_recorded(
    case: RecordedCall,
    result: Result,
    device: str,
    seconds: float,
    small_enough: int,
    announce: Callable[[str | None], None],
) -> tuple[RecordedCall, Result]:
    """Return the smallest call found that fails as `case` did in `result`, and its own result."""

    fault, end = result.decisive_check, time.monotonic() + seconds
    assert fault is not None
    wanted = max(_SEVERITY_KEPT * fault.bound_used, 1)
    while case.elements > small_enough:
        for call in _simpler(case.call):
            if time.monotonic() > end:
                return case, result
            if _fits(candidate := replace(case, call=call)):
                outcome = candidate.evaluated(device, announce=announce)
                if (found := outcome.decisive_check) and is_same_fault(found, fault, wanted):
                    case, result = replace(candidate, finding=outcome.reason), outcome
                    break
        else:
            break
    return case, result


def is_same_fault(found: Check, fault: Check, beyond: float) -> bool:
    """Tell whether `found` fails on the same quantity, by more than `beyond` times its bound."""
    same = found.quantity.partition("[")[0] == fault.quantity.partition("[")[0]
    return same and found.bound_used > beyond


def _fits(case: RecordedCall) -> bool:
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


def _simpler(call: Call) -> Iterator[Call]:
    yield from _shorter_lists(call)
    tensors = call.tensors().values()
    sizes = sorted({size for x in tensors for size in x.shape if size > 1}, reverse=True)
    # The boldest cuts come first, while the fault is still far from its limit.
    for keep in (lambda n: 1, lambda n: 2, lambda n: n % _VECTOR_WIDTH, lambda n: min(n, 16)):
        yield from _ends(call, sizes, keep)
    yield from _ends(call, sizes, lambda n: n - n // 2)
    for pair in itertools.combinations(sizes, 2):  # As for the input and output of a stride.
        yield _cut(call, {size: (0, size - size // 2) for size in pair})
    for size in (size for size in sizes if size <= _VECTOR_WIDTH):
        yield from (_cut(call, {size: (start, size - 1)}) for start in (0, 1))
    for path, x in call.tensors().items():
        if x.is_floating_point() and x.numel() <= _MOST_ROUNDED:
            for plain in (x.detach().round(), (x.detach() * 8).round() / 8):
                if not plain.nan_to_num().equal(x.detach().nan_to_num()) and plain.isfinite().equal(
                    x.isfinite()
                ):
                    changed = call.tensors() | {path: _laid_out_like(plain, x)}
                    yield call.with_tensors(changed.values())


def _ends(call: Call, sizes: list[int], keep: Callable[[int], int]) -> Iterator[Call]:
    for size in (size for size in sizes if 0 < keep(size) < size):
        yield from (_cut(call, {size: (start, keep(size))}) for start in (0, size - keep(size)))


def _shorter_lists(call: Call) -> Iterator[Call]:
    lists = {n: x for n, x in call.inputs.items() if isinstance(x, list | tuple) and len(x) > 1}
    counts = {len(x) for x in lists.values() if isinstance(x[0], Tensor)}
    for count in counts:
        for part in (slice(count // 2), slice(count // 2, None), slice(1, None), slice(-1)):
            shorter = {name: x[part] for name, x in lists.items() if len(x) == count}
            yield call.replacing(call.inputs | shorter)


def _cut(call: Call, cut: Cut) -> Call:
    fewest = min(kept for _, kept in cut.values())

    def of_tensor(x: Tensor) -> Tensor:
        part = x.detach()
        for axis, size in enumerate(x.shape):
            part = part.narrow(axis, *cut[size]) if size in cut else part
        if x.dtype in (torch.int64, torch.int32):  # It may index a cut axis, unchecked.
            part = part.clamp(-fewest if x.numel() and x.min() > -100 else None, fewest - 1)
        return _laid_out_like(part, x)

    def of_value(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(of_value, value))
        # Small numbers are more often axes, strides or paddings than sizes.
        return cut[value][1] if type(value) is int and value in cut and value > 4 else value

    inputs = {name: of_value(value) for name, value in call.inputs.items()}
    return Call(*map_tensors(of_tensor, list(map(dict, vars(call.replacing(inputs)).values()))))


def _laid_out_like(values: Tensor, like: Tensor) -> Tensor:
    """With its axes in the same order, and with gaps and repeats where `like` has them."""
    strides, old_span, span = [0] * like.dim(), 1, 1
    for stride, axis in sorted(
        (stride, axis) for axis, stride in enumerate(like.stride()) if stride
    ):
        strides[axis] = span * (2 if stride > old_span and like.shape[axis] > 1 else 1)
        old_span, span = stride * like.shape[axis], strides[axis] * max(values.shape[axis], 1)
    offset = min(int(like.storage_offset()), math.prod(values.shape))
    return laid_out(values, tuple(strides), offset, "cpu").requires_grad_(like.requires_grad)
