"""RMSprop and gRDA, each as one launch over any number of tensors.

The tensors are cut into blocks. `blocks` has two numbers for each block: its tensor, and its place
in that tensor. `table` has a row for each tensor: its size, and then an address for each of its
buffers, in the order of `optim.fused.run_kernel`.
"""

import triton
import triton.language as tl

from gradgauge_impl.triton_kernels.elements import divide, load, narrow, square_root, store, widen

BLOCK = 1024


@triton.jit
def _locate(
    blocks: tl.tensor, table: tl.tensor, turn: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The block's tensor, its row, its first element, and how many elements are left from there."""
    tensor = tl.load(blocks + 2 * turn)
    start = tl.load(blocks + 2 * turn + 1).to(tl.int64) * BLOCK
    row = table + tensor * COLUMNS
    return tensor, row, start, tl.load(row) - start


@triton.jit
def _places(
    address: tl.tensor,
    start: tl.tensor,
    dtype: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    first = tl.load(address).to(tl.pointer_type(dtype)) + start
    if ALIGNED:  # Whole blocks are then moved 16 bytes at a time.
        first = tl.multiple_of(first, 16)
    return first + tl.arange(0, BLOCK)


@triton.jit
def _rmsprop_block(
    row: tl.tensor, start: tl.tensor, mask: tl.tensor, scalars: tl.tensor, DTYPE: tl.constexpr,
    PRESENT: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wide: tl.constexpr = scalars.dtype.element_ty
    lr, alpha, one_minus_alpha = tl.load(scalars), tl.load(scalars + 1), tl.load(scalars + 2)
    eps, weight_decay, sign = tl.load(scalars + 3), tl.load(scalars + 4), tl.load(scalars + 6)
    weights = _places(row + 1, start, DTYPE, ALIGNED, BLOCK)
    w = load(weights, mask)
    if PRESENT & 8:
        # A weight that its master no longer rounds to was set from outside, and wins.
        masters = _places(row + 6, start, wide, ALIGNED, BLOCK)
        precise = tl.load(masters, mask)
        w = tl.where(widen(narrow(precise, DTYPE)) == w, precise, w)
    g = sign * load(_places(row + 2, start, DTYPE, ALIGNED, BLOCK), mask)
    if weight_decay != 0:
        g += weight_decay * w

    spreads = _places(row + 3, start, wide, ALIGNED, BLOCK)
    v = tl.load(spreads, mask)
    if PRESENT & 2:
        means = _places(row + 4, start, wide, ALIGNED, BLOCK)
        m = tl.load(means, mask)
        deviation = g - m
        v = alpha * (v + one_minus_alpha * deviation * deviation)
        tl.store(means, m + one_minus_alpha * deviation, mask)
    else:
        v = alpha * v + one_minus_alpha * g * g
    tl.store(spreads, v, mask)

    direction = divide(g, square_root(v) + eps)
    if PRESENT & 4:
        velocities = _places(row + 5, start, wide, ALIGNED, BLOCK)
        direction += tl.load(scalars + 5) * tl.load(velocities, mask)
        tl.store(velocities, direction, mask)

    w -= lr * direction
    if PRESENT & 8:
        tl.store(masters, w, mask)
    store(weights, w, mask)


@triton.jit(do_not_specialize=["turns"])
def rmsprop(
    turns: tl.tensor, blocks: tl.tensor, table: tl.tensor, scalars: tl.tensor, DTYPE: tl.constexpr,
    PRESENT: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`PRESENT` has a bit for each buffer: the spread, the mean, the velocity and the master."""
    for turn in range(tl.program_id(0), turns, tl.num_programs(0)):
        _, row, start, left = _locate(blocks, table, turn, 7, BLOCK)
        if left >= BLOCK:
            _rmsprop_block(row, start, None, scalars, DTYPE, PRESENT, ALIGNED, BLOCK)
        else:
            mask = tl.arange(0, BLOCK) < left.to(tl.int32)
            _rmsprop_block(row, start, mask, scalars, DTYPE, PRESENT, ALIGNED, BLOCK)


@triton.jit
def _grda_block(
    row: tl.tensor, start: tl.tensor, mask: tl.tensor, lr: tl.tensor, threshold: tl.tensor,
    DTYPE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    accumulators = _places(row + 3, start, lr.dtype, ALIGNED, BLOCK)
    g = load(_places(row + 2, start, DTYPE, ALIGNED, BLOCK), mask)
    a = tl.load(accumulators, mask) - lr * g
    tl.store(accumulators, a, mask)
    clipped = tl.where(a < -threshold, -threshold, tl.where(a > threshold, threshold, a))
    store(_places(row + 1, start, DTYPE, ALIGNED, BLOCK), a - clipped, mask)


@triton.jit(do_not_specialize=["turns"])
def grda(
    turns: tl.tensor, blocks: tl.tensor, table: tl.tensor, scalars: tl.tensor, DTYPE: tl.constexpr,
    PRESENT: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`scalars` has the rate, and then each tensor's threshold."""
    for turn in range(tl.program_id(0), turns, tl.num_programs(0)):
        tensor, row, start, left = _locate(blocks, table, turn, 4, BLOCK)
        lr, threshold = tl.load(scalars), tl.load(scalars + 1 + tensor)
        if left >= BLOCK:
            _grda_block(row, start, None, lr, threshold, DTYPE, ALIGNED, BLOCK)
        else:
            mask = tl.arange(0, BLOCK) < left.to(tl.int32)
            _grda_block(row, start, mask, lr, threshold, DTYPE, ALIGNED, BLOCK)
